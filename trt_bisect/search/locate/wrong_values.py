"""Find each independent fault in a model that runs."""

import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence

from trt_bisect.judge.difference import gap
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.search.confirm.experiments import conclude, diagnose, narrowed
from trt_bisect.search.locate.segments import likeliest_suspect, segment_orders
from trt_bisect.search.oracle.marking import Scan, first_order, scan
from trt_bisect.search.oracle.trials import Answer, Order, Problem, Trial
from trt_bisect.search.reduce.cuts import Narrowing
from trt_bisect.search.result import Diagnosis
from trt_bisect.search.subgraph.cutter import Subgraph, TestCase
from trt_bisect.tensors import Tensors

logger = logging.getLogger(__name__)

_MOST_FINDINGS = 10
_MOST_UNCONFIRMED = 4
_RADII = (0, 1, 3)
_LARGEST_NEIGHBOURHOOD = 32
# One error is clearly larger than another if it is this many times it.
_CLEARLY = 3.0
# Mere rounding gives an excess of about a quarter. Well under that, there is nothing to follow.
_NOTABLE_EXCESS = 0.05


class WrongValues:
    """Each fault found is cut out of the model, and what is left is searched again."""

    def __init__(
        self, problem: Problem, whole: Trial, bound: ErrorBound, evaluator: Reference | None
    ) -> None:
        self._problem, self._cutter, self._graph = problem, problem.cutter, problem.graph
        self._whole, self._bound, self._evaluator = whole, bound, evaluator
        self._left = self._graph.ancestors(self._graph.producers(self._graph.outputs))
        self.found: list[Diagnosis] = []
        self.set_aside: list[Diagnosis] = []
        """Faults of cut pieces that the untouched model does not have."""
        self.scan = Scan()
        self.unconfirmed = 0
        self.is_complete = True
        self._plays: dict[tuple[int, ...], tuple[Tensors, ErrorBound]] = {}

    def run(self) -> None:
        problem, whole = self._problem, self._cutter.whole
        if self._whole.wrong:
            self._get_ahead_of(first_order(problem, whole))
        else:
            problem.foresee([first_order(problem, whole)])
            problem.target.wind_down()
        problem.target.progress.enter("Checking each node")
        self.scan = scan(problem, whole)
        self._confirm_suspects()
        if self._whole.wrong:
            self._bisect_what_is_left()
        elif not self.found and self._marking_made_it_better():
            self._follow_the_excess()

    def _get_ahead_of(self, marked: Order) -> None:
        """The marked model takes longest to build. With workers to spare, find a fault sooner."""
        problem = self._problem
        if segments := segment_orders(problem):
            problem.target.progress.enter("Checking segments")
            with problem.meanwhile(marked):
                suspect = likeliest_suspect(problem, segments)
                if suspect not in self._left or not self._confirm(suspect):
                    self._follow_first_wrong(list(self._windows()))
        problem.foresee(
            itertools.chain([marked], self._orders(() if segments else self._windows()))
        )

    def _windows(self) -> Iterator[set[int]]:
        """They are for a fault that marking hides."""
        for window in Narrowing(self._problem, self._whole).small_windows():
            yield window & self._left

    def _confirm_suspects(self) -> None:
        for suspect in self.scan.suspects:
            if self.blames_setup:
                return
            if suspect not in self._left:
                continue
            if len(self.found) >= _MOST_FINDINGS or self.unconfirmed >= _MOST_UNCONFIRMED:
                self.is_complete = False
                return
            if not self._confirm(suspect):
                self.unconfirmed += 1

    def _confirm(self, suspect: int) -> bool:
        return self._follow_first_wrong([self._around(suspect, radius) for radius in _RADII])

    def _follow_first_wrong(self, pieces: Sequence[set[int]]) -> bool:
        for nodes in self._problem.in_turn(pieces, self._orders):
            if (trial := self._check(nodes)) and trial.wrong:
                self._follow(trial)
                return True
        return False

    def _bisect_what_is_left(self) -> None:
        for _ in range(_MOST_FINDINGS):
            if self.blames_setup:
                break
            untouched = not self.found and not self.set_aside
            if not untouched:
                self._foresee([self._left])
            if self._explains(self.found, quick=True):
                self._foresee([])
                break
            trial = self._whole if untouched else self._check(self._left)
            if trial is None or not trial.wrong:
                break
            self._follow(trial)
        else:
            self.is_complete = False
        if not self.found:
            # The outputs are wrong, so something is, even if no piece behaves quite as they do.
            self.found.append(diagnose(self._problem, self._whole, self._evaluator))
        for each in self.found:
            if self._explains([each], quick=True):
                each.reach = "explains"
                # If it accounts for everything, a fault that should have shown too is not there.
                absent = [
                    other
                    for other in self.found
                    if other is not each and self._adds_to(each, other)
                ]
                self.set_aside += absent
                self.found = [kept for kept in self.found if not any(kept is x for x in absent)]
                break

    @property
    def blames_setup(self) -> bool:
        """Then any other piece would only show the same."""
        return any(each.blames_setup for each in self.found)

    def _follow(self, trial: Trial) -> None:
        search = narrowed(self._problem, trial)
        self._played([search.best])  # The reference can run while the fault is confirmed.
        found = conclude(search, self._evaluator)
        assert found.trial
        self._left -= set(self._cutter.main_nodes(found.trial.subgraph.nodes))
        if self._is_in_the_model(found):
            # What spoils one piece by itself may be what spoilt the earlier ones.
            self.found = [found] if found.blames_setup else [*self.found, found]
            size = len(self._cutter.real_nodes(found.trial.subgraph.nodes))
            logger.info("Confirmed a fault in %d nodes", size)
        else:
            self.set_aside.append(found)

    def _closed(self, nodes: Iterable[int]) -> frozenset[int]:
        cutter = self._cutter
        return cutter.close(cutter.with_support(cutter.main_nodes(nodes)))

    def _orders(self, pieces: Iterable[Iterable[int]]) -> Iterator[Order]:
        distinct = dict.fromkeys(filter(None, map(self._closed, pieces)))
        yield from self._problem.orders_to_check(map(Subgraph, distinct), None)

    def _foresee(self, pieces: Iterable[Iterable[int]]) -> None:
        self._problem.foresee(self._orders(pieces))

    def _check(self, nodes: Iterable[int]) -> Trial | None:
        chosen = self._closed(nodes)
        if not chosen:
            return None
        answer, trial = self._problem.check(Subgraph(chosen), None)
        return None if answer is Answer.UNKNOWN else trial

    def _around(self, centre: int, radius: int) -> set[int]:
        graph, nodes = self._graph, {centre}
        for _ in range(radius):
            wider = nodes.union(self._cutter.main_nodes(graph.neighbours(nodes) & self._left))
            nodes = set(sorted(wider, key=lambda n: abs(n - centre))[:_LARGEST_NEIGHBOURHOOD])
        return nodes

    def _wrong_tensors(self, trials: Iterable[Trial | None]) -> Tensors:
        return {
            each.tensor: trial.actual[each.tensor]
            for trial in filter(None, trials)
            for each in trial.wrong
            if each.tensor in self._cutter.values
        }

    def _explains(self, faults: list[Diagnosis], *, quick: bool = False) -> bool:
        """Whether the reference, given these faults' wrong values, gives the target's outputs."""
        if not faults:
            return False
        try:
            played = self._played([each.trial for each in faults])
            return played.agrees(self._whole.actual, quick=quick)
        except ReferenceFailed:
            return False

    def _played(self, trials: Iterable[Trial | None]) -> ErrorBound:
        """For the whole model with these trials' wrong values in it."""
        wrong = self._wrong_tensors(trials)
        key = tuple(map(id, wrong.values()))
        if key not in self._plays:
            model, inputs = self._cutter.values.with_values(wrong)
            bound = self._problem.bound(TestCase(model, inputs, ()))
            if self._whole.wrong:
                bound.prefetch()
            self._plays[key] = wrong, bound  # The arrays are kept, so their ids stay theirs.
        return self._plays[key][1]

    def _outputs_with(self, fault: Diagnosis) -> Tensors | None:
        try:
            return self._played([fault.trial]).expected
        except ReferenceFailed:
            return None

    def _adds_to(self, first: Diagnosis, second: Diagnosis) -> bool:
        """Whether the second fault, alone, would give wrong outputs other than those seen."""
        if second.repeats and second.repeats.is_flaky:
            return False
        outputs = self._outputs_with(second)
        if outputs is None or self._bound.agrees(outputs) or self._explains([second]):
            return False
        return not self._explains([first, second]) or not self._independent(first, second)

    def _independent(self, first: Diagnosis, second: Diagnosis) -> bool:
        """False if the second comes before the first, whose values then hide its effect."""
        graph = self._graph
        later = graph.ancestors(graph.producers(self._wrong_tensors([first.trial])))
        return later.isdisjoint(graph.producers(self._wrong_tensors([second.trial])))

    def _is_in_the_model(self, found: Diagnosis) -> bool:
        """Cutting, like marking, can cause a fault that the user's engine does not have.

        Put the wrong values into the reference. If the outputs then move clearly further than
        the untouched engine's did, that engine did not compute those values.
        """
        assert found.trial
        expected, actual = self._bound.expected, self._whole.actual
        wrong = {each.tensor for each in self._whole.wrong}
        if found.trial.subgraph.untouched or (found.repeats and found.repeats.is_flaky):
            return True
        predicted = self._outputs_with(found)
        if predicted is None:
            return bool(wrong)
        moved = {name: _gap(expected, predicted, name) for name in expected if name in actual}
        if any(moved[name] for name in wrong):
            return True
        if any(far > _CLEARLY * _gap(expected, actual, name) for name, far in moved.items()):
            return False
        found.reach = "unseen"
        # Overflow or an undefined value that changes no output is nothing to mend.
        return found.verdict == "wrong"

    def _marking_made_it_better(self) -> bool:
        """The marked run's nodes all passed, so its output error is a sample of mere rounding."""
        expected, differences = self._bound.expected, self._whole.differences or {}
        return any(
            each.excess
            and name in self.scan.seen
            and _gap(expected, self._whole.actual, name)
            > _CLEARLY * _gap(expected, self.scan.seen, name)
            for name, each in differences.items()
        )

    def _follow_the_excess(self) -> None:
        """Look for a fault that marking hides and that the model's own noise drowns.

        Shorter pieces have less noise, so step into the half whose error is largest for its size.
        """
        nodes = self._cutter.main_nodes(self._left)
        while len(nodes) > 2:
            length = (len(nodes) + 1) // 2
            length = max(2, length)
            starts = dict.fromkeys((0, (len(nodes) - length) // 2, len(nodes) - length))
            self._foresee(nodes[start : start + length] for start in starts)
            scores = {}
            for start in starts:
                trial = self._check(nodes[start : start + length])
                if trial and trial.wrong:
                    self._follow(trial)
                    return
                differences = (trial and trial.differences) or {}
                scores[start] = max((each.excess for each in differences.values()), default=0.0)
            best = max(scores, key=scores.__getitem__)
            if scores[best] < _NOTABLE_EXCESS:
                return
            nodes = nodes[best : best + length]


def _gap(expected: Tensors, other: Tensors, name: str) -> float:
    return gap(expected[name], other[name])
