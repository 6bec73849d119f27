"""Tell whether an edited reproducer still shows the fault that was found, and no other.

An edit changes values and shapes, so it can make a model invalid, or bring out an overflow or
another defect. A search that accepted any error would drift to those, and blame the wrong node.
"""

import logging
import math
from collections.abc import Collection
from dataclasses import dataclass

import numpy as np
import onnx
from onnx import ModelProto

from trt_bisect.graph import types, walk
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.search.classify.faults import explain
from trt_bisect.search.confirm.experiments import conclude, suspect_and_rest
from trt_bisect.search.oracle.trials import Answer, Problem, Trial
from trt_bisect.search.reduce.cuts import Narrowing
from trt_bisect.search.result import Diagnosis
from trt_bisect.search.subgraph.cutter import Cutter, Subgraph, TestCase

logger = logging.getLogger(__name__)

# An error this many times its allowance is beyond doubt. A smaller one may fade by half at most.
_CLEAR_MARGIN = 10.0
# Edited shape arithmetic can ask for any amount of memory, and an edited Loop may never end.
_MOST_GROWTH, _ALWAYS_SMALL = 4, 2**16
_REFERENCE_SECONDS, _SECONDS_PER_ELEMENT = 3.0, 4e-6


@dataclass(frozen=True, eq=False)
class Shown:
    """A model that has been run and has shown the fault."""

    problem: Problem
    trial: Trial
    test_case: TestCase
    suspects: frozenset[str]
    """The culprit is one of these nodes. Empty if it may be any."""


