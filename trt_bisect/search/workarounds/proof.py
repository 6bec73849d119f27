"""Try each change on a subgraph around its fault, which is quick, and then on the whole model.

Only the whole model can prove a workaround.
"""

import functools
import itertools
import operator
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import TypeVar

from trt_bisect.backends.base import Options
from trt_bisect.errors import BisectError
from trt_bisect.graph.match import counterparts
from trt_bisect.judge import ErrorBound, ReferenceFailed
from trt_bisect.search.fault import Fault, Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.reduce import in_runs
from trt_bisect.search.result import Change, Fix
from trt_bisect.search.subgraph import TestCase, shape_samples
from trt_bisect.search.workarounds.changes import apply, changes, everywhere, static_profiles
from trt_bisect.tensors import Tensors
from trt_bisect.trials.runner import Build

_Item = TypeVar("_Item")
_MOST_ROUNDS = 20
_MOST_THINNED = 16
# A subgraph with this much of the model is no quicker to build.
_NEARLY_WHOLE = 0.8
# A fusion can reach past the fault's own nodes, so in a large model this many more are taken.
_RADIUS, _LARGEST_SURROUNDINGS = 4, 0.25


def work_around(whole: Whole, findings: Findings) -> None:
    faults = {each.best.origin or each.best: findings.places(each) for each in findings.reducers}
    is_avoidable = faults and all(map(_can_be_avoided, faults))
    # If the whole model agrees as it is, no change can be shown to have helped.
    if whole.oracle.session.steps.workaround and is_avoidable and whole.trial.is_faulty:
        whole.oracle.session.target.progress.enter("The search for a workaround")
        _Search(whole, faults, findings).run()


def _can_be_avoided(fault: Fault) -> bool:
    cause = fault.evidence.cause
    return fault.verdict in ("wrong", "fails", "overflow") or bool(cause and cause.is_folded_nan)


