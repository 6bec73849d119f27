"""A converted model is held to the one that it came from."""

import json

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, locate, normal, parse, text
from tests.search.accuracy.test_repair import assert_repaired, cancelling
from tests.search.workarounds.test_workaround import QUICK
from trt_bisect.cli import main
from trt_bisect.graph import edit
from trt_bisect.tensors import widened

X = normal(4, 8, dtype=np.float16)


def scaling(dtype, scale):
    kind = "float16" if dtype == np.float16 else "float"
    graph = f"({kind}[4, 8] x) => ({kind}[4, 8] y) {{ d = Div(x, s) m = Mul(d, k) y = Tanh(m) }}"
    with np.errstate(over="ignore"):
        return parse(graph, s=dtype(scale), k=dtype(6e4))


def quantised(first, second):
    graph = """(float[4, 8] x) => (float[4, 8] y) {
        q = QuantizeLinear(x, first, zero) a = DequantizeLinear(q, first, zero)
        w = DequantizeLinear(packed, step, zero) p = MatMul(a, w)
        r = QuantizeLinear(p, second, lowest) b = DequantizeLinear(r, second, lowest)
        y = Sin(b) }"""
    scales = {"first": first, "second": second, "step": 1 / 160}
    numbers = {"zero": np.int8(0), "lowest": np.int8(-128)}
    packed = np.round(normal(8, 8) / 4 * 160).astype(np.int8)
    return parse(graph, packed=packed, **numbers, **{k: np.float32(x) for k, x in scales.items()})


def unquantised():
    graph = "(float[4, 8] x) => (float[4, 8] y) { p = MatMul(x, w) n = Relu(p) y = Sin(n) }"
    return parse(graph, w=normal(8, 8) / 4)


def test_a_loss_that_every_runtime_has_shows_only_against_the_original():
    graph = "({0}[4, 8] x) => ({0}[4, 8] y) {{ m = Mul(x, rate) y = Sin(m) }}"
    original = parse(graph.format("float"), rate=np.float32(1000.25))
    converted = parse(graph.format("float16"), rate=np.float16(1000.25))
    assert tb.bisect(converted, X, target=targets.healthy).verdict == "match"
    report = tb.bisect(converted, X, target=targets.healthy, original=original)
    assert (report.verdict, report.culprit, report.findings) == ("rounding", None, [])
    assert "has lost accuracy against its original" in text(report)
    assert json.loads(report.to_json())["accuracy"]["lost_at"] == ["Y"]
    assert "Error along the model" in report._repr_html_()
    weights = [onnx.numpy_helper.to_array(x) for x in report.workaround.model.graph.initializer]
    assert weights == [np.float32(1000.25)]
    assert_repaired(report, X, original=original)


def test_the_error_is_split_between_the_conversion_and_the_target():
    options = {"original": cancelling(np.float32), "workaround": False}
    exact = json.loads(tb.bisect(cancelling(), X, target=targets.strict_fp16, **options).to_json())
    assert exact["accuracy"]["target_error"] < 0.01 < 0.1 < exact["accuracy"]["conversion_error"]
    assert exact["accuracy"]["lost_at"][0] == "DOWN"
    good = tb.bisect(
        cancelling(big=1), X, target=targets.strict_fp16, original=cancelling(np.float32, 1)
    )
    assert (good.verdict, good.workaround) == ("match", None)


@pytest.mark.parametrize("held", [65504, 1e6])
def test_a_weight_that_fp16_cannot_hold_is_overflow(held):
    original = scaling(np.float32, 1e6)
    report = tb.bisect(scaling(np.float16, held), X, target=targets.healthy, original=original)
    assert (report.verdict, report.culprit.name) == ("overflow", "D")
    assert "reads the weight 's', which reaches 1e+06 in the original" in text(report)
    assert_repaired(report, X, original=original)


def test_a_defect_stays_a_defect():
    target = targets.Planted("T1")
    report = tb.bisect(chain(), target=target, original=chain(), workaround=False, **QUICK)
    assert (report.verdict, report.culprit.name) == ("wrong", "T1")
    assert json.loads(report.to_json())["accuracy"]["conversion_error"] == 0


@pytest.mark.parametrize(
    ("first", "second", "lost", "mended"), [(0.001, 0.02, "A", "Q"), (0.03, 0.0005, "B", "R")]
)
def test_a_scale_that_clips_is_corrected_and_no_pair_is_lost(first, second, lost, mended):
    x, original = normal(4, 8), unquantised()
    report = tb.bisect(quantised(first, second), x, target=targets.healthy, original=original)
    assert (report.verdict, report.workaround.nodes) == ("rounding", [mended])
    assert json.loads(report.to_json())["accuracy"]["lost_at"][0] == lost
    assert sum(x.op_type == "QuantizeLinear" for x in report.workaround.model.graph.node) == 2
    assert_repaired(report, x, original=original)


