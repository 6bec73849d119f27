"""Try pieces on the target. Owns the trials, so that none is run twice without reason."""

import contextlib
import enum
import itertools
import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple, TypeVar

from trt_bisect.errors import BisectError
from trt_bisect.judge import failures
from trt_bisect.judge.difference import Difference
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.search.subgraph.cutter import Cutter, Subgraph, TestCase
from trt_bisect.tensors import Tensors, identical
from trt_bisect.trials.outcome import Failure, Outcome
from trt_bisect.trials.runner import Build, Runner

logger = logging.getLogger(__name__)

# Running a built engine again is cheap, and shows faults that come and go.
_RUNS_PER_BUILD = 3
_Item = TypeVar("_Item")


class Order(NamedTuple):
    """The arguments of `Problem.run`."""

    subgraph: Subgraph
    judge: bool
    fresh: bool = False


class Answer(enum.Enum):
    SAME = "the same fault"
    CLEAR = "no fault"
    UNKNOWN = "could not tell"


@dataclass(frozen=True)
class Trial:
    subgraph: Subgraph
    failure: Failure | None = None
    differences: dict[str, Difference] | None = None
    """None if the values were not judged."""
    wrong: Sequence[Difference] = ()
    """Those beyond rounding, in running order."""
    actual: Tensors = field(default_factory=dict)
    runs_differ: bool = False
    log: str = ""
    expected: Tensors = field(default_factory=dict)
    allowance: Tensors = field(default_factory=dict)
    """For a wrong trial, by as many draws as it took to judge."""
    was_refused: bool = False


@dataclass(frozen=True)
class _Plan:
    """The work on one piece, which may already be under way."""

    build: Build
    bound: ErrorBound | None


