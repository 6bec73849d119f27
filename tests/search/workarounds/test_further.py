"""A form that is right only on what the samples decide is turned down on the reference."""

import numpy as np
import pytest

import trt_bisect as tb
from tests.models import normal, parse, text
from tests.search.workarounds.deciding import refusing, run_in_turn
from tests.search.workarounds.test_workaround import QUICK
from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.search.workarounds import changes

X = np.float32([0, 1, 2, 0, 0, 3])
WEIGHTS = {
    "half": np.float32(0.5),
    "zero": np.int64(0),
    "unit": np.ones(1, "f4"),
    "yes": True,
    "ten": np.float32(10),
}
# No shift or sign of the input changes what these select.
DEEP = "m = ReduceMean(x) c = Sub(x, m) a = Abs(c) h = Hardmax(a) k = Greater(h, half) "
GUARD = """s = Compress <axis = 0> (x, k) n = Size(s) any = Greater(n, zero) y = If(any) <
    then_branch = a () => (float[1] u) { i = ArgMax(s) u = Cast <to = 1> (i) },
    else_branch = b () => (float[1] v) { v = Neg(unit) }>"""


def model_of(nodes):
    weights = {name: x for name, x in WEIGHTS.items() if name in nodes}
    return parse(f"(float[6] x) => (float[?] y) {{ {nodes} }}", **weights)


@rewrite("If", words="take the first branch of {}")
def first_branch(site):
    return site.graft(site.setting("then_branch"))


@rewrite("ReduceSum", words="take the only element in {}")
def only_element(site):
    return site.Identity(site.input(0))


@pytest.mark.parametrize(
    ("nodes", "op", "form"),
    [
        ("k = Greater(x, half) " + GUARD, "If", first_branch),
        (DEEP + GUARD, "If", first_branch),
        (DEEP + "s = Compress <axis = 0> (x, k) y = ReduceSum(s)", "ReduceSum", only_element),
        (
            """p = Softmax(x) q = ReduceMin(p) y = Loop(, yes, q) <
            body = turn (int64 i, bool go, float[?] a) => (bool on, float[?] z) {
                t = ReduceSum(a) z = Concat <axis = 0> (a, t)
                top = ReduceMax <keepdims = 0> (z) on = Greater(top, ten) }>""",
            "ReduceSum",
            only_element,
        ),
    ],
    ids=["guard", "deep guard", "deep selection", "turns of a while loop"],
)
def test_a_form_that_rests_on_one_decision_is_not_offered(monkeypatch, nodes, op, form):
    monkeypatch.setattr(changes, "REWRITES", [form])
    report = tb.bisect(model_of(nodes), X, target=refusing(op), **QUICK)
    assert report.workaround is None and "other form" in text(report.findings[0]), report
    assert report.fallback


def test_a_form_in_a_part_is_held_to_the_decisions_of_the_whole(monkeypatch):
    monkeypatch.setattr(changes, "REWRITES", [only_element])
    model = model_of(DEEP + "s = Compress <axis = 0> (x, k) y = ReduceSum(s)")
    report = tb.bisect(model, X, target=refusing("Compress", "ReduceSum"), **QUICK)
    assert "Run 'S', 'Y' on ONNX Runtime" in report.fallback.description


def test_a_guard_against_no_detections_stays():
    report = tb.bisect(model_of("k = Greater(x, half) " + GUARD), X, target=refusing("If"), **QUICK)
    assert report.workaround is None
    assert report.fallback.run(np.zeros(6, "f4"))["y"].tolist() == [-1]


def test_a_sound_form_is_offered_and_the_further_inputs_are_counted():
    model = model_of("k = Greater(x, half) " + GUARD)
    found = tb.bisect(model, X, target=refusing("ArgMax"), **QUICK).workaround
    assert "further inputs, made to take other branches" in found.description
    for x, y in ((np.zeros(6, "f4"), -1), (X[::-1].copy(), 0), (X, 2)):
        assert run_in_turn([found.model], {"x": x})["y"].tolist() == [y]


def test_what_a_form_assumes_is_called_unchecked():
    graph = '(float[1, 1, 4] x) => (float[1, 1, 8] y) { y = Resize <mode = "linear"> (x, , by) }'
    model = parse(graph, by=np.float32([1, 1, 2]))
    report = tb.bisect(model, normal(1, 1, 4), target=refusing("Resize"), **QUICK)
    said = "Unchecked: the new form of 'Y' is the same only if its data holds no infinity or NaN."
    assert said in report.workaround.description
    assert "further input" not in report.workaround.description


def test_what_a_form_in_a_part_assumes_is_called_unchecked():
    graph = """(float[1, 1, 4] x) => (int64[3, ?] y)
        { r = Resize <mode = "linear"> (x, , by) y = NonZero(r) }"""
    model, target = parse(graph, by=np.float32([1, 1, 2])), refusing("Resize", "NonZero")
    report = tb.bisect(model, normal(1, 1, 4), target=target, **QUICK)
    assert "Unchecked: the new form of 'R'" in report.fallback.description
