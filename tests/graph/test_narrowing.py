"""A plain conversion is valid, keeps the model's ends, and computes the same up to rounding."""

import numpy as np
import onnx
import pytest

from tests import targets
from tests.models import normal, parse
from tests.targets import healthy
from trt_bisect.graph import edit, narrowing, types
from trt_bisect.judge.emulation import emulated

MODELS = {
    "in and out": "(float[2, 4] x) => (float[2, 4] x, float[2, 4] y) { y = Sin(x) }",
    "read out": "(float[2, 4] x) => (float[2, 4] y, float[2, 4] z) { y = Sin(x) z = Neg(y) }",
    "scales": """(float[1, 1, 2, 4] x) => (float[1, 1, h, w] y) {
        by = Constant<value_floats = [1.0, 1.0, 1.5005, 2.0]>() y = Resize(x, , by) }""",
    "a default type": """(float[2, 4] x) => (float[2, 4] y) {
        s = Shape(x) z = ConstantOfShape(s) y = Add(x, z) }""",
    "a branch": """(float[2, 4] x) => (float[2, 4] y) <bool c = {1}> {
        y = If(c) <then_branch = a () => (float[2, 4] t) { t = Sin(x) },
                   else_branch = b () => (float[2, 4] e) { e = Cos(x) }> }""",
    "a sequence": """(float[2, 4] x) => (float[4, 4] y) {
        e = SequenceEmpty() s = SequenceInsert(e, x) t = SequenceInsert(s, x)
        y = ConcatFromSequence<axis = 0>(t) }""",
    "an op with no narrow type": """(float[1, 2, 4] x) => (int64[n, 3] y) <int64[1] most = {2}> {
        b = Abs(x) r = ReduceMax<axes = [2]>(b) s = Transpose<perm = [0, 2, 1]>(r)
        y = NonMaxSuppression(b, s, most) }""",
}


def convert(model, inputs, precision="fp16"):
    source = narrowing.ready_for(model, element := narrowing.ELEMENTS[precision])
    return narrowing.converted(source, element, types.infer(source, inputs))


@pytest.mark.parametrize("precision", narrowing.ELEMENTS)
@pytest.mark.parametrize("name", MODELS)
def test_a_conversion_is_valid_and_keeps_the_ends(name, precision):
    model = parse(MODELS[name])
    inputs = {"x": normal(*types.declared(model.graph.input[0]).dims)}
    result, _ = convert(model, inputs, precision)
    onnx.checker.check_model(result, full_check=True)
    assert result.graph.input == model.graph.input
    assert [x.name for x in result.graph.output] == [x.name for x in model.graph.output]
    ours, theirs = (healthy(edit.widen(each), inputs, None) for each in (result, model))
    assert all(np.allclose(ours[n], x, atol=1e-2) for n, x in theirs.items())


def test_arithmetic_on_sizes_stays_in_fp32():
    model = parse(
        """(float[n] x) => (float[m] y) <float third = {0.333}> {
            s = Shape(x) f = Cast<to = 1>(s) p = Mul(f, third) k = Cast<to = 7>(p)
            t = Tanh(x) y, i = TopK(t, k) }"""
    )
    result, staying = convert(model, {"x": normal(9)})
    known = types.infer(result, {})
    (product,) = (node for node in result.graph.node if node.name == "P")
    assert staying == ["F", "P", "K"] and known["t"].dtype == np.float16
    assert {known[name].dtype for name in (*product.input, *product.output)} == {np.dtype("f4")}


@pytest.mark.parametrize("precision", narrowing.ELEMENTS)
@pytest.mark.parametrize(
    ("kind", "body"),
    [
        ("int64", "f = Cast<to = 1>(x) p = Mul(f, half) k = Cast<to = 7>(p)"),
        ("float", "p = Mul(x, half) k = Cast<to = 7>(p)"),
        ("int64", "f = Cast<to = 1>(x) b = Greater(f, limit) k = Cast<to = 7>(b)"),
    ],
)
def test_indices_that_pass_through_floats_are_exact_beyond_the_samples(kind, body, precision):
    model = parse(
        f"""({kind}[3] x) => (int64[3] k, float[3, 2] y)
        <float half = {{0.5}}, float limit = {{4098}}>
        {{ {body} g = Gather(table, k) y = MatMul(g, w) }}""",
        table=normal(4096, 2),
        w=normal(2, 2),
    )
    large = {"x": np.array([4098, 4099, 8187], kind.replace("float", "f4"))}
    result, staying = convert(model, {"x": large["x"] // 1000}, precision)
    known = types.infer(result, large)
    rounding = emulated(result, known, "fp32", ())
    ours, theirs = (targets.healthy(each, large, None)["k"] for each in (rounding, model))
    assert ours.tolist() == theirs.tolist() and not {"G", "Y"} & {*staying}


def test_a_mask_stays_finite_and_an_epsilon_does_not_vanish():
    half = onnx.TensorProto.FLOAT16
    assert narrowing.narrowed(np.float32([-3e38, -np.inf]), half).tolist() == [-65504, -np.inf]
    assert narrowing.narrowed(np.array(1e-12, "f"), half) > 0
