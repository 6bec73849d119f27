import numpy as np
import pytest

from tests.rewrites.draws import Drawn, Fed, Weight, fed, floats, pick, random_shape
from tests.rewrites.harness import checks, known_of, model_of
from trt_bisect.rewrites.ops import operands

X = np.zeros((2, 3), "f4")


@checks(operands.explicit_defaults)
def test_attributes_and_axes(rng):
    shape, opset = random_shape(rng, 2, may_be_empty=False), pick(rng, 11, 13, 18, 23)
    x, axis = fed(rng, floats(rng, shape)), int(rng.integers(-len(shape), 0))
    axes = ([x, Weight([axis])], {}) if opset > 11 else ([x], {"axes": [axis]})
    return pick(
        rng,
        Drawn(pick(rng, "LeakyRelu", "Selu", "Transpose", "ReduceMax", "Squeeze"), [x], {}, opset),
        Drawn(pick(rng, "Softmax", "Flatten", "ArgMax"), [x], {"axis": axis}, opset),
        Drawn(pick(rng, "Unsqueeze", "ReduceSum"), *axes, opset),
        Drawn("CumSum", [x, Weight(np.int32(axis))], {}, 14),
        Drawn("TopK", [x, Weight([1])], {}, opset, outputs=2),
        Drawn("OneHot", [rng.integers(0, 3, shape), Weight(3), Weight(np.float32([0, 1]))]),
    )


@checks(operands.explicit_defaults)
def test_optional_operands(rng):
    opset, dtype = pick(rng, 11, 13, 19, 23), pick(rng, "f4", "f2")
    x = fed(rng, floats(rng, (pick(rng, 0, 1, 2), 4, 5), dtype), [0])
    w, index = Weight(floats(rng, (4, 2, 3), dtype)), pick(rng, np.int32, np.int64)
    return pick(
        rng,
        Drawn("Slice", [x, Weight(index([0, 1])), Weight(index([1, 3]))], {}, opset),
        Drawn("Clip", [x, None, Weight(np.array(0.5, dtype))], {}, opset),
        Drawn("Pad", [x, Weight([0, 1, 0, 0, 0, 2])], {}, opset),
        Drawn(pick(rng, "Conv", "ConvTranspose"), [x, w], {"group": 2}, opset),
        Drawn("MaxPool", [x], {"kernel_shape": [2], "auto_pad": pick(rng, None, "VALID")}, opset),
        Drawn("Gemm", [X + 1, X + 2], {"transB": 1}, opset),
        Drawn("Trilu", [x]),
        Drawn("LayerNormalization", [x, Weight(floats(rng, 5, dtype))]),
        Drawn("QuantizeLinear", [floats(rng, 4, "f4"), Weight(np.float32(0.1))], {}, opset),
        Drawn("DequantizeLinear", [np.int8([[1, -2]]), Weight(np.float32([2, 3]))], {}, 19),
    )


@checks(operands.without_empty_operands)
def test_empty_operands(rng):
    x, none = fed(rng, floats(rng, (2, 3), "f4")), Weight(np.float32([]))
    return pick(
        rng,
        Drawn("Concat", [x, X[:, :0], x][: pick(rng, 2, 3)], {"axis": -1}, pick(rng, 11, 13)),
        Drawn("Resize", [x, none, none, Weight([4, 6])], {}, pick(rng, 11, 13, 19)),
        Drawn("ReduceSum", [x, Weight(np.int64([]))], {"noop_with_empty_axes": pick(rng, 0, 1)}),
        Drawn("Clip", [x, Weight(np.float32(0)), None]),
    )


@checks(operands.explicit_broadcast)
def test_broadcast(rng):
    shape, dtype = random_shape(rng), pick(rng, "f4", "f2", "i4")
    a, b, c = (
        floats(rng, [pick(rng, 1, n, n) for n in shape[rng.integers(len(shape) + 1) :]], dtype)
        for _ in range(3)
    )
    op = pick(rng, "Add", "Mul", "Less", "Max", "Where")
    third = {"Where": [fed(rng, c > 0)], "Max": [fed(rng, c)]}.get(op, [])
    return Drawn(op, [*third, fed(rng, a), pick(rng, b, Weight(b))], {}, pick(rng, 12, 21))


@pytest.mark.parametrize(
    "drawn",
    [
        Drawn("Relu", [X]),
        Drawn("Add", [Fed(X, (0,)), Fed(X, (0,))]),
        Drawn("Softmax", [X], {"axis": 1}),
        Drawn("Concat", [X, X], {"axis": 0}),
        Drawn("Squeeze", [X[:1], Weight(np.int64([]))]),
        Drawn("Custom", [X, None], domain="elsewhere"),
    ],
    ids=lambda drawn: drawn.op,
)
def test_nothing_applies_where_it_would_change_nothing(drawn):
    model, _ = model_of(drawn)
    for each in ("explicit_defaults", "without_empty_operands", "explicit_broadcast"):
        assert not getattr(operands, each).replacement(model, model.graph.node[0], known_of(model))
