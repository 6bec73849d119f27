import numpy as np
import pytest
from onnx import TensorProto, helper

from tests.models import parse
from tests.rewrites.draws import Drawn, Weight, fed, integers, pick, random_shape
from tests.rewrites.harness import checks, elements, known_of, run
from trt_bisect.rewrites import rewritten
from trt_bisect.rewrites.ops import types


@checks(types.in_wider_integers, types.in_floats)
def test_moving(rng):
    shape, dtype = random_shape(rng, 2), pick(rng, "u1", "u1", "i1", "i2", "u2", "u4", "?", "i4")
    x, y = (fed(rng, integers(rng, shape, dtype)) for _ in range(2))
    op, operands, settings = pick(
        rng,
        ("Transpose", [x], {}),
        ("Concat", [x, Weight(y.value), y], {"axis": -1}),
        ("Slice", [x, Weight([1]), Weight([4])], {}),
        ("Gather", [Weight(integers(rng, (3, 2), dtype)), rng.integers(-3, 3, shape)], {}),
        ("Where", [integers(rng, shape, "?"), x, y], {}),
        ("Equal", [x, y], {}),
        ("Shape", [x], {}),
    )
    return Drawn(op, operands, settings, pick(rng, 11, 13, 21), by_evaluator=op == "Where")


@checks(types.in_wider_integers, types.in_floats)
def test_selecting(rng):
    dtype = pick(rng, "u1", "i1")
    x = fed(rng, integers(rng, (1, 2, 4, 4), dtype))
    return pick(
        rng,
        Drawn(pick(rng, "ArgMax", "ReduceMax", "ReduceMin", "Sign"), [x]),
        Drawn("Clip", [x, None, Weight(np.array(9, dtype))]),
        Drawn("Pad", [x, Weight([0, 0, 1, 1] * 2), Weight(np.array(9, dtype))]),
        Drawn("MaxPool", [x], {"kernel_shape": [2, 2]}),
        Drawn("Resize", [x, None, Weight(np.float32([1, 1, 2, 2]))]),
    )


@checks(types.in_wider_integers)
def test_arithmetic_wraps(rng):
    shape, dtype = random_shape(rng), pick(rng, "u1", "i1", "i2", "u2", "u4")
    op = pick(rng, "Add", "Sub", "Mul", "Div", "Mod", "Abs")
    operands = [fed(rng, integers(rng, shape, dtype)), integers(rng, shape[-1:], dtype) | 1]
    return Drawn(op, operands[: 1 if op == "Abs" else 2])


@checks(
    types.cast_through_float,
    types.cast_through_integer,
    types.cast_as_comparison,
    types.logic_by_where,
)
def test_cast(rng):
    source, target = pick(
        rng,
        ("?", pick(rng, "f4", "f2", "i4", "i8")),
        (pick(rng, "f4", "f2", "u1", "i8"), "?"),
        (pick(rng, "f4", "f2", "u1", "i2", "i8"), pick(rng, "u1", "i1", "i2", "u4", "i8")),
    )
    shape = random_shape(rng, 0)
    if source[0] != "f":
        x = integers(rng, shape, source)
    elif target == "?":
        x = rng.choice([0, -0.0, 0.25, -2, np.nan, np.inf], shape).astype(source)
    else:
        x = rng.uniform(0, 127, shape).astype(source)
    to = helper.np_dtype_to_tensor_dtype(np.dtype(target))
    return Drawn("Cast", [fed(rng, x)], {"to": to}, pick(rng, 11, 13, 21))


@checks(types.logic_by_where)
def test_logic(rng):
    shape, op = random_shape(rng), pick(rng, "And", "Or", "Xor", "Not")
    operands = [fed(rng, integers(rng, each, "?")) for each in (shape[1:], shape)]
    return Drawn(op, operands[op == "Not" :], {}, pick(rng, 11, 21))


@pytest.mark.parametrize("widen", [types.in_wider_integers, types.in_floats], ids=lambda x: x.name)
def test_a_cast_moves_before_a_chain(widen):
    model = parse(
        """(uint8[n, 4, 3] x) => (float[3, 4, m] y) {
        a = Transpose(x)
        b = Concat<axis = 2>(a, a)
        y = Cast<to = 1>(b)
    }""",
        21,
    )
    at_once, in_turn = rewritten(model, dict.fromkeys("AB", widen), known_of(model)), model
    for name in "AB":
        in_turn = rewritten(in_turn, {name: widen}, known_of(in_turn))
    feeds = {"x": integers(np.random.default_rng(0), (2, 4, 3), "u1")}
    for patched in (at_once, in_turn):
        assert TensorProto.UINT8 not in elements(patched)
        np.testing.assert_array_equal(run(patched, feeds), run(model, feeds))


@pytest.mark.parametrize(("source", "applies"), [("uint8", True), ("int64", False)])
def test_int32_goes_to_float_only_if_it_is_known_to_be_small(source, applies):
    model = parse(
        f"""({source}[2, 2] x) => (int32[2, 2] y) {{
        a = Cast<to = 6>(x)
        y = MatMul(a, a)
    }}""",
        21,
    )
    patched = rewritten(model, {"Y": types.in_floats}, known_of(model))
    feeds = {"x": np.array([[255, 1], [254, 3]], source)}
    assert (TensorProto.FLOAT in elements(patched)) == applies
    np.testing.assert_array_equal(run(patched, feeds), run(model, feeds))
