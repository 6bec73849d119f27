"""A divisor that holds only rounding blames no later node, and no remedy lets it give NaN."""

import numpy as np
import onnx
import pytest
from onnx import helper

import trt_bisect as tb
from tests import targets
from tests.models import normal, parse, text

PHASES = """(float[1, 200, 1] x) => (float[{}] y) {{ s = STFT(x, step, window)
    re = Gather<axis=3>(s, zero) im = Gather<axis=3>(s, one) q = Div(im, re) a = Atan(q)
    m = MatMul(a, w) {} }}"""
NORMALISED = "u = ReduceMean(m) c = Sub(m, u) y = InstanceNormalization(c, g, g)"


def phases(last, shape="1, 37, 4"):
    window = np.hanning(21)[:20].astype("f")
    settings = {"step": np.int64(5), "zero": np.int64(0), "one": np.int64(1)}
    weights = {"w": normal(11, 4) / 9, "g": normal(37)}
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
    assert "holds only rounding" in text(report) and "divide by 1 where" in text(report)


def test_its_workaround_gives_numbers():
    fix = tb.bisect(phases(NORMALISED), signal(), target=cancelling).workaround
    assert np.isfinite(cancelling(fix.model, {"x": signal()}, None)["y"]).all()


def test_a_fault_behind_it_is_still_found():
    target = targets.Planted("U", base=cancelling)
    report = tb.bisect(phases(NORMALISED), signal(), target=target, workaround=False)
    assert ("wrong", "U") in [(x.verdict, x.culprit.name) for x in report.findings], report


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
    model = phases("i = NonZero(m) y = Cast<to=1>(i)", "3, ?")
    fallback = tb.bisect(model, signal(), target=LacksNonZero()).fallback
    assert "let 'Q' give 0 for 0/0" in fallback.description
    results = cancelling(fallback.parts[0].model, {"x": signal()}, None)
    assert all(np.isfinite(each).all() for each in results.values())
