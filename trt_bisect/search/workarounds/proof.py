"""Find a change with which the whole model agrees.

A remedy is first tried on a piece around its fault, which is quick. Only one that works there is
worth a build of the whole model, and only the whole model can prove it.
"""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

from trt_bisect.backends.base import Options
from trt_bisect.errors import BisectError
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.loading.case import Case
from trt_bisect.search.oracle.trials import Answer, Problem
from trt_bisect.search.reduce.editor import in_runs
from trt_bisect.search.result import Change, Diagnosis, Fix, Result
from trt_bisect.search.subgraph.cutter import Subgraph, TestCase
from trt_bisect.search.subgraph.samples import shape_samples
from trt_bisect.search.workarounds.changes import apply, changes, static_profiles
from trt_bisect.tensors import Tensors

_MOST_ROUNDS = 20
_MOST_THINNED = 16
# A piece with this much of the model is no quicker to build.
_NEARLY_WHOLE = 0.8
# A fusion can reach past the fault's own nodes, so in a large model the piece is this much wider.
_RADIUS, _LARGEST_SURROUNDINGS = 4, 0.25


class Workarounds:
    def __init__(
        self, problem: Problem, case: Case, faults: Sequence[Diagnosis], result: Result
    ) -> None:
        """`faults` are as they were found in the user's graph, before any shrinking."""
        self._problem, self._case, self._result = problem, case, result
        self._faults = [each for each in faults if each.reach != "unseen"]
        self._tries = max(each.tries for each in faults)
        self._bounds: dict[int, tuple[Tensors, ErrorBound]] = {}
        self._needed_marks: set[str] = set()

    def run(self) -> None:
        """Each round takes, for every fault, the next remedy that works on its piece."""
        streams = [self._promising(each) for each in self._faults]
        chosen: dict[int, Change] = {}
        for _ in range(_MOST_ROUNDS):
            fresh = {
                n: change for n, stream in enumerate(streams) if (change := next(stream, None))
            }
            chosen |= fresh
            if not fresh or len(chosen) < len(streams):
                return
            change = functools.reduce(operator.or_, chosen.values())
            if self._prove(change):
                self._thin(change)
                return
            self._result.fixes_tried.append(change)

    def _promising(self, found: Diagnosis) -> Iterator[Change]:
        assert found.test_case
        problem, around = self._problem, self._surroundings(found)
        test_case = around or found.test_case
        is_small = len(test_case.model.graph.node) < _NEARLY_WHOLE * len(problem.graph.nodes)

        def works(change: Change) -> bool:
            return self._agrees(test_case, *apply(change, problem, test_case), [test_case.inputs])

        for change in changes(problem, found):
            # The output of an overflowing piece is itself too large, whatever computes it.
            skips = not is_small or found.verdict == "overflow" or change.changes_profile
            if not skips and not works(change):
                self._result.fixes_tried.append(change)
                continue
            if around and len(change.marks) > 1:
                fewer = _thinned(change, self._each_mark(change), works)
                self._needed_marks |= fewer.marks
                if fewer != change:
                    yield fewer
            yield change

    def _surroundings(self, found: Diagnosis) -> TestCase | None:
        """A wider piece that has the fault too, if the model is much larger still."""
        assert found.trial
        cutter, graph = self._problem.cutter, self._problem.graph
        near = set(found.trial.subgraph.nodes)
        for _ in range(_RADIUS):
            near.update(cutter.main_nodes(graph.neighbours(cutter.main_nodes(near))))
        wider = Subgraph(cutter.close(cutter.with_support(near)))
        if found.verdict == "overflow" or len(wider.nodes) > _LARGEST_SURROUNDINGS * len(
            graph.nodes
        ):
            return None
        answer, _ = self._problem.check(wider, found.trial.failure, found.tries)
        return cutter.test_case(wider) if answer is Answer.SAME else None

    def _prove(self, change: Change) -> bool:
        cutter, case = self._problem.cutter, self._case
        whole, samples = cutter.test_case(cutter.whole), case.samples
        if change.is_static:
            samples = [cutter.sample] if case.is_generated else samples
            whole = replace(whole, profiles=static_profiles(cutter, samples))
        elif change.split:  # It claims a whole range, which the user's few shapes cannot show.
            samples = [*samples, *shape_samples(case.graph, change.split, cutter.reference)]
        changed, options = apply(change, self._problem, whole)
        if not self._agrees(whole, changed, options, samples):
            return False
        model = None if changed.model is whole.model else changed.model
        can_run = not self._problem.target.capabilities.cannot_run
        self._result.fix = Fix(change, model, changed.profiles, options, samples if can_run else [])
        return True

    def _thin(self, change: Change) -> None:
        """Drop the marks and the FP32 nodes that the whole model can do without."""
        culprits = {
            each.nodes[each.culprit].name for each in self._faults if each.culprit is not None
        }
        spare = [Change(widened=frozenset([name])) for name in sorted(change.widened - culprits)]
        if len(change.marks) > len(self._faults) and not change.marks <= self._needed_marks:
            spare += self._each_mark(change)
        _thinned(change, spare, self._prove)

    def _each_mark(self, change: Change) -> list[Change]:
        in_order = (name for name in self._problem.graph.producer if name in change.marks)
        return [Change(marks=frozenset([name])) for name in in_order]

    def _agrees(
        self, test_case: TestCase, changed: TestCase, options: Options, samples: Sequence[Tensors]
    ) -> bool:
        """The outputs are held to the piece as it was, since that is what the user wants."""
        problem = self._problem
        runs = [sample for sample in samples for _ in range(problem.runs_per_build)]
        for _ in range(self._tries):
            try:
                outcome = problem.target.run(changed.model, runs, changed.profiles, options)
                if outcome.failure or not all(
                    self._bound(test_case, sample).agrees(actual)
                    for sample, actual in zip(runs, outcome.results, strict=False)
                ):
                    return False
            except (BisectError, ReferenceFailed):
                return False
        return True

    def _bound(self, test_case: TestCase, sample: Tensors) -> ErrorBound:
        if id(sample) not in self._bounds:  # The sample is kept, so its id stays its own.
            bound = self._problem.bound(TestCase(test_case.model, sample, ()))
            self._bounds[id(sample)] = sample, bound
        return self._bounds[id(sample)][1]


def _thinned(change: Change, spare: Sequence[Change], works: Callable[[Change], bool]) -> Change:
    """The remedy without those of the spare parts that it works without."""
    attempts = itertools.count()

    def drop(run: Sequence[Change]) -> bool:
        nonlocal change
        gone = functools.reduce(operator.or_, run)
        fewer = replace(
            change, marks=change.marks - gone.marks, widened=change.widened - gone.widened
        )
        if is_kept := fewer != Change() and next(attempts) < _MOST_THINNED and works(fewer):
            change = fewer
        return is_kept

    in_runs(spare, drop, max(1, len(spare) // 2))
    return change
