"""Try each change on a subgraph around its fault, which is quick."""

import functools
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import chain
from typing import NamedTuple

from trt_bisect.graph.match import counterparts
from trt_bisect.judge.failures import got_further, same_failure
from trt_bisect.rewrites import Known
from trt_bisect.search.fault import Fault
from trt_bisect.search.minimise import Minimiser
from trt_bisect.search.oracle import Oracle
from trt_bisect.search.remedy import Change
from trt_bisect.search.subgraph import TestCase
from trt_bisect.search.workarounds.applying import Changed, apply, everywhere
from trt_bisect.search.workarounds.changes import kinds_of_change
from trt_bisect.search.workarounds.judging import Original
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.schedule import Scheduler
from trt_bisect.trials.strands import Once, lazy

_MOST_THINNED = 16
# If the whole model has turned down this many changes of one kind, the next kind gets its turn.
_MOST_OF_A_KIND = 4
# A fusion can reach past the fault's own nodes, so in a large model this many more are taken.
_RADIUS, _LARGEST_SURROUNDINGS = 4, 0.25


class _Offer(NamedTuple):
    kind: int
    change: Change
    refusal: Once[Outcome | None]


class Candidates:
    """Yields the changes that work on one fault's subgraph, each made at all its places."""

    def __init__(
        self,
        fault: Fault,
        places: Sequence[int],
        faulty: Iterable[int],
        known: Known,
        ops: Collection[str],
        give_up: Callable[[Change], None],
    ) -> None:
        """Set up the search for one fault's changes.

        `faulty` are the places of every fault, which the subgraph must keep clear of.
        """
        self.fault, self.places, self._known, self._give_up = fault, places, known, give_up
        self._ops = ops
        self.needed_marks: set[str] = set()
        """Those without which even a subgraph goes wrong."""
        self.halfway: Change | None = None
        """The first rewrite whose own nodes fail in another way, which a second may mend."""
        cutter = fault.cutter
        self._near = cutter.around(fault.nodes, _RADIUS, cutter.whole.nodes.difference(faulty))

    def __iter__(self) -> Iterator[Change]:
        fault, schedule = self.fault, self.fault.oracle.session.schedule
        # The output of such a subgraph is itself too large or undefined, whatever computes it.
        cause, kept = fault.evidence.cause, Counter[int]()
        is_tried = fault.verdict != "overflow" and not (cause and cause.may_divide_zeros)
        left = [
            _Offer(kind, change, Once(functools.partial(self._refusal, change)))
            for kind, changes in enumerate(kinds_of_change(fault, self._known, self._ops))
            for change in changes
        ]
        while left := [each for each in left if kept[each.kind] < _MOST_OF_A_KIND]:
            found = schedule.position(left, lambda x: None if is_tried and x.refusal() else x)
            count, offer = found or (len(left), None)
            for each in left[:count]:
                self._give_up(each.change)
                if not self.halfway and each.change.rewritten and self._is_new(each.refusal()):
                    self.halfway = self._at_each_place(each.change)
            if not offer:
                return
            change, left = offer.change, left[count + 1 :]
            kept[offer.kind] += 1
            spare = each_mark(change, fault.cutter.graph.producer) if self._surroundings else []
            spare += [Change(rewritten={name: x}) for name, x in change.rewritten.items()]
            spare += [Change(folded=frozenset([name])) for name in sorted(change.folded)]
            if is_tried and len(spare) > 1:
                fewer = thinned(change, spare, lambda x: not self._refusal(x), schedule)
                self.needed_marks |= self._at_each_place(fewer).marks
                if fewer != change:
                    yield self._at_each_place(fewer)
            yield self._at_each_place(change)

    def mends_each_place(self, change: Change) -> bool:
        """Say whether a change to the model mends the fault's subgraph at each of its places."""
        fault, cutter, culprit = self.fault, self.fault.cutter, self.fault.culprit
        others = (
            cutter.test_case(
                cutter.runnable(counterparts(cutter.graph, culprit, i, fault.nodes).values())
            )
            for i in self.places
            if culprit is not None and i != culprit
        )

        def still_wrong(test_case: TestCase) -> Outcome | None:
            changed = apply(change, fault.oracle, self._known, test_case.model)
            return refusal(
                fault.oracle, test_case, changed, Original(fault.oracle, test_case.model)
            )

        return not fault.oracle.session.schedule.first(
            chain([self._test_case], others), still_wrong
        )

    @lazy
    def _surroundings(self) -> TestCase | None:
        """Find a wider subgraph that has the fault too, if the model is much larger still.

        Around a failure it may hold faults that are not known yet, and would refuse every change.
        """
        fault, cutter = self.fault, self.fault.cutter
        wider, most = cutter.runnable(self._near), _LARGEST_SURROUNDINGS * len(cutter.graph.nodes)
        if fault.verdict in ("overflow", "fails") or len(wider.nodes) > most:
            return None
        oracle = replace(fault.oracle, is_proof=False)
        return cutter.test_case(wider) if oracle.failing(wider) else None

    @lazy
    def _test_case(self) -> TestCase:
        return self._surroundings or self.fault.cutter.standalone(self.fault.trial.subgraph)

    @lazy
    def _original(self) -> Original:
        return Original(self.fault.oracle, self._test_case.model)

    def _refusal(self, change: Change) -> Outcome | None:
        changed = apply(change, self.fault.oracle, self._known, self._test_case.model)
        return refusal(self.fault.oracle, self._test_case, changed, self._original)

    def _is_new(self, refusal: Outcome | None) -> bool:
        """Say whether it is another failure than the fault's, and no earlier one."""
        before, now = self.fault.trial.failure, refusal and refusal.failure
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


def refusal(
    oracle: Oracle, test_case: TestCase, changed: Changed, original: Original
) -> Outcome | None:
    """Build a changed subgraph as often as its fault needs, and give any wrong outcome."""
    target, test_case = oracle.session.target, replace(test_case, model=changed.model)
    runs = target.many_runs if oracle.tries > 1 else target.few_runs
    warm = changed.options.keys() <= {"fp32_nodes"}  # Other settings may give other timings.

    def if_wrong(_: int) -> Outcome | None:
        outcome = oracle.trials.attempt(test_case, changed.options, runs, warm=warm)
        if not outcome or outcome.failure:
            return outcome or Outcome()
        return None if original.first_wrong(outcome, [test_case.inputs]) is None else Outcome()

    return target.schedule.first(range(oracle.tries), if_wrong)


def each_mark(change: Change, in_order: Iterable[str]) -> list[Change]:
    return [Change(marks=frozenset([name])) for name in in_order if name in change.marks]


def thinned(
    change: Change, spare: Sequence[Change], works: Callable[[Change], bool], schedule: Scheduler
) -> Change:
    """Give the change without those of the spare parts that it works without."""
    kept = [change]

    def without(parts: Sequence[Change]) -> Change | None:
        fewer = kept[-1].without(functools.reduce(operator.or_, parts))
        return fewer if fewer != Change() and works(fewer) else None

    Minimiser(schedule, without).in_runs(spare, kept.append, max(1, len(spare) // 2), _MOST_THINNED)
    return kept[-1]
