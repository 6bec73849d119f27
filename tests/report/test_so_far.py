"""A search that is stopped, or still going, says what it knows."""

import json

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, normal, parse, text
from trt_bisect.judge import ErrorBound, OwnErrors, Reference
from trt_bisect.judge.error_bound.draws import Draws
from trt_bisect.trials.budget import BudgetSpent
from trt_bisect.trials.progress import Progress
from trt_bisect.trials.runner import Runner


def stopped_in(monkeypatch, owner, method, model, target):
    def spent(*_):
        raise BudgetSpent("reached max_seconds=9")

    monkeypatch.setattr(owner, method, spent)
    return tb.bisect(model, normal(2, 8), target=target)


def test_outputs_that_were_not_judged_have_their_errors(monkeypatch):
    graph = """(float[2, 8] x) => (float[2, 8] a, float[2, 8] b, int64[1, 8] c)
    { a = Tanh(x) b = Sin(x) c = ArgMax(b) }"""
    target = targets.Planted("B", scale=-1.0, shift=0.0)
    report = stopped_in(monkeypatch, Draws, "make", parse(graph), target)
    assert (report.verdict, report.culprit) == ("inconclusive", None)
    assert "reached max_seconds=9 before it had judged their difference" in text(report)
    assert "'b' has a relative error of 2 " in text(report)
    assert "'c' differs in 8 of 8 elements." in text(report)
    errors = {x["tensor"]: x for x in json.loads(report.to_json())["differences"]}
    assert (errors["a"]["relative_error"], errors["b"]["is_compared"]) == (0, False)
    assert "relative error of 2" in report._repr_html_()


def test_outputs_that_passed_are_no_match_until_each_node_has(monkeypatch):
    target = targets.Planted("T3", scale=1 + 1e-6, shift=0.0)
    report = stopped_in(monkeypatch, OwnErrors, "measure", chain(), target)
    assert report.verdict == "inconclusive"
    assert "The outputs are within rounding, but the search reached" in text(report)
    assert "'t3' has a relative error of" in text(report)


@pytest.mark.parametrize(
    ("judge", "said"),
    [(ErrorBound, "(6 of 8 noise draws left)"), (OwnErrors, "(1 of 1 tensors left)")],
)
def test_the_progress_line_says_how_much_of_the_step_is_left(judge, said):
    lines, inputs = [], {"x": normal(2, 8)}
    with Runner(tb.OnnxRuntime(), progress=(progress := Progress(lines.append))) as runner:
        progress.enter("Judging")
        bound = judge(Reference(runner), chain(), inputs, "fp32", forgive_overflow=False)
        bound.measure({"t3": targets.healthy(chain(), inputs, None)["t3"] + np.float32(1e-4)})
        progress.tick()
    assert f"Judging {said}" in lines and lines[-1] == "Judging"


def test_outputs_that_could_not_be_compared_are_not_called_within_rounding(monkeypatch):
    graph = """(float[2, 8] x) => (float[2, 8] a, int64[2, n] c) {
        a = Tanh(x) b = Tanh(x) k = Greater(a, b) c = NonZero(k)
    }"""
    target = targets.Planted("A", scale=1 + 2e-7, shift=0.0)
    report = stopped_in(monkeypatch, OwnErrors, "__init__", parse(graph), target)
    assert report.verdict == "inconclusive" and "'c' has the shape" in text(report)
    assert "within rounding" not in text(report)
