"""Try each change on a subgraph around its fault, which is quick."""

import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import TypeVar

from trt_bisect.errors import BisectError
from trt_bisect.graph.match import counterparts
from trt_bisect.judge.failures import got_further, same_failure
from trt_bisect.rewrites import Known
from trt_bisect.search.fault import Fault
from trt_bisect.search.reduce import in_runs
from trt_bisect.search.remedy import Change
from trt_bisect.search.subgraph import TestCase
from trt_bisect.search.workarounds.applying import apply, everywhere
from trt_bisect.search.workarounds.changes import kinds_of_change
from trt_bisect.search.workarounds.judging import Original
from trt_bisect.trials.runner import Build

_Item = TypeVar("_Item")
_MOST_THINNED = 16
# If the whole model has turned down this many changes of one kind, the next kind gets its turn.
_MOST_OF_A_KIND = 4
# A fusion can reach past the fault's own nodes, so in a large model this many more are taken.
_RADIUS, _LARGEST_SURROUNDINGS = 4, 0.25


class Candidates:
    """The changes that work on one fault's subgraph, each made at all its places."""

    def __init__(
        self,
        fault: Fault,
        places: Sequence[int],
        faulty: Iterable[int],
        known: Known,
        ops: Collection[str],
        give_up: Callable[[Change], None],
    ) -> None:
        """`faulty` are the places of every fault, which the subgraph must keep clear of."""
        self.fault, self.places, self._known, self._give_up = fault, places, known, give_up
        self._ops = ops
        self.needed_marks: set[str] = set()
        """Those without which even a subgraph goes wrong."""
        self.halfway: Change | None = None
        """The first rewrite whose own nodes fail in another way, which a second may mend."""
        cutter = fault.cutter
        self._near = cutter.around(fault.nodes, _RADIUS, cutter.whole.nodes.difference(faulty))

    def __iter__(self) -> Iterator[Change]:
        fault, width = self.fault, self.fault.oracle.session.target.width
        # The output of an overflowing subgraph is itself too large, whatever computes it.
        is_tried = fault.verdict != "overflow"
        kept = [0] * len(kinds := kinds_of_change(fault, self._known, self._ops))
        offered = (
            (n, x) for n, kind in enumerate(kinds) for x in kind if kept[n] < _MOST_OF_A_KIND
        )
        started = ((n, x, self._start(x) if is_tried else None) for n, x in offered)
        for kind, change, build in ahead(started, width):
            if kept[kind] == _MOST_OF_A_KIND:
                continue
            if build and not self._works(change, build):
                self._give_up(change)
                if not self.halfway and change.rewritten and self._fails_otherwise(build):
                    self.halfway = self._at_each_place(change)
                continue
            kept[kind] += 1
            spare = each_mark(change, fault.cutter.graph.producer) if self._surroundings else []
            spare += [Change(rewritten={name: x}) for name, x in change.rewritten.items()]
            if build and len(spare) > 1:
                fewer = thinned(change, spare, self._works)
                self.needed_marks |= self._at_each_place(fewer).marks
                if fewer != change:
                    yield self._at_each_place(fewer)
            yield self._at_each_place(change)

    @functools.cached_property
    def _surroundings(self) -> TestCase | None:
        """A wider subgraph that has the fault too, if the model is much larger still.

        Around a failure it may hold faults that are not known yet, and would refuse every change.
        """
        fault, cutter = self.fault, self.fault.cutter
        wider, most = cutter.runnable(self._near), _LARGEST_SURROUNDINGS * len(cutter.graph.nodes)
        if fault.verdict in ("overflow", "fails") or len(wider.nodes) > most:
            return None
        oracle = replace(fault.oracle, is_proof=False)
        return cutter.test_case(wider) if oracle.failing(wider) else None

    @functools.cached_property
    def _test_case(self) -> TestCase:
        return self._surroundings or self.fault.cutter.standalone(self.fault.trial.subgraph)

    @functools.cached_property
    def _original(self) -> Original:
        return Original(self.fault.oracle, self._test_case.model)

    def _start(self, change: Change) -> Build:
        oracle, test_case = self.fault.oracle, self._test_case
        model, options = apply(change, oracle, self._known, test_case.model)
        target = oracle.session.target
        runs = target.many_runs if oracle.tries > 1 else target.few_runs
        return target.submit(model, [test_case.inputs], test_case.profiles, options, runs=runs)

    def _works(self, change: Change, first: Build | None = None) -> bool:
        oracle, samples = self.fault.oracle, [self._test_case.inputs]
        for attempt in range(oracle.tries):
            build = first if first and not attempt else self._start(change)
            try:
                outcome = oracle.session.target.outcome(build)
            except BisectError:
                return False
            if outcome.failure or self._original.first_wrong(outcome, samples) is not None:
                return False
        return True

    def _fails_otherwise(self, build: Build) -> bool:
        before, now = self.fault.trial.failure, build.so_far and build.so_far.failure
        if not before or not now or got_further(before, now):
            return False
        return not same_failure(before, now, self.fault.oracle.trials.names)

    def _at_each_place(self, change: Change) -> Change:
        graph, culprit = self.fault.cutter.graph, self.fault.culprit
        others = [index for index in self.places if index != culprit]
        places = [
            counterparts(graph, culprit, i, self._near) for i in others if culprit is not None
        ]
        return everywhere(change, graph, self._known, places)


def each_mark(change: Change, in_order: Iterable[str]) -> list[Change]:
    return [Change(marks=frozenset([name])) for name in in_order if name in change.marks]


def thinned(change: Change, spare: Sequence[Change], works: Callable[[Change], bool]) -> Change:
    """The change without those of the spare parts that it works without."""
    attempts = itertools.count()

    def drop(run: Sequence[Change]) -> bool:
        nonlocal change
        fewer = change.without(functools.reduce(operator.or_, run))
        if is_kept := fewer != Change() and next(attempts) < _MOST_THINNED and works(fewer):
            change = fewer
        return is_kept

    def first(runs: Iterable[Sequence[Change]]) -> int | None:
        return next((position for position, run in enumerate(runs) if drop(run)), None)

    in_runs(spare, first, max(1, len(spare) // 2))
    return change


def ahead(items: Iterator[_Item], width: int) -> Iterator[_Item]:
    """Each item, with the next few made already."""
    made = deque(itertools.islice(items, width - 1))
    for item in items:
        made.append(item)
        yield made.popleft()
    yield from made
