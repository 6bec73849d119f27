"""In a model with too many tensors to mark, a wrong cut spares the whole its full draws."""

import time

import numpy as np
import pytest

import trt_bisect as tb
from benchmarks.attention import attention_model
from tests import targets
from tests.models import locate, text
from trt_bisect.judge import memory
from trt_bisect.judge.error_bound.draws import Draws
from trt_bisect.judge.error_bound.estimate import Estimate, Unpassed
from trt_bisect.search import findings
from trt_bisect.trials.budget import Budget


@pytest.fixture(autouse=True)
def little_room(monkeypatch):
    monkeypatch.setattr(memory, "_MOST", 2**21)


def attention():
    return attention_model(3, 256, 128, 8, np.float32)


def scaled(node, when=None):
    return targets.Planted(node, when, scale=1.3, shift=0.0, base=targets.tf32)


def is_fused(model, _):
    return targets.is_fused(model, "b0/mixed", "b0/tokens")


@pytest.fixture
def sizes(monkeypatch):
    """The number of nodes in the model of each batch of full draws."""
    sizes, make = [], Draws.make

    def counting(self, names, draws):
        sizes.append(len(self._model.graph.node))
        return make(self, names, draws)

    monkeypatch.setattr(Draws, "make", counting)
    return sizes


@pytest.mark.parametrize("when", [None, is_fused])
def test_the_whole_model_takes_no_full_draw(sizes, when):
    model, inputs = attention()
    report = locate(model, inputs, target=tb.Custom(scaled("b0/mixed", when), "tf32"))
    assert (report.verdict, report.culprit.name) == ("wrong", "b0/tokens" if when else "b0/mixed")
    assert "accounts for the model's wrong outputs" in text(report)
    assert max(sizes) < len(model.graph.node) / 2


@pytest.mark.parametrize(("node", "shift"), [("b2/gate", 0.05), ("b0/out_bias", 0.002)])
def test_a_second_fault_is_still_found(node, shift):
    second = targets.Planted(node, shift=shift, base=scaled("b0/mixed"))
    report = locate(*attention(), target=tb.Custom(second, "tf32"))
    assert [each.culprit.name for each in report.findings] == ["b0/mixed", node]


def test_a_small_fault_behind_a_large_one_in_its_stretch_is_found():
    second = targets.Planted("b0/mixed", scale=1.006, shift=0.0, base=scaled("b0/softmax"))
    report = locate(*attention(), target=tb.Custom(second, "tf32"))
    assert [each.culprit.name for each in report.findings] == ["b0/softmax", "b0/mixed"]


@pytest.mark.parametrize("node", ["b0/out_bias", "b0/skip1"])
def test_a_small_fault_in_a_cheaper_seam_does_not_bring_back_the_full_draws(sizes, node):
    model, inputs = attention()
    second = targets.Planted(node, shift=0.004, base=scaled("b0/mixed"))
    report = locate(model, inputs, target=tb.Custom(second, "tf32"))
    assert "b0/mixed" in [each.culprit.name for each in report.findings]
    assert max(sizes) < len(model.graph.node) / 2


def test_the_table_of_layers_keeps_the_row_that_shows_the_fault():
    report = locate(*attention(), target=tb.Custom(scaled("b0/mixed"), "tf32"))
    assert report._tensors._scan.suspects and not report._tensors._scan.unseen


def test_a_fault_that_no_seam_holds_is_still_found():
    report = locate(*attention(), target=tb.Custom(scaled("b1/mixed"), "tf32"))
    assert (report.verdict, report.culprit.name) == ("wrong", "b1/mixed")


@pytest.mark.parametrize(("shift", "words"), [(0.05, "rounding could also"), (50, "match: ")])
def test_a_fault_of_a_cut_alone_lets_no_light_draw_fail_the_outputs(monkeypatch, shift, words):
    """Here no light draw passes anything, as if the model's rounding were of a kind it lacks."""
    monkeypatch.setattr(Estimate, "judge", lambda *_: Unpassed.NEEDS_FULL_DRAWS)
    monkeypatch.setattr(Estimate, "allowance", lambda _, floor, **__: floor)
    model, inputs = attention()
    (output,) = targets.outputs(model)

    def target(model, inputs, profile):
        """A cut rounds as the model does, and has one element wrong besides."""
        computes = any(x.name == "b0/skip1" and x.op_type == "Add" for x in model.graph.node)
        found = targets.tf32(model, inputs, profile)
        if computes and targets.outputs(model) != {output} and "b0/skip1" in found:
            found["b0/skip1"].flat[5] += shift
        return found

    assert words in text(locate(model, inputs, target=tb.Custom(target, "tf32")))


def test_one_build_is_still_enough_for_a_verdict():
    target = tb.Custom(scaled("b0/mixed"), "tf32")
    assert tb.bisect(*attention(), target=target, max_builds=1).verdict == "wrong"


def test_a_reproducer_whose_inputs_were_left_out_outlasts_the_time_limit(monkeypatch):
    budgets, start, result = [], Budget.__init__, findings.Findings.result

    def starting(self, *limits):
        start(self, *limits)
        budgets.append(self)

    def late(self, stopped=None):
        self.oracle.cutter.values._again.cache_clear()
        for each in budgets:
            each.deadline = time.monotonic()
        return result(self, stopped)

    monkeypatch.setattr(Budget, "__init__", starting)
    monkeypatch.setattr(findings.Findings, "result", late)
    target = tb.Custom(scaled("b0/mixed"), "tf32")
    report = locate(*attention(), target=target, max_seconds=600)
    assert "b0/softmax" in report.reproducer.inputs
