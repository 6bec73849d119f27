"""Tell whether an edited test case still shows the fault that was confirmed, and no other.

An edit changes values and shapes, so it can make a model invalid, or bring out an overflow or
another defect. A search that accepted any error would drift to those, and blame the wrong node.
"""

import logging
import math
import weakref
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial
from typing import Literal

import numpy as np

from trt_bisect.graph import types, walk
from trt_bisect.judge import Evidence, ReferenceFailed, explain
from trt_bisect.judge.evidence import FloatType
from trt_bisect.judge.verdict import passes_without_culprit
from trt_bisect.loading.shape_grid import SHAPES_PER_PROFILE
from trt_bisect.search.confirm import passes_when_static, passing_float_type
from trt_bisect.search.cut import Reducer
from trt_bisect.search.fault import Fault
from trt_bisect.search.oracle import Oracle, Trial
from trt_bisect.search.reduce import whole_profile
from trt_bisect.search.subgraph import Cutter, Subgraph, TestCase
from trt_bisect.search.trace import establish

logger = logging.getLogger(__name__)

# An error this many times its allowance is beyond doubt. A smaller one may fade by half at most.
_CLEAR_MARGIN = 10.0
# Edited shape arithmetic can ask for any amount of memory, and an edited Loop may never end.
_MOST_GROWTH, _ALWAYS_SMALL = 4, 2**16
_REFERENCE_SECONDS, _SECONDS_PER_ELEMENT = 3.0, 4e-6


