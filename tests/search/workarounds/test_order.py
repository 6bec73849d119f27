"""The remedy comes before the smallest reproducer, and may come before the culprit."""

import itertools
from dataclasses import dataclass, replace

import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, node_names, normal, parse, text
from trt_bisect.search.workarounds.judging import Original

PROFILE = {"x": ((1, 8), (2, 8), (4, 8))}


def test_a_budget_that_ends_with_the_workaround_leaves_a_larger_reproducer():
    model, target = chain(8), targets.Compiled(targets.Planted("T6", when=_needs_mark))
    full = tb.bisect(model, target=target, workers=1)
    short = tb.bisect(model, target=target, max_builds=full._counts.remedied.builds)
    assert short.workaround.model == full.workaround.model
    assert (short.culprit.name, len(node_names(short))) == ("T6", 6)
    assert (full.culprit.name, node_names(full)) == ("T6", ["T1", "T6"])


def _needs_mark(model, profile):
    return targets.feeds(model, "T1", "T6") and targets.is_fused(model, "T1", "T6")


@dataclass(frozen=True)
class Specialising(targets.Compiled):
    """Has its fault only on every other run of a sample, as if on specialised kernels."""

    specialize: bool = True
    is_race: bool = False

    def _start(self, worker):
        return replace(super()._start(worker), specialises=self.specialize)

    def _build(self, job, enter):
        profile, model = job.profiles[0] if job.profiles else None, job.as_given()
        turns, last = itertools.count(), None

        def run(sample, timed):
            nonlocal turns, last
            if sample is not last or len(job.runs) == 1:
                turns, last = itertools.count(job.specialised), sample
            is_wrong = next(turns) % 2 and profile and (self.specialize or self.is_race)
            function = self.fault if is_wrong else targets.healthy
            return timed(lambda: function(onnx.ModelProto.FromString(model), sample, profile))

        return run


def bisect_specialising(is_race=False, **options):
    target = Specialising(targets.Planted("T3"), is_race=is_race)
    return tb.bisect(chain(6, "n, 8"), normal(2, 8), profile=PROFILE, target=target, **options)


def test_a_fault_in_specialised_kernels_is_marked_on_them_and_avoided_by_a_setting():
    report = bisect_specialising(workers=1)
    assert (report.culprit.name, node_names(report)) == ("T3", ["T3"])
    assert not report._counts.builds["bisect_both_ends"]  # The marked model showed it.
    assert report.workaround.target.specialize is False
    assert "specialization_strategy to NONE" in text(report)


def test_a_fault_that_needs_a_like_node_far_away_is_found_without_bisecting_the_model():
    model = chain(60, "n, 8")
    op = targets.find(model, "T50").op_type
    other = next(node.name for node in model.graph.node if node.op_type == op)
    target = Specialising(targets.Planted("T50", lambda model, _: targets.find(model, other)))
    report = tb.bisect(model, normal(2, 8), profile=PROFILE, target=target, workers=1)
    assert (report.culprit.name, node_names(report)) == ("T50", [other, "T50"])
    assert not report._counts.builds["step_into_windows"]


def test_that_setting_is_found_before_the_culprit():
    report = bisect_specialising(max_builds=5)
    assert (report.verdict, report.culprit) == ("wrong", None)
    assert report.workaround.target.specialize is False


@pytest.mark.parametrize("workers", [1, 3])
def test_that_setting_is_not_offered_for_a_race(workers):
    found = bisect_specialising(is_race=True, workers=workers).workaround
    assert not found or not found.target or found.target.specialize


@dataclass(frozen=True)
class RareRace(Specialising):
    """Goes wrong in one build of four, on any kernels."""

    tally: object = None

    def _build(self, job, enter):
        with self.tally.open("a") as file:
            is_bad = file.tell() % 4 == 0
            file.write("x")
        return Specialising(self.fault if is_bad else targets.healthy, is_race=True)._build(
            job, enter
        )


def test_that_setting_is_withdrawn_if_it_only_seemed_to_help(tmp_path):
    target = RareRace(targets.Planted("T1"), tally=tmp_path / "tally")
    options = {"profile": PROFILE, "workers": 1, "shrink_nodes": False, "shrink_tensors": False}
    report = tb.bisect(chain(2, "n, 8"), normal(2, 8), target=target, **options)
    assert (report.verdict, report.culprit.name, report.workaround) == ("wrong", "T1", None)


def test_a_fault_that_only_the_search_for_a_workaround_meets_is_named():
    hidden = targets.fused("T4", "T5")
    fault = targets.Planted(
        "T1", lambda m, _: targets.is_fused(m, "T0", "T1"), targets.refuse, base=hidden
    )
    report = tb.bisect(chain(7), target=targets.Compiled(fault))
    assert (report.verdict, report.culprit.name) == ("fails", "T1") and report.workaround
    behind = report.findings[1]
    assert (behind.verdict, behind.culprit.name, behind.is_minimal) == ("wrong", "T5", True)
    assert [node.name for node in behind.reproducer.model.graph.node] == ["T4", "T5"]


@dataclass(frozen=True)
class TimesKernels(targets.Compiled):
    def _start(self, worker):
        return replace(super()._start(worker), timing_gpus=1)


@pytest.mark.parametrize("ops", [("Relu",), ("Relu", "Softmax")])
def test_where_builds_are_slow_the_remedy_does_not_wait_for_the_rest(ops):
    steps = "a = Relu(p) b = Sin(a) c = Relu(b) d = Abs(c) e = Softmax(d) f = Neg(e) g = Abs(f)"
    graph = f"(float[2, 2048] x) => (float[2, 1024] y) {{ p = MatMul(x, w) {steps} y = Neg(g) }}"
    model = parse(graph, w=normal(2048, 1024) / 50)
    fault = targets.AtEach(targets.is_op(*ops), targets.refuse)
    slow, quick = (
        tb.bisect(model, target=each(fault), workers=1) for each in (TimesKernels, targets.Compiled)
    )
    for report in (slow, quick):
        assert [x.nodes for x in report.causes] == [["A", "C"], ["E"]][: len(ops)]
        assert report.is_complete and report.workaround.model == quick.workaround.model
    if len(ops) == 1:
        assert slow._counts.remedied.builds < quick._counts.remedied.builds


def test_a_patched_model_that_does_not_build_is_not_held_against_the_original(monkeypatch):
    compared, equals = [], Original.equals
    monkeypatch.setattr(Original, "equals", lambda *x: compared.append(x[1]) or equals(*x))

    def is_refused(node, model, _):
        """The Softmax only once the Relu before it is rewritten, and so only in the whole model."""
        ops = {each.op_type for each in model.graph.node}
        return node.op_type == "Relu" or (node.op_type == "Softmax" and {"Where", "Cos"} <= ops)

    steps = "a = Relu(x) b = Sin(a) c = Abs(b) d = Neg(c) e = Cos(d) y = Softmax(e)"
    model = parse(f"(float[2, 8] x) => (float[2, 8] y) {{ {steps} }}")
    target = targets.Compiled(targets.AtEach(is_refused, targets.refuse))
    assert tb.bisect(model, target=target, workers=1).workaround
    assert not [each for each in compared for x in each.graph.node if is_refused(x, each, None)]
