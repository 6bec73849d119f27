"""A divisor that holds only rounding blames no later node, and no remedy lets it give NaN."""

import numpy as np
import onnx
import pytest
from onnx import helper

import trt_bisect as tb
from tests import targets
from tests.models import normal, parse, text
from trt_bisect.graph import types

PHASES = """(float[1, 200, 1] x) => (float[{}] y) {{ s = STFT(x, step, window)
    re = Gather<axis=3>(s, zero) im = Gather<axis=3>(s, one) q = Div(im, re) a = Atan(q)
    m = MatMul(a, w) {} }}"""
NORMALISED = "u = ReduceMean(m) c = Sub(m, u) y = InstanceNormalization(c, g, g)"


def phases(last, shape="1, 37, 4"):
    window = np.hanning(21)[:20].astype("f")
    settings = {"step": np.int64(5), "zero": np.int64(0), "one": np.int64(1)}
    weights = {"w": normal(11, 4) / 9, "g": normal(37), "g0": np.float32(-9)}
    return parse(PHASES.format(shape, last), window=window, **settings, **weights)


def signal(steady=60):
    x = normal(1, 200, 1)
    x[0, :steady] = 0.03
    return x


def cancelling(model, inputs, profile):
    """Is healthy, but gets exactly 0 for the sums that leave the reference some rounding."""
    if node := targets.find(model, "S"):
        result, node.output[0] = node.output[0], "unflushed"
        model.graph.node.append(helper.make_node("Shrink", ["unflushed"], [result], lambd=2e-6))
    return targets.healthy(model, inputs, profile)


@pytest.mark.parametrize("last", [NORMALISED, "y = Tanh(m)"])
def test_the_quotient_is_named(last):
    report = tb.bisect(phases(last), signal(), target=cancelling)
    assert (report.verdict, report.culprit.name) == ("undefined", "Q"), report
    assert "holds only rounding" in text(report) and "give 0 for 0/0" in text(report)


def test_rounding_over_an_exact_zero_blames_no_later_node():
    model = parse(
        """(float[1, 200, 1] x, float[1, 37, 11] re) => (float[1, 37, 4] y) {
        s = STFT(x, step, window) im = Gather<axis=3>(s, one) q = Div(im, re) a = Atan(q)
        y = MatMul(a, w) }""",
        window=np.ones(20, "f"), step=np.int64(5), one=np.int64(1), w=normal(11, 4),
    )  # fmt: skip
    inputs = {"x": signal(), "re": normal(1, 37, 11)}
    inputs["re"][0, :5, 10] = 0
    report = tb.bisect(model, inputs, target=cancelling)
    assert (report.verdict, report.culprit.name) == ("undefined", "Q"), report


def test_its_workaround_gives_numbers():
    fix = tb.bisect(phases(NORMALISED), signal(), target=cancelling).workaround
    assert np.isfinite(cancelling(fix.model, {"x": signal()}, None)["y"]).all()


def test_nan_that_the_guard_does_not_mend_is_the_targets_fault():
    target = targets.downstream("S", "Y", shift=np.nan)
    report = tb.bisect(phases(NORMALISED), signal(), target=target, workaround=False)
    assert (report.verdict, report.culprit.name) == ("wrong", "Y"), report


def test_a_fault_behind_it_is_still_found():
    target = targets.Planted("U", base=cancelling)
    report = tb.bisect(phases(NORMALISED), signal(), target=target, workaround=False)
    assert ("wrong", "U") in [(x.verdict, x.culprit.name) for x in report.findings], report


def nudging(model, inputs, profile):
    """Is healthy, but rounds the sums that cancel to other values than the reference does."""
    if targets.find(model, "S"):
        targets.corrupt(model, "S", shift=1e-7)
    return targets.healthy(model, inputs, profile)


@pytest.mark.parametrize(
    ("steady", "base", "last"),
    [
        (60, cancelling, "y = ReduceMean<axes=[1]>(l)"),
        (170, cancelling, "y = Neg(l)"),
        (170, nudging, "t = Transpose<perm=[0,2,1]>(l) y = MatMul(t, l)"),
    ],
    ids=["all NaN", "traced to the quotient", "within the bound"],
)
def test_so_is_one_that_marking_hides(steady, base, last):
    model = phases(f"l = LeakyRelu(m) {last}", "1, ?, 4")
    target = targets.fused("M", "L", scale=1.3, shift=0.0, base=base)
    report = tb.bisect(model, signal(steady), target=target)
    assert ("wrong", "L") in [(x.verdict, x.culprit.name) for x in report.findings], report
    assert "mark 'm'" in report.workaround.description
    assert "relative error of 0," not in text(report)


