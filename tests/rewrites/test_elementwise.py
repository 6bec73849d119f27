import numpy as np

from tests.rewrites.draws import Drawn, Weight, fed, floats, pick, random_shape
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import elementwise, guards

EDGES = (np.nan, np.inf, -np.inf, 0.0, -0.0, 0.5, -0.5, 1.5, 2.5, -4.5, 100.0, -100.0)


def with_edges(rng, shape, dtype=None, edges=EDGES):
    x = floats(rng, shape, dtype)
    return np.where(rng.random(shape) < 0.4, rng.choice(edges, shape), x * 3).astype(x.dtype)


def small_integers(rng, shape, dtype, limit=20):
    return np.asarray(rng.integers(-limit, limit, shape), dtype)


@checks(elementwise.stable_softplus, elementwise.stable_sigmoid)
def test_activations(rng):
    op = pick(rng, "Softplus", "Mish", "Sigmoid")
    x = with_edges(rng, random_shape(rng, 0), edges=(0, -6, -20, 100, -100, 1e4))
    return Drawn(op, [fed(rng, x)], opset=18 if op == "Mish" else pick(rng, 11, 13, 22))


@checks(elementwise.clip_as_max_and_min, elementwise.clip_as_where)
def test_clip(rng):
    x = with_edges(rng, random_shape(rng, 0), edges=(np.nan, 0, 100))
    low, high = (pick(rng, None, y, Weight(y)) for y in map(np.asarray, floats(rng, 2, x.dtype)))
    return pick(
        rng,
        Drawn("Clip", [fed(rng, x), low, high], opset=pick(rng, 11, 13, 23)),
        Drawn("Clip", [small_integers(rng, x.shape, "i4"), Weight(np.int32(-3))]),
        Drawn("Clip", [fed(rng, x)], {"min": pick(rng, None, -1.0), "max": 2.0}, 9),
        Drawn("Relu", [fed(rng, x)]),
    )


@checks(elementwise.extreme_as_where)
def test_extremes(rng):
    shape, dtype = random_shape(rng), pick(rng, "f4", "f2", "i4")
    make = small_integers if dtype == "i4" else with_edges
    operands = [
        fed(rng, make(rng, shape[rng.integers(2) :], dtype)) for _ in range(pick(rng, 2, 3))
    ]
    return Drawn(pick(rng, "Max", "Min"), operands, opset=pick(rng, 12, 13, 21), by_evaluator=True)


@checks(elementwise.pow_as_products)
def test_pow(rng):
    shape, power = random_shape(rng, 0), pick(rng, 1, 2, 3, 4, -1, -2, 0.5, -0.5, 1.5, -1.5, 2.5)
    if power in (2, 3) and rng.random() < 0.5:
        return Drawn("Pow", [fed(rng, small_integers(rng, shape, "i4")), Weight(power)])
    # NumPy takes Sqrt for this power, which differs at -inf.
    x = with_edges(rng, shape, edges=(np.nan, np.inf, 0.0) if power == 0.5 else EDGES)
    exponent = np.full(pick(rng, (), (1,)), power, x.dtype)
    return Drawn("Pow", [fed(rng, x), Weight(exponent)], opset=pick(rng, 11, 15))


@checks(guards.zero_for_zeros)
def test_guarded_division(rng):
    shape = random_shape(rng)
    x = with_edges(rng, shape, edges=(np.nan, np.inf, 0.0))
    return Drawn(
        "Div", [fed(rng, x), fed(rng, with_edges(rng, shape[-1:], x.dtype, (np.inf, 2.0)))]
    )


@checks(elementwise.mod_as_division)
def test_mod(rng):
    shape, dtype = random_shape(rng), pick(rng, "i4", "i8")
    y = small_integers(rng, shape[-1:], dtype, 6)
    y[y == 0] = 7
    operands = [fed(rng, small_integers(rng, shape, dtype, 2**31)), pick(rng, y, Weight(y))]
    return Drawn("Mod", operands, {"fmod": pick(rng, 0, 1)}, pick(rng, 11, 13))


@checks(elementwise.mod_from_fmod)
def test_float_mod(rng):
    x = with_edges(rng, random_shape(rng), edges=(*EDGES, 6e4))
    y = with_edges(rng, x.shape[-1:], x.dtype)
    return Drawn("Mod", [fed(rng, x), pick(rng, y, Weight(y))], opset=28, by_evaluator=True)


@checks(elementwise.as_comparisons, elementwise.round_with_floor)
def test_unary_ops(rng):
    op, opset = pick(rng, "IsNaN", "IsInf", "Sign", "Round"), pick(rng, 11, 13, 22)
    signs = {name: pick(rng, None, 0, 1) for name in ("detect_positive", "detect_negative")}
    x = with_edges(rng, random_shape(rng, 0), "f4" if opset < 20 else None)
    x = small_integers(rng, x.shape, "i4", 2) if op == "Sign" and rng.random() < 0.3 else x
    return Drawn(op, [fed(rng, x)], signs if op == "IsInf" else {}, opset)
