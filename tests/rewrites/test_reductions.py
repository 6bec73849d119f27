import numpy as np

from tests.rewrites.draws import Drawn, Weight, fed, floats, pick, random_shape
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import reductions
from trt_bisect.rewrites.shapes import REDUCTIONS


def reduction(rng, op, x, **more):
    opset, settings = pick(rng, 11, 13, 18, 23), {"keepdims": pick(rng, None, 0, 1)}
    axes = rng.permutation(x.ndim)[: rng.integers(x.ndim + 1)] - pick(rng, 0, x.ndim) * bool(x.size)
    if opset >= 18 or (opset, op) == (13, "ReduceSum"):
        return Drawn(
            op, [fed(rng, x), Weight(axes) if axes.size else None], settings, opset, **more
        )
    return Drawn(op, [fed(rng, x)], settings | {"axes": axes.tolist() or None}, opset, **more)


@checks(reductions.stable_log_sum_exp)
def test_log_sum_exp(rng):
    # ONNX Runtime underflows where -inf stands beside values far below zero.
    shift, share = pick(rng, (-240, 0), (240, 0), (240, 0.3), (0, 0.3), (0, 1))
    x = floats(rng, random_shape(rng)) + shift
    x[rng.random(x.shape) < share] = pick(rng, -np.inf, -np.inf, np.inf)
    return reduction(rng, "ReduceLogSumExp", x)


@checks(reductions.stable_l2)
def test_l2(rng):
    return reduction(rng, "ReduceL2", floats(rng, random_shape(rng)) * pick(rng, 0, 1, 300))


@checks(reductions.reduce_with_sum, reductions.reduce_by_axis)
def test_reductions(rng):
    op = pick(rng, *REDUCTIONS)
    x = floats(rng, random_shape(rng, 2, may_be_empty=op in ("ReduceSum", "ReduceL1", "ReduceL2")))
    x = (x * 5).astype("i4") if op == "ReduceL1" and rng.random() < 0.5 else x
    return reduction(rng, op, np.abs(x) if op == "ReduceLogSum" else x)


@checks(reductions.other_extreme)
def test_extremes(rng):
    x = floats(rng, random_shape(rng))
    x = pick(rng, x, np.where(x < 0, -(2**31), x.astype("i4") * 9).astype("i4"))
    return reduction(rng, pick(rng, "ReduceMax", "ReduceMin"), x)


@checks(reductions.variadic_in_pairs)
def test_variadic_ops(rng):
    shape, dtype = random_shape(rng), pick(rng, "f4", "f2")
    shapes = [shape, *(shape[rng.integers(3) :] for _ in range(rng.integers(4)))]
    operands = [fed(rng, floats(rng, each, dtype)) for each in shapes]
    return Drawn(pick(rng, "Sum", "Mean", "Max", "Min"), operands, opset=pick(rng, 11, 13))