class Problem:
    def __init__(self, cutter: Cutter, target: Runner) -> None:
        self.cutter, self.target, self.graph = cutter, target, cutter.graph
        self.forgive_overflow = False
        self._is_confirming = False
        self.tries = 1
        """How many builds must pass before a piece counts as clear."""
        self.best: Trial | None = None
        """The smallest piece so far that shows the fault being followed."""
        self.refusal: str | None = None
        self._history: dict[tuple[Subgraph, bool], list[Trial]] = {}
        self._planned: dict[Order, list[_Plan]] = {}
        self._last_bound: tuple[Subgraph, ErrorBound] | None = None
        self.names = [*self.graph.producer, *self.graph.consumers]
        self.names += [node.name for node in self.graph.nodes]
        """What to mask in a failure's message."""

    @property
    def runs_per_build(self) -> int:
        return _RUNS_PER_BUILD if self.target.capabilities.builds_once else 1

    def bound(self, test_case: TestCase) -> ErrorBound:
        return ErrorBound(
            self.cutter.reference,
            test_case.model,
            test_case.inputs,
            self.target.capabilities.precision,
            forgive_overflow=self.forgive_overflow,
        )

    def check(
        self, subgraph: Subgraph, fault: Failure | None, tries: int = 1
    ) -> tuple[Answer, Trial]:
        """Does the piece show the fault? `fault` is None for wrong values."""
        history = self._history.setdefault((subgraph, fault is None), [])
        for attempt in range(max(tries, self.tries, len(history))):
            if attempt == len(history):
                trial = self.run(subgraph, judge=fault is None)
                history.append(trial if trial.wrong else replace(trial, actual={}, expected={}))
            answer = self.answer(history[attempt], fault)
            if answer is not Answer.CLEAR:
                break
        logger.info("%d nodes: %s", len(subgraph.nodes), answer.value)
        return answer, history[attempt]

    def orders_to_check(
        self, subgraphs: Iterable[Subgraph], fault: Failure | None, tries: int = 1
    ) -> Iterator[Order]:
        """The builds that `check` would make of these, if each were clear."""
        for subgraph in subgraphs:
            history = self._history.get((subgraph, fault is None), [])
            if all(self.answer(trial, fault) is Answer.CLEAR for trial in history):
                yield from [Order(subgraph, fault is None)] * (
                    max(tries, self.tries) - len(history)
                )

    def foresee(self, orders: Iterable[Order]) -> None:
        """Start on what may be run next, the likeliest first, and stop all else.

        It changes no answer. With one worker it does nothing, and does not read `orders`.
        """
        if (width := self.target.width) == 1:
            return
        wanted = Counter(itertools.islice(orders, width))
        self._planned = {
            order: plans[: wanted[order]]
            for order, plans in self._planned.items()
            if order in wanted
        }
        for order, count in wanted.items():
            plans = self._planned.setdefault(order, [])
            plans += (self._plan(order) for _ in range(count - len(plans)))
        for order in wanted:
            if bound := self._planned[order][0].bound:
                bound.prefetch()

    def in_turn(
        self, items: Sequence[_Item], orders: Callable[[Sequence[_Item]], Iterable[Order]]
    ) -> Iterator[_Item]:
        """Each item, with the builds for it and for those after it foreseen."""
        for position, item in enumerate(items):
            self.foresee(orders(items[position:]))
            yield item

    @contextlib.contextmanager
    def meanwhile(self, order: Order) -> Iterator[None]:
        """Let a long build go on, whatever else is foreseen in here."""
        plans = self._planned.pop(order, None) or [self._plan(order)]
        yield
        self._planned[order] = plans

    def has_passed(self, subgraph: Subgraph, fault: Failure | None) -> bool:
        """Whether the piece was tried, and was always clear."""
        return self.answers(subgraph, fault) == {Answer.CLEAR}

    def answers(self, subgraph: Subgraph, fault: Failure | None) -> set[Answer]:
        """What the piece's trials so far have shown."""
        trials = self._history.get((subgraph, fault is None), [])
        return {self.answer(trial, fault) for trial in trials}

    def answer(self, trial: Trial, fault: Failure | None) -> Answer:
        if trial.was_refused:
            return Answer.UNKNOWN
        if fault is None:
            if trial.differences is None:
                return Answer.UNKNOWN
            return Answer.SAME if trial.wrong else Answer.CLEAR
        if trial.failure is None or failures.got_further(trial.failure, fault):
            return Answer.CLEAR
        same = failures.same_failure(trial.failure, fault, self.names)
        return Answer.SAME if same else Answer.UNKNOWN

    def run(self, subgraph: Subgraph, *, judge: bool, fresh: bool = False) -> Trial:
        """Build and run the piece anew. With `fresh`, in a process that has built nothing."""
        order = Order(subgraph, judge, fresh)
        plans = self._planned.get(order)
        plan = plans.pop(0) if plans else self._plan(order)
        outcome = self._outcome(plan.build)
        if outcome is None:
            return Trial(subgraph, was_refused=True)
        if plan.bound and outcome.results:
            try:
                return self.judged(subgraph, outcome, plan.bound)
            except ReferenceFailed as error:
                logger.info("The reference cannot judge this piece: %s", error)
        actual = outcome.results[0] if outcome.results else {}
        return Trial(subgraph, outcome.failure, actual=actual, log=outcome.log)

    def attempt(self, test_case: TestCase) -> Outcome | None:
        return self._outcome(
            self.target.submit(test_case.model, [test_case.inputs], test_case.profiles)
        )

    @contextlib.contextmanager
    def confirming(self) -> Iterator[None]:
        """Any trial in here may become the reproducer, so has a full log and no short cut."""
        self._planned, self._is_confirming = {}, True
        try:
            yield
        finally:
            self._planned, self._is_confirming = {}, False

    def _plan(self, order: Order) -> _Plan:
        subgraph = order.subgraph
        test_case = self.cutter.test_case(subgraph)
        runs = 1 if len(subgraph.marks) > 1 else self.runs_per_build
        build = self.target.submit(
            test_case.model,
            [test_case.inputs] * runs,
            test_case.profiles,
            self.target.capabilities.verbose if self._is_confirming else {},
            quick=not self._is_confirming,
            fresh=order.fresh,
        )
        if not order.judge:
            return _Plan(build, None)
        if not self._last_bound or self._last_bound[0] != subgraph:
            self._last_bound = subgraph, self.bound(test_case)
        return _Plan(build, self._last_bound[1])

    def _outcome(self, build: Build) -> Outcome | None:
        """None if the user's function or hook cannot handle the piece, though it did the model."""
        try:
            return self.target.outcome(build)
        except BisectError as error:
            logger.info("This piece cannot be tried: %s", error)
            self.refusal = str(error)
            return None

    def judged(self, subgraph: Subgraph, outcome: Outcome, bound: ErrorBound) -> Trial:
        """The trial for several runs on one sample. It is wrong if any run is."""
        first, *others = outcome.results
        distinct = [first, *(run for run in others if not identical(first, run))]
        for actual in distinct:
            differences = bound.measure(actual)
            wrong = [each for each in differences.values() if each.is_wrong]
            if wrong:
                break
        wrong.sort(key=lambda each: self.graph.producer.get(each.tensor, len(self.graph.nodes)))
        runs_differ = len(distinct) > 1
        return Trial(
            subgraph,
            None,
            differences,
            wrong,
            actual,
            runs_differ,
            outcome.log,
            bound.expected,
            bound.allowances(in_full=False) if wrong else {},
        )