class EditOracle:
    """Holds each edited test case to what the confirmed one showed."""

    def __init__(self, origin: Fault, passes_in: Callable[[], FloatType | None]) -> None:
        """Record what the original meets, to hold each edit to it.

        `passes_in` gives the result of the original's control in another float type.
        """
        self.origin, self._passes_in, self._reference = origin, passes_in, origin.cutter.reference
        self._schedule = origin.oracle.session.schedule
        self._oracle = replace(origin.oracle, failure=origin.trial.failure)
        self._margin = min(_margin(origin.trial) / 2, _CLEAR_MARGIN)
        cutter = Cutter.of(origin.cutter.standalone(origin.trial.subgraph), self._reference)
        suspects = frozenset(filter(None, [origin.blame.node]))
        trial = replace(origin.trial, subgraph=cutter.whole)
        self.start = self._fault(self._oracle.on(cutter), trial, suspects)
        # An edit is held to whatever the original met.
        self._checks = types.passes_checker(cutter.graph.model)
        self._reads_inputs = _reads_inputs(cutter, suspects)
        self._runs = not cutter.gaps
        self._is_finite = _is_finite(cutter)
        self._corners_run = not cutter.profiles or cutter.ranges.corners_run
        self._runs_all_over = self._runs and whole_profile.runs_all_over(
            self.start.test_case, self._reference
        )
        self._passed_controls = weakref.WeakKeyDictionary[Cutter, frozenset[int]]()
        self._passed_controls[cutter] = self.start.nodes
        sizes = [math.prod(weight.dims) for weight in cutter.graph.weights.values()]
        sizes += (
            cutter.values.outline(n).size for n in cutter.values if n not in cutter.graph.weights
        )
        self._largest = max([_ALWAYS_SMALL, *(_MOST_GROWTH * size for size in sizes)])
        self._seconds = _REFERENCE_SECONDS + _SECONDS_PER_ELEMENT * sum(sizes)

    def valid(self, test_case: TestCase) -> Cutter | None:
        """Give a cutter for it, if it is as sound a model as the original. Builds nothing."""
        known = types.infer(test_case.model, test_case.inputs).values()
        if not test_case.model.graph.node or any((x.size or 0) > self._largest for x in known):
            return None
        cutter = Cutter.of(test_case, self._reference)
        with self._reference.runner.time_limit(self._seconds):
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
        if self._checks and not types.passes_checker(cutter.test_case(_all_of(cutter)).model):
            return None
        return cutter

    def valid_start(self) -> Fault:
        """Give the start, with earlier nodes if it takes those to be valid all over its profile."""
        if self._runs_all_over or not self._runs:
            return self.start
        wider = whole_profile.with_earlier_nodes(self.origin)
        oracle = wider and self.for_candidate(wider, self.start.suspects)
        found = oracle and self.with_same_culprit(oracle, self.start.suspects)
        if not found or not self.passes_controls(found):
            return self.start
        self._runs_all_over = True
        return found

    def for_candidate(self, test_case: TestCase, suspects: frozenset[str]) -> Oracle | None:
        """Make the oracle for an edited test case, unless that is not worth a build."""
        if suspects and suspects.isdisjoint(node.name for node in test_case.model.graph.node):
            return None
        cutter = self.valid(test_case)
        if cutter is None or (self._reads_inputs and not _reads_inputs(cutter, suspects)):
            return None
        if self._runs_all_over and not self._is_valid_all_over(cutter):
            return None
        return self._oracle.on(cutter)

    def with_same_cause(self, oracle: Oracle, suspects: frozenset[str]) -> Fault | None:
        """Build a candidate, and give its fault if that is of the original's kind and place."""
        if not (trial := oracle.failing(_all_of(oracle.cutter))):
            return None
        fault = self._fault(oracle, trial, suspects)
        return fault if self._has_same_cause(fault) else None

    def with_same_culprit(self, oracle: Oracle, suspects: frozenset[str]) -> Fault | None:
        """Give what `with_same_cause` does, unless it now fails without the culprit too.

        An edit can bring out a fault in an earlier node, which the culprit then only passes on.
        """
        if not passes_without_culprit(self.origin.evidence) or len(suspects) != 1:
            return self.with_same_cause(oracle, suspects)
        culprit = oracle.cutter.graph.position(*suspects)
        rest = oracle.cutter.all_but(culprit, oracle.cutter.whole.nodes)
        control = Subgraph(frozenset() if culprit in rest else rest)
        with self._schedule.beside(partial(oracle.failing, control)) as fails_without:
            fault = self.with_same_cause(oracle, suspects)
            has_drifted = fault and fault.suspect_and_rest()[0] == culprit and fails_without()
            return None if has_drifted else fault

    def passes_controls(self, edited: Fault) -> bool:
        """Say whether it passes with fixed shapes, and in another type, if the original did."""
        if self._passed_controls.get(edited.cutter) == edited.nodes:
            return True
        controls: tuple[Callable[[], bool], ...] = (
            lambda: not self.origin.evidence.needs_dynamic_shape or passes_when_static(edited),
            lambda: not self._passes_in() or passing_float_type(edited) == self._passes_in(),
        )
        if self._schedule.first(controls, lambda passes: None if passes() else "failed"):
            return False
        self._passed_controls[edited.cutter] = edited.nodes
        return True

    def confirm(self, edited: Fault, *, is_minimal: bool) -> Fault | None:
        """Put it through the experiments that the original passed."""
        # A culprit that was named in a larger test case is not in doubt because this one is large.
        is_cut = is_minimal or self.origin.blame.node is not None
        establish(reducer := Reducer(edited.knowing(is_fully_cut=is_cut)))
        found = reducer.best
        if (
            found.verdict != self.origin.verdict
            or (edited.suspects and found.blame.node not in edited.suspects)
            or (self.origin.evidence.is_steady and found.evidence.is_flaky)
            or _symptom(found.trial) != _symptom(self.origin.trial)
            or not self.passes_controls(found)
        ):
            logger.info("The controls give %s, %s", found.verdict, found.blame)
            return None
        return found.knowing(passes_in=self._passes_in())

    def _fault(self, oracle: Oracle, trial: Trial, suspects: frozenset[str]) -> Fault:
        earlier = self.origin.evidence
        evidence = Evidence(
            trial.failure,
            earlier=earlier.earlier,
            needs_serving=earlier.needs_serving,
            effect=earlier.effect,
            reduced_from=earlier,
        )
        return Fault(replace(oracle, failure=trial.failure), trial, evidence, self.origin, suspects)

    def _is_valid_all_over(self, cutter: Cutter) -> bool:
        test_case = cutter.test_case(_all_of(cutter))
        with self._reference.runner.time_limit(self._seconds * SHAPES_PER_PROFILE):
            return whole_profile.runs_all_over(test_case, self._reference)

    def _has_same_cause(self, edited: Fault) -> bool:
        graph, trial = edited.cutter.graph, edited.trial
        if _symptom(trial) != _symptom(self.origin.trial):
            return False
        if trial.failure:
            blamed = None if edited.named_node is None else graph.nodes[edited.named_node].name
        elif cause := explain(edited.oracle.error_bound(edited.test_case), trial.actual):
            if cause.verdict != self.origin.verdict:
                return False
            blamed = cause.node
        else:
            writers = graph.producers([trial.wrong[0].tensor])
            if self.origin.verdict != "wrong" or not writers or _margin(trial) < self._margin:
                return False
            # With readers, the culprit comes before the node that writes the wrong output.
            if self.origin.evidence.readers and edited.suspects:
                return any(graph.nodes[i].name in edited.suspects for i in graph.ancestors(writers))
            blamed = graph.nodes[writers[0]].name
        return not edited.suspects or blamed is None or blamed in edited.suspects


def _all_of(cutter: Cutter) -> Subgraph:
    return Subgraph(cutter.whole.nodes)


def _symptom(trial: Trial) -> Literal["failure", "shape", "NaN or inf", "values"]:
    """Give the kind of error in the first wrong tensor. Which failure it is, the oracle tells."""
    if not trial.wrong:
        return "failure"
    first = trial.wrong[0]
    if first.actual_shape != first.expected_shape:
        return "shape"
    return "values" if math.isfinite(first.largest_error) else "NaN or inf"


def _margin(trial: Trial) -> float:
    """Give the worst element's error over its allowance."""
    worst = trial.wrong[0].worst if trial.wrong else None
    if worst is None or not worst.allowed:
        return math.inf
    ratio = abs(worst.actual - worst.expected) / worst.allowed
    return math.inf if math.isnan(ratio) else ratio


def _reads_inputs(cutter: Cutter, suspects: Collection[str]) -> bool:
    """Say whether a suspect runs as a kernel. One that reads only weights is folded."""
    nodes = (node for node in cutter.graph.nodes if not suspects or node.name in suspects)
    return any(not cutter.constant.issuperset(walk.writes(node)) for node in nodes)


def _is_finite(cutter: Cutter) -> bool:
    computed = (cutter.values[n] for n in cutter.graph.producer if n in cutter.values)
    return all(np.isfinite(array).all() for array in computed if array.dtype.kind == "f")