def test_a_pair_is_dropped_only_if_no_scale_is_enough():
    x, original = normal(4, 8), unquantised()
    options = {"target": targets.healthy, "original": original, "atol": 2e-3}
    assert "emove the Q/DQ pairs" in text(tb.bisect(quantised(0.001, 0.02), x, **options))


def test_with_no_gpu_the_conversion_is_still_judged(rtx, tmp_path, capfd):
    for name, model in (("half", cancelling()), ("full", cancelling(np.float32))):
        onnx.save(model, tmp_path / f"{name}.onnx")
    np.save(tmp_path / "x.npy", X)
    words = [f"{tmp_path}/half.onnx", "--inputs", f"{tmp_path}/x.npy", "--json", "--atol=0.01"]
    if "no GPU" not in rtx:
        pytest.skip("needs a TensorRT that cannot run engines")
    assert main([*words, "--original", f"{tmp_path}/full.onnx"]) == 1
    data = json.loads(capfd.readouterr().out)
    assert (data["verdict"], data["workaround"]["nodes"]) == ("rounding", ["UP", "DOWN"])
    assert "Its values could not be checked here" in data["workaround"]["description"]
    assert main([*words, "--original", f"{tmp_path}/half.onnx", "--atol=9"]) == 3


@pytest.mark.parametrize(
    ("original", "said"),
    [
        (chain(3), r"original has the outputs \['t2'\], and the model has \['t3'\]"),
        (chain(4, "2, 9"), "The input 'x' is 2x9 in original, and 2x8 here"),
        (b"no model", "original cannot be read"),
    ],
)
def test_another_model_is_refused(original, said):
    with pytest.raises(tb.BisectError, match=said):
        tb.bisect(chain(), target=targets.healthy, original=original)


def test_an_overflow_is_named_past_a_harmless_one():
    graph = """({0}[4, 8] x) => ({0}[4, 8] y) {{
        far = Mul(low, low) hidden = Sub(x, far) gate = Sigmoid(hidden)
        big = Mul(x, k) square = Mul(big, big) root = Sqrt(square) unit = Div(big, root)
        rare = Mul(x, j) again = Mul(rare, rare) part = Div(rare, again)
        y = Sum(gate, unit, part) }}"""
    numbers = {"low": 1000, "k": 1000, "j": 150}
    original, converted = (
        parse(graph.format(kind), **{name: dtype(x) for name, x in numbers.items()})
        for kind, dtype in (("float", np.float32), ("float16", np.float16))
    )
    for target in (targets.strict_fp16, targets.BuildsOnly()):
        report = tb.bisect(converted, X, target=target, original=original, **QUICK)
        assert (report.verdict, report.culprit.name) == ("overflow", "SQUARE")
        assert report.workaround.nodes[:2] == ["SQUARE", "ROOT"]


def twins(body, result="{0}[4, 8]", **weights):
    graph = f"({{0}}[4, 8] x) => ({result} y) {{{{ {body} }}}}"
    return (
        parse(graph.format(kind), **{name: dtype(x) for name, x in weights.items()})
        for kind, dtype in (("float16", np.float16), ("float", np.float32))
    )


def test_the_original_gets_the_inputs_before_they_are_rounded():
    converted, original = twins("y = Sin(x)")
    report = tb.bisect(converted, normal(4, 8) + 5000, target=targets.healthy, original=original)
    assert (report.verdict, report.workaround) == ("rounding", None)


@pytest.mark.parametrize(
    ("body", "result", "said"),
    [
        ("s = Add(x, k) y = ArgMax <axis = 1> (s)", "int64[4, 1]", "elements of 'y' differ"),
        ("s = Add(x, k) d = Sub(s, k) y = NonZero(d)", "int64[2, ?]", "'y' has another shape"),
    ],
)
def test_indices_and_shapes_count_against_the_original(body, result, said):
    converted, original = twins(body, result, k=30000)
    report = tb.bisect(converted, X, target=targets.BuildsOnly(), original=original)
    assert report.verdict == "rounding" and said in text(report)


def test_an_output_that_overflows():
    converted, original = twins("m = Mul(x, k) y = Mul(m, m)", k=200)
    report = tb.bisect(converted, X, target=targets.BuildsOnly(), original=original)
    assert (report.verdict, report.culprit.name) == ("overflow", "Y")


