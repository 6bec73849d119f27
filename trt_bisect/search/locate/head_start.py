"""The first steps of a search for wrong values, which need no result of the untouched model."""

import contextlib
from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from trt_bisect.judge import gap, overflow
from trt_bisect.judge.difference import distance
from trt_bisect.search.cut import Reducer
from trt_bisect.search.fault import Fault, Whole
from trt_bisect.search.locate.aim import aimed_windows, can_aim
from trt_bisect.search.oracle import Oracle, Scan, Trial, first_request, scan
from trt_bisect.search.trace import trace
from trt_bisect.tensors import Tensors, cast
from trt_bisect.trials.strands import Once, lazy
from trt_bisect.trials.workers import FEW_NODES

# Starting more would slow the model's own build, so the rest wait for a fault.
_EARLY_WORKERS = 5
_FIRST_SUSPECTS = 2
# Of an output's error, after a fault's values are put in. One of 25 like places leaves so much.
_MOST_LEFT = 0.98


class HeadStart:
    """Takes each step when it is asked for or, inside a `with` block, on idle workers."""

    def __init__(self, oracle: Oracle) -> None:
        self._oracle, self._is_large = oracle, len(oracle.cutter.graph.nodes) > FEW_NODES
        self._marking, self._aiming = contextlib.ExitStack(), contextlib.ExitStack()
        self._shows_late = oracle.session.target.fault_shows_late
        self._scans: dict[bool, Scan] = {}
        self.trace_lead = Once(lambda: trace(self.lead) if self.lead else None)

    def __enter__(self) -> "HeadStart":
        session = self._oracle.session
        if session.has_values_to_judge and len(session.case.samples) == 1:
            beside = session.schedule.beside
            self._marking.enter_context(beside(lambda: self.marked))
            self._aiming.enter_context(beside(self.trace_lead))
        return self

    def __exit__(self, *_: object) -> None:
        with self._marking:
            self._aiming.close()

    def continued(self, whole: Whole | None) -> "HeadStart":
        """Stop the steps that the model's own result has made useless, and give what is left."""
        has_run = whole and not whole.trial.failure and whole.oracle.cutter is self._oracle.cutter
        if not has_run or self._shows_late != self._oracle.session.target.fault_shows_late:
            self.__exit__()
            return HeadStart(whole.oracle) if whole else self
        if whole and not whole.trial.wrong:
            self._aiming.close()
        return self

    @lazy
    def marked(self) -> Trial:
        """Build and run the model with its inner tensors marked, as far as they fit in memory."""
        cutter = self._oracle.cutter
        self._oracle.session.target.warm_up(_EARLY_WORKERS if self._is_large else 2)
        if self._is_large and not cutter.values_so_far:  # The real values take a while.
            cutter = cutter.with_zeros() or cutter
        oracle = self._oracle.on(cutter)
        return oracle.trials.run(first_request(oracle, cutter.whole))

    @lazy
    def lead(self) -> Reducer | None:
        return Reducer(Fault.of(self._oracle_if_wrong, self._aimed)) if self._aimed else None

    @lazy
    def _aimed(self) -> Trial | None:
        """Find a wrong cut around where the tensors between the engine's kernels go astray."""
        windows = aimed_windows(self._oracle) if can_aim(self._oracle) else []
        return self._first_wrong(windows) if windows else None

    def scan(self, oracle: Oracle) -> Scan:
        """Judge each node of the marked model, on that oracle's terms."""
        if (terms := oracle.forgives_overflow) not in self._scans:
            self._scans[terms] = scan(oracle, oracle.cutter.whole, self.marked)
        return self._scans[terms]

    def reached_by_a_fault(self, expected: Tensors, actual: Tensors) -> list[str]:
        """List the outputs whose error is clearly due, in part, to a cut around a first suspect."""
        cutter = self._oracle.cutter
        if not (trial := self._aimed):
            suspects = self.scan(self._oracle_if_wrong).suspects[:_FIRST_SUSPECTS]
            trial = self._first_wrong(map(cutter.stretch, suspects))
        predicted = cutter.values.run_with(_without_rounding(trial)) if trial else None
        return [
            name
            for name, array in (predicted or {}).items()
            if name in actual
            if gap(array, actual[name]) < _MOST_LEFT * gap(expected[name], actual[name])
        ]

    def _first_wrong(self, cuts: Iterable[Iterable[int]]) -> Trial | None:
        cutter, in_use = self._oracle.cutter, self._oracle.cutter.graph.in_use()
        self._oracle.session.target.warm_up()
        nodes = (cutter.main_nodes(in_use.intersection(each)) for each in cuts)
        return self._oracle_if_wrong.first_failing(map(cutter.runnable, nodes))

    @lazy
    def _oracle_if_wrong(self) -> Oracle:
        """Give the oracle that the search will have if the model's outputs are wrong."""
        oracle, cutter = self._oracle, self._oracle.cutter
        bound = oracle.error_bound(cutter.test_case(cutter.whole))
        is_harmless = overflow.overflow_is_harmless(bound, cutter.values)
        return replace(oracle, forgives_overflow=is_harmless)


def _without_rounding(trial: Trial) -> Tensors:
    """Give a trial's wrong tensors, with the right value in each element that only rounding moved.

    A cut rounds as the whole model does, so its rounding would explain a healthy output too.
    """
    found = {}
    for name in (each.tensor for each in trial.wrong):
        right, found[name] = trial.expected[name], trial.actual[name]
        if right.shape == found[name].shape:
            is_wrong = distance(right, found[name]) > trial.allowance[name]
            found[name] = np.where(is_wrong, cast(found[name], right.dtype), right)
    return found