class _Search:
    def __init__(
        self, whole: Whole, faults: Mapping[Fault, Sequence[int]], findings: Findings
    ) -> None:
        """`faults` are as they were found in the user's graph, each with all its places."""
        self._oracle, self._cutter, self._findings = whole.oracle, whole.oracle.cutter, findings
        self._faults = {x: places for x, places in faults.items() if x.evidence.effect != "unseen"}
        self._tries = max(each.oracle.tries for each in faults)
        self._bounds: dict[int, tuple[Tensors, ErrorBound]] = {}
        self._needed_marks: set[str] = set()

    def run(self) -> None:
        """Each round takes, for every fault, the next change that works on its subgraph."""
        streams = [self._promising(each) for each in self._faults]
        chosen: dict[int, Change] = {}
        for _ in range(_MOST_ROUNDS):
            fresh = {n: change for n, each in enumerate(streams) if (change := next(each, None))}
            chosen |= fresh
            if not fresh or len(chosen) < len(streams):
                return
            change = functools.reduce(operator.or_, chosen.values())
            if self._prove(change):
                self._thin(change)
                return
            self._give_up_on(change)

    def _give_up_on(self, change: Change) -> None:
        self._findings.record(fixes_tried=[*self._findings.facts.fixes_tried, change])

    def _promising(self, fault: Fault) -> Iterator[Change]:
        around = self._surroundings(fault)
        test_case = around or fault.cutter.standalone(fault.trial.subgraph)
        is_small = len(test_case.model.graph.node) < _NEARLY_WHOLE * len(self._cutter.graph.nodes)

        def start(change: Change) -> Build:
            return self._submit(*apply(change, self._oracle, test_case), [test_case.inputs])

        def works(change: Change, first: Build | None = None) -> bool:
            builds = (first if first and not n else start(change) for n in range(self._tries))
            return self._agrees(test_case, [test_case.inputs], builds)

        # The output of an overflowing subgraph is itself too large, whatever computes it.
        is_tried = is_small and fault.verdict != "overflow"
        started = (
            (x, start(x) if is_tried and not x.changes_profile else None) for x in changes(fault)
        )
        at_each_place = self._at_each_place(fault)
        for change, build in _ahead(started, self._oracle.session.target.width):
            if build and not works(change, build):
                self._give_up_on(change)
                continue
            if around and len(change.marks) > 1:
                fewer = _thinned(change, self._each_mark(change), works)
                self._needed_marks |= at_each_place(fewer).marks
                if fewer != change:
                    yield at_each_place(fewer)
            yield at_each_place(change)

    def _at_each_place(self, fault: Fault) -> Callable[[Change], Change]:
        graph, culprit, near = fault.cutter.graph, fault.culprit, _near(fault)
        others = [index for index in self._faults[fault] if index != culprit]
        places = [counterparts(graph, culprit, i, near) for i in others if culprit is not None]
        return functools.partial(everywhere, graph=graph, places=places)

    def _surroundings(self, fault: Fault) -> TestCase | None:
        """A wider subgraph that has the fault too, if the model is much larger still."""
        cutter, graph = fault.cutter, fault.cutter.graph
        wider, most = cutter.runnable(_near(fault)), _LARGEST_SURROUNDINGS * len(graph.nodes)
        if fault.verdict == "overflow" or len(wider.nodes) > most:
            return None
        oracle = replace(fault.oracle, is_proof=False)
        return cutter.test_case(wider) if oracle.failing(wider) else None

    def _prove(self, change: Change) -> bool:
        cutter, case = self._cutter, self._oracle.session.case
        whole, samples = cutter.test_case(cutter.whole), case.samples
        if change.is_static:
            samples = [cutter.sample] if case.is_generated else samples
            whole = replace(whole, profiles=static_profiles(cutter, samples))
        elif change.split:  # It claims a whole range, which the user's few shapes cannot show.
            samples = [*samples, *shape_samples(case.graph, change.split, cutter.reference)]
        changed, options = apply(change, self._oracle, whole)
        builds = (self._submit(changed, options, samples) for _ in range(self._tries))
        if not self._agrees(whole, samples, builds):
            return False
        model = None if changed.model is whole.model else changed.model
        can_run = not self._oracle.session.target.capabilities.cannot_run
        fix = Fix(change, model, changed.profiles, options, samples if can_run else [])
        self._findings.record(fix=fix)
        return True

    def _thin(self, change: Change) -> None:
        """Drop the marks and the FP32 nodes that the whole model can do without."""
        culprits = {each.blame.node for each in self._faults}
        culprits |= {
            x.cutter.graph.nodes[i].name for x, places in self._faults.items() for i in places
        }
        count = sum(len(places) or 1 for places in self._faults.values())
        spare = [Change(widened=frozenset([name])) for name in sorted(change.widened - culprits)]
        if len(change.marks) > count and not change.marks <= self._needed_marks:
            spare += self._each_mark(change)
        _thinned(change, spare, self._prove)

    def _each_mark(self, change: Change) -> list[Change]:
        in_order = (name for name in self._cutter.graph.producer if name in change.marks)
        return [Change(marks=frozenset([name])) for name in in_order]

    def _submit(self, changed: TestCase, options: Options, samples: Sequence[Tensors]) -> Build:
        target = self._oracle.session.target
        return target.submit(
            changed.model, samples, changed.profiles, options, runs=target.many_runs
        )

    def _agrees(
        self, test_case: TestCase, samples: Sequence[Tensors], builds: Iterable[Build]
    ) -> bool:
        """The outputs are held to the subgraph as it was, since that is what the user wants."""
        for build in builds:
            try:
                outcome = self._oracle.session.target.outcome(build)
                if outcome.failure or not all(
                    self._bound(test_case, sample).agrees(actual)
                    for index, sample in enumerate(samples)
                    for actual in outcome.of_sample(index).distinct
                ):
                    return False
            except (BisectError, ReferenceFailed):
                return False
        return True

    def _bound(self, test_case: TestCase, sample: Tensors) -> ErrorBound:
        if id(sample) not in self._bounds:  # The sample is kept, so its id stays its own.
            bound = self._oracle.error_bound(TestCase(test_case.model, sample, ()))
            self._bounds[id(sample)] = sample, bound
        return self._bounds[id(sample)][1]


def _ahead(items: Iterator[_Item], width: int) -> Iterator[_Item]:
    """Each item, with the next few made already."""
    made = deque(itertools.islice(items, width - 1))
    for item in items:
        made.append(item)
        yield made.popleft()
    yield from made


def _near(fault: Fault) -> set[int]:
    return fault.cutter.around(fault.nodes, _RADIUS, fault.cutter.whole.nodes)


def _thinned(change: Change, spare: Sequence[Change], works: Callable[[Change], bool]) -> Change:
    """The change without those of the spare parts that it works without."""
    attempts = itertools.count()

    def drop(run: Sequence[Change]) -> bool:
        nonlocal change
        gone = functools.reduce(operator.or_, run)
        marks, widened = change.marks - gone.marks, change.widened - gone.widened
        fewer = replace(change, marks=marks, widened=widened)
        if is_kept := fewer != Change() and next(attempts) < _MOST_THINNED and works(fewer):
            change = fewer
        return is_kept

    def first(runs: Iterable[Sequence[Change]]) -> int | None:
        return next((position for position, run in enumerate(runs) if drop(run)), None)

    in_runs(spare, first, max(1, len(spare) // 2))
    return change