def test_the_weights_of_another_checkpoint_are_not_taken():
    (converted, _), (_, other) = twins("y = Mul(x, k)", k=2), twins("y = Mul(x, k)", k=5)
    report = tb.bisect(converted, X, target=targets.healthy, original=other)
    assert (report.verdict, report.workaround) == ("inconclusive", None)
    assert "at 'Y' (Mul): its weight 'k' differs by more than rounding" in text(report)


@pytest.mark.parametrize(
    ("ours", "said"),
    [
        ("t = LeakyRelu<alpha=0.2>(x)", "'T' (LeakyRelu): alpha is 0.2"),
        ("t = Elu(x)", "'T' (Elu): the original has LeakyRelu there"),
    ],
)
@pytest.mark.parametrize("target", [targets.healthy, targets.BuildsOnly()])
def test_a_model_that_computes_something_else_is_no_case_of_rounding(ours, said, target):
    converted, _ = twins(f"{ours} y = Mul(t, k)", k=2)
    _, original = twins("t = LeakyRelu(x) y = Mul(t, k)", k=2)
    report = tb.bisect(converted, normal(*X.shape), target=target, original=original)
    assert report.verdict == "inconclusive" and said in text(report)
    assert json.loads(report.to_json())["model_fault"]["node"]["name"] == "T"


@pytest.mark.parametrize(
    ("op", "verdict"),
    [("Relu", "match"), ("LeakyRelu", "inconclusive"), ("LeakyRelu<alpha=0.5>", "inconclusive")],
)
def test_another_op_counts_even_if_it_changes_little(op, verdict):
    ends, w = "(float[16, 32] x) => (float[16, 32] y)", normal(32, 32, seed=1)
    original = parse(f"{ends} {{ a = MatMul(x, w) y = Relu(a) }}", w=w)
    body = f"h = Cast<to=10>(x) a = MatMul(h, w) r = {op}(a) y = Cast<to=1>(r)"
    model = parse(f"{ends} {{ {body} }}", w=w.astype(np.float16))
    report = locate(model, normal(16, 32), original=original, target=targets.strict_fp16)
    assert report.verdict == verdict
    assert ("something else than its original" in text(report)) == (op != "Relu")


def test_an_attribute_that_only_spells_out_its_default_is_not_blamed():
    graph = """(float[4, 8] x) => (float[4, 8] y) {{ s = Shape(x) n = Gather{}(s, both)
        r = Reshape(x, n) y = LeakyRelu<alpha={}>(r) }}"""
    original, model = (parse(graph.format(*x), both=[0, 1]) for x in [("", 0.1), ("<axis=0>", 0.9)])
    said = text(tb.bisect(model, normal(4, 8), original=original, target=targets.healthy))
    assert "'Y'" in said and "0.9 " in said and "'N'" not in said


@pytest.mark.parametrize("factor", [-7, np.nan])
def test_the_best_rows_of_a_list_are_not_taken_for_near_ties(factor):
    graph = """(float[200, 4] x) => (float[50, 4] y, float[50] s) {
        best = ReduceMax<axes=[1], keepdims=0>(x) s, at = TopK(best, k)
        rows = Gather(x, at) y = Mul(rows, f) }"""
    spoilt = np.where(np.arange(50)[:, None] < 5, factor, 1)
    original, model = (parse(graph, k=[50], f=np.float32(f)) for f in (np.ones((50, 1)), spoilt))
    options = {"original": original, "atol": 1e-3, "target": targets.healthy}
    assert locate(model, normal(200, 4), **options).verdict == "inconclusive"


def test_a_clip_that_the_range_stood_for_comes_back():
    graph = """(float[4, 8] x) => (float[4, 8] y) {
        p = MatMul(x, w) n = Clip(p, low, top) y = Sin(n) }"""
    original = parse(graph, w=normal(8, 8) / 4, low=np.float32(0), top=np.float32(0.3))
    report = tb.bisect(
        quantised(0.03, 0.0002), normal(4, 8), target=targets.healthy, original=original
    )
    assert report.workaround.nodes == ["R"]
    assert_repaired(report, normal(4, 8), original=original)
    far = targets.healthy(report.workaround.model, {"x": 9 * normal(4, 8)}, None)["y"]
    assert far.max() == pytest.approx(np.sin(0.3), abs=1e-3)


def test_a_target_that_computes_wider_than_the_types_gets_a_warning():
    def wide(model, inputs, profile):
        results = targets.healthy(edit.widen(model), widened(inputs), profile)
        return {name: x.astype(np.float16) for name, x in results.items()}

    report = tb.bisect(cancelling(), X, target=wide, original=cancelling(np.float32))
    assert report.verdict == "match"
    assert "Another runtime or build may not. Lost at: 'DOWN'" in text(report)