@pytest.mark.parametrize("steady", [0, 60])
def test_a_workaround_for_another_fault_guards_it_if_the_values_call_for_that(steady):
    target = targets.AtEach(targets.is_op("Softplus"), targets.refuse)
    fix = tb.bisect(phases("y = Softplus(m)"), signal(steady), target=target).workaround
    assert ("'Q' give 0 for 0/0" in fix.description) == bool(steady)
    assert np.isfinite(cancelling(fix.model, {"x": signal(steady)}, None)["y"]).all()


class LacksNonZero(targets.BuildsOnly):
    def _build(self, job, enter):
        if any(x.op_type == "NonZero" for x in onnx.load_from_string(job.as_given()).graph.node):
            targets.refuse()


def test_a_fallback_that_could_not_be_run_guards_it():
    model = phases(
        "p = Greater(g, g0) i = NonZero(p) j = Squeeze(i) y = Gather<axis=1>(m, j)", "1, ?, 4"
    )
    fallback = tb.bisect(model, signal(), target=LacksNonZero()).fallback
    assert "let 'Q' give 0 for 0/0" in fallback.description
    values = {"x": signal()}
    for part in fallback.parts:
        feeds = {each.name: values[each.name] for each in part.model.graph.input}
        values |= cancelling(part.model, feeds, {n: [x.shape] * 3 for n, x in feeds.items()})
    assert np.isfinite(values["y"]).all()


def test_a_model_that_replaces_nan_itself_gets_no_guard():
    model = phases("n = IsNaN(m) o = Where(n, g0, m) y = Softplus(o)")
    target = targets.AtEach(targets.is_op("Softplus"), targets.refuse)
    assert "0/0" not in tb.bisect(model, signal(), target=target).workaround.description


def test_nor_does_it_for_an_output_that_is_not_finite_anyway():
    model = phases("n = IsNaN(m) o = Where(n, g0, m) y = Softplus(o) z = Log(x)")
    model.graph.output.append(helper.make_tensor_value_info("z", 1, [1, 200, 1]))
    target = targets.AtEach(targets.is_op("Softplus"), targets.refuse)
    assert "0/0" not in tb.bisect(model, signal(), target=target).workaround.description


def test_silence_in_the_sample_does_not_cost_the_workaround():
    x, target = signal(), targets.AtEach(targets.is_op("Softplus"), targets.refuse)
    x[0, 150:] = 0
    assert tb.bisect(phases("y = Softplus(m)"), x, target=target).workaround


@pytest.mark.parametrize("spoil", [lambda y: y + 50, np.zeros_like, np.negative])
def test_it_excuses_no_more_than_it_can_do(spoil):
    model = phases("u = ReduceMean<axes=[1]>(m) y = Add(u, g0)", "1, 1, 4")
    outputs = targets.healthy(model, {"x": signal(22)}, None)
    assert tb.compare(model, signal(22), outputs={"y": spoil(outputs["y"])}).verdict == "wrong"


def test_one_huge_divisor_does_not_make_rounding_of_the_others():
    graph = "(float[4, 16] a, float[4, 16] c) => (float[4, 16] q) { d = Add(a, far) q = Div(c, d) }"
    model = parse(graph, far=np.array([1e9] + [0] * 15, "f"))
    inputs = {"a": normal(4, 16) + np.sign(normal(4, 16)), "c": normal(4, 16, seed=1)}
    report = tb.bisect(model, inputs, target=targets.fused("D", "Q", scale=2.0, shift=0.0))
    assert (report.verdict, report.culprit.name) == ("wrong", "Q")


@pytest.mark.parametrize("shape", [(1, 200, 1), (1, 200)], ids=["as specified", "as exported"])
def test_the_sign_of_an_empty_bin_is_no_fault(shape):
    model = phases("p = Greater(im, none) y = Cast<to=1>(p)", "1, 37, 11")
    model.graph.initializer.append(onnx.numpy_helper.from_array(np.float32(0), "none"))
    del model.graph.input[0].type.tensor_type.shape.dim[len(shape) :]
    x = signal().reshape(shape)
    assert types.infer(model, {"x": x})["im"].shape == (1, 37, 11)
    assert tb.bisect(model, x, target=cancelling).verdict in ("match", "rounding")