class SameFault:
    def __init__(self, problem: Problem, found: Diagnosis, evaluator: Reference | None) -> None:
        assert found.test_case and found.trial
        self._origin, self._found, self._evaluator = problem, found, evaluator
        self._reference = problem.cutter.reference
        self.failure = found.trial.failure
        self._margin = min(_margin(found.trial) / 2, _CLEAR_MARGIN)
        cutter = Cutter.of(found.test_case, self._reference)
        culprits = () if found.culprit is None else (found.nodes[found.culprit].name,)
        self.start = Shown(self._problem(cutter), found.trial, found.test_case, frozenset(culprits))
        # An edit is held to whatever the original met.
        self._checks = _passes_checker(found.test_case.model)
        self._reads_inputs = _reads_inputs(cutter, culprits)
        self._runs = not cutter.gaps
        self._is_finite = _is_finite(cutter)
        self._corners_run = not cutter.profiles or cutter.ranges.corners_run
        sizes = [math.prod(weight.dims) for weight in cutter.graph.weights.values()]
        sizes += (cutter.values[n].size for n in cutter.values if n not in cutter.graph.weights)
        self._largest = max([_ALWAYS_SMALL, *(_MOST_GROWTH * size for size in sizes)])
        self._seconds = _REFERENCE_SECONDS + _SECONDS_PER_ELEMENT * sum(sizes)

    def valid(self, test_case: TestCase) -> Cutter | None:
        """The piece as a cutter, if it is as sound a model as the original. Builds nothing."""
        known = types.infer(test_case.model, test_case.inputs)
        if not test_case.model.graph.node or any(
            (x.size or 0) > self._largest for x in known.values()
        ):
            return None
        cutter = Cutter.of(test_case, self._reference)
        with self._reference.time_limit(self._seconds):
            try:
                if self._runs:
                    cutter.require_every_value()
                if not all(gap.lacks_op for gap in cutter.gaps):
                    return None
                if self._is_finite and not _is_finite(cutter):
                    return None
                if self._corners_run and test_case.profiles and not cutter.ranges.corners_run:
                    return None
            except ReferenceFailed:
                return None
        if self._checks and not _passes_checker(cutter.test_case(_all_of(cutter)).model):
            return None
        return cutter

    def shown_by(self, test_case: TestCase, suspects: Collection[str]) -> Shown | None:
        names = {node.name for node in test_case.model.graph.node}
        if suspects and names.isdisjoint(suspects):
            return None
        cutter = self.valid(test_case)
        if cutter is None or (self._reads_inputs and not _reads_inputs(cutter, suspects)):
            return None
        problem = self._problem(cutter)
        answer, trial = problem.check(_all_of(cutter), self.failure)
        if answer is not Answer.SAME:
            return None
        shown = Shown(problem, trial, cutter.test_case(trial.subgraph), frozenset(suspects))
        return shown if self._has_same_cause(shown) else None

    def has_drifted(self, shown: Shown) -> bool:
        """Whether it fails without the culprit too, as the original did not.

        An edit can bring out a fault in an earlier node, which the culprit then only passes on.
        """
        if not self._found.passes_without_culprit or len(shown.suspects) != 1:
            return False
        problem, trial = shown.problem, shown.trial
        suspect, rest = suspect_and_rest(problem.cutter, trial, trial.subgraph.nodes)
        if suspect is None or not rest or suspect in rest:
            return False
        is_culprit = problem.graph.nodes[suspect].name in shown.suspects
        return is_culprit and problem.check(Subgraph(rest), self.failure)[0] is Answer.SAME

    def confirm(self, shown: Shown, *, is_minimal: bool) -> Diagnosis | None:
        """Put it through the controls that the original passed."""
        search = Narrowing(shown.problem, shown.trial)
        # A culprit that was named in a larger piece is not in doubt because this one is large.
        search.finished = is_minimal or self._found.culprit is not None
        found = conclude(search, self._evaluator, is_known=len(shown.suspects) == 1)
        name = None if found.culprit is None else found.nodes[found.culprit].name
        was_steady = self._found.repeats and not self._found.repeats.is_flaky
        if (
            found.verdict != self._found.verdict
            or (shown.suspects and name not in shown.suspects)
            or (was_steady and found.repeats and found.repeats.is_flaky)
        ):
            logger.info("The controls give %s at %s, %s", found.verdict, name, found.repeats)
            return None
        return self._inherit(found)

    def unconfirmed(self, shown: Shown) -> Diagnosis | None:
        """What can be said of it with no further run. None if that would lose the culprit."""
        if len(shown.suspects) != 1 and self._found.culprit is not None:
            return None
        found = Diagnosis(self._found.verdict, doubt=self._found.doubt, reason=self._found.reason)
        if len(shown.suspects) == 1:
            found.culprit = shown.problem.graph.position(*shown.suspects)
        found.may_start_earlier = self._found.may_start_earlier
        found.attach(shown.problem.cutter, shown.trial)
        return self._inherit(found)

    def _inherit(self, found: Diagnosis) -> Diagnosis:
        found.behind_another, found.reach = self._found.behind_another, self._found.reach
        if self._found.blames_setup:  # A smaller model may pass the control that this one failed.
            if found.culprit is not None:
                found.others = [*found.others, found.culprit]
            found.blames_setup, found.culprit, found.doubt = True, None, self._found.doubt
        return found

    def _problem(self, cutter: Cutter) -> Problem:
        problem = Problem(cutter, self._origin.target)
        problem.forgive_overflow, problem.tries = self._origin.forgive_overflow, self._found.tries
        # The message to match still holds the names of nodes that are gone.
        problem.names += [*self._origin.names, *self._found.names]
        return problem

    def _has_same_cause(self, shown: Shown) -> bool:
        graph, trial = shown.problem.graph, shown.trial
        if trial.failure:
            position = trial.failure.node
            is_named = position is not None and position < len(graph.nodes)
            blamed = graph.nodes[position or 0].name if is_named else None
        elif cause := explain(shown.problem.bound(shown.test_case), trial.actual):
            if cause.verdict != self._found.verdict:
                return False
            blamed = cause.node
        else:
            writers = graph.producers([trial.wrong[0].tensor])
            if self._found.verdict != "wrong" or not writers or _margin(trial) < self._margin:
                return False
            blamed = graph.nodes[writers[0]].name
        return not shown.suspects or blamed is None or blamed in shown.suspects


def _all_of(cutter: Cutter) -> Subgraph:
    return Subgraph(cutter.whole.nodes)


def _margin(trial: Trial) -> float:
    """The worst element's error over its allowance."""
    worst = trial.wrong[0].worst if trial.wrong else None
    if worst is None or not worst.allowed:
        return math.inf
    ratio = abs(worst.actual - worst.expected) / worst.allowed
    return math.inf if math.isnan(ratio) else ratio


def _reads_inputs(cutter: Cutter, suspects: Collection[str]) -> bool:
    """A node that reads only weights is folded by the builder, and never runs as a kernel."""
    nodes = (node for node in cutter.graph.nodes if not suspects or node.name in suspects)
    return any(not cutter.constant.issuperset(walk.writes(node)) for node in nodes)


def _is_finite(cutter: Cutter) -> bool:
    computed = (cutter.values[n] for n in cutter.graph.producer if n in cutter.values)
    return all(np.isfinite(array).all() for array in computed if array.dtype.kind == "f")


def _passes_checker(model: ModelProto) -> bool:
    try:
        onnx.checker.check_model(model, full_check=True)
    except (onnx.checker.ValidationError, onnx.shape_inference.InferenceError):
        return False
    return True
