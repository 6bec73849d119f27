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
from trt_bisect.search.problem import Answer, Problem
from trt_bisect.search.remedies import apply, remedies, static_profiles
from trt_bisect.search.result import Diagnosis, Fix, Remedy, Result
from trt_bisect.search.shape_samples import shape_samples
from trt_bisect.search.shrink.shrinker import in_runs
from trt_bisect.search.subject import Piece, Selection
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
        chosen: dict[int, Remedy] = {}
        for _ in range(_MOST_ROUNDS):
            fresh = {
                n: remedy for n, stream in enumerate(streams) if (remedy := next(stream, None))
            }
            chosen |= fresh
            if not fresh or len(chosen) < len(streams):
                return
            remedy = functools.reduce(operator.or_, chosen.values())
            if self._prove(remedy):
                self._thin(remedy)
                return
            self._result.fixes_tried.append(remedy)

    def _promising(self, found: Diagnosis) -> Iterator[Remedy]:
        assert found.piece
        problem, around = self._problem, self._surroundings(found)
        piece = around or found.piece
        is_small = len(piece.model.graph.node) < _NEARLY_WHOLE * len(problem.graph.nodes)

        def works(remedy: Remedy) -> bool:
            return self._agrees(piece, *apply(remedy, problem, piece), [piece.inputs])

        for remedy in remedies(problem, found):
            # The output of an overflowing piece is itself too large, whatever computes it.
            skips = not is_small or found.verdict == "overflow" or remedy.changes_profile
            if not skips and not works(remedy):
                self._result.fixes_tried.append(remedy)
                continue
            if around and len(remedy.marks) > 1:
                fewer = _thinned(remedy, self._each_mark(remedy), works)
                self._needed_marks |= fewer.marks
                if fewer != remedy:
                    yield fewer
            yield remedy

    def _surroundings(self, found: Diagnosis) -> Piece | None:
        """A wider piece that has the fault too, if the model is much larger still."""
        assert found.trial
        subject, graph = self._problem.subject, self._problem.graph
        near = set(found.trial.selection.nodes)
        for _ in range(_RADIUS):
            near.update(subject.main_nodes(graph.neighbours(subject.main_nodes(near))))
        wider = Selection(subject.close(subject.with_support(near)))
        if found.verdict == "overflow" or len(wider.nodes) > _LARGEST_SURROUNDINGS * len(
            graph.nodes
        ):
            return None
        answer, _ = self._problem.check(wider, found.trial.failure, found.tries)
        return subject.piece(wider) if answer is Answer.SAME else None

    def _prove(self, remedy: Remedy) -> bool:
        subject, case = self._problem.subject, self._case
        whole, samples = subject.piece(subject.whole), case.samples
        if remedy.is_static:
            samples = [subject.sample] if case.is_generated else samples
            whole = replace(whole, profiles=static_profiles(subject, samples))
        elif remedy.split:  # It claims a whole range, which the user's few shapes cannot show.
            samples = [*samples, *shape_samples(case.graph, remedy.split, subject.reference)]
        changed, options = apply(remedy, self._problem, whole)
        if not self._agrees(whole, changed, options, samples):
            return False
        model = None if changed.model is whole.model else changed.model
        can_run = not self._problem.target.capabilities.cannot_run
        self._result.fix = Fix(remedy, model, changed.profiles, options, samples if can_run else [])
        return True

    def _thin(self, remedy: Remedy) -> None:
        """Drop the marks and the FP32 nodes that the whole model can do without."""
        culprits = {
            each.nodes[each.culprit].name for each in self._faults if each.culprit is not None
        }
        spare = [Remedy(widened=frozenset([name])) for name in sorted(remedy.widened - culprits)]
        if len(remedy.marks) > len(self._faults) and not remedy.marks <= self._needed_marks:
            spare += self._each_mark(remedy)
        _thinned(remedy, spare, self._prove)

    def _each_mark(self, remedy: Remedy) -> list[Remedy]:
        in_order = (name for name in self._problem.graph.producer if name in remedy.marks)
        return [Remedy(marks=frozenset([name])) for name in in_order]

    def _agrees(
        self, piece: Piece, changed: Piece, options: Options, samples: Sequence[Tensors]
    ) -> bool:
        """The outputs are held to the piece as it was, since that is what the user wants."""
        problem = self._problem
        runs = [sample for sample in samples for _ in range(problem.runs_per_build)]
        for _ in range(self._tries):
            try:
                outcome = problem.target.run(changed.model, runs, changed.profiles, options)
                if outcome.failure or not all(
                    self._bound(piece, sample).agrees(actual)
                    for sample, actual in zip(runs, outcome.results, strict=False)
                ):
                    return False
            except (BisectError, ReferenceFailed):
                return False
        return True

    def _bound(self, piece: Piece, sample: Tensors) -> ErrorBound:
        if id(sample) not in self._bounds:  # The sample is kept, so its id stays its own.
            bound = self._problem.bound(Piece(piece.model, sample, ()))
            self._bounds[id(sample)] = sample, bound
        return self._bounds[id(sample)][1]


def _thinned(remedy: Remedy, spare: Sequence[Remedy], works: Callable[[Remedy], bool]) -> Remedy:
    """The remedy without those of the spare parts that it works without."""
    attempts = itertools.count()

    def drop(run: Sequence[Remedy]) -> bool:
        nonlocal remedy
        gone = functools.reduce(operator.or_, run)
        fewer = replace(
            remedy, marks=remedy.marks - gone.marks, widened=remedy.widened - gone.widened
        )
        if is_kept := fewer != Remedy() and next(attempts) < _MOST_THINNED and works(fewer):
            remedy = fewer
        return is_kept

    in_runs(spare, drop, max(1, len(spare) // 2))
    return remedy
