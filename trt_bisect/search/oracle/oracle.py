"""Decide whether a subgraph shows one particular fault. None is built twice without reason."""

import enum
import itertools
import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace

from trt_bisect.backends.base import Arithmetic
from trt_bisect.judge import ErrorBound, failures
from trt_bisect.search.oracle.trials import Request, Trial, Trials
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import Cutter, Subgraph, TestCase
from trt_bisect.trials.outcome import Failure

logger = logging.getLogger(__name__)


class Answer(enum.Enum):
    SAME = "the same fault"
    CLEAR = "no fault"
    UNKNOWN = "could not tell"


@dataclass(frozen=True)
class Oracle:
    """For other terms, make another with `replace`. It shares the trials so far."""

    trials: Trials
    failure: Failure | None = None
    """The fault to look for. None for wrong values."""
    tries: int = 1
    """How many builds must pass before a subgraph counts as clear."""
    is_proof: bool = False
    forgives_overflow: bool = False
    old_names: Sequence[str] = ()
    """The failure's message may name nodes that an edit has since removed."""

    @property
    def cutter(self) -> Cutter:
        return self.trials.cutter

    @property
    def session(self) -> Session:
        return self.trials.session

    def on(self, cutter: Cutter) -> "Oracle":
        """For the same fault in an edited model."""
        trials, names = Trials(self.session, cutter), [*self.old_names, *self.trials.names]
        return replace(self, trials=trials, old_names=names, is_proof=False)

    def error_bound(self, test_case: TestCase, precision: Arithmetic | None = None) -> ErrorBound:
        return self.trials.error_bound(test_case, self.forgives_overflow, precision)

    def check(self, subgraph: Subgraph, tries: int = 1) -> tuple[Answer, Trial]:
        history = self.trials.history.setdefault((subgraph, not self.failure), [])
        for attempt in range(max(tries, self.tries, len(history))):
            if attempt == len(history):
                trial = self.trials.run(self.request(subgraph))
                history.append(trial if trial.wrong else replace(trial, actual={}, expected={}))
            if (answer := self.answer(history[attempt])) is not Answer.CLEAR:
                break
        logger.info("%d nodes: %s", len(subgraph.nodes), answer.value)
        return answer, self._focused(history[attempt])

    def failing(self, subgraph: Subgraph) -> Trial | None:
        answer, trial = self.check(subgraph)
        return trial if answer is Answer.SAME else None

    def in_turn(
        self, subgraphs: Iterable[Subgraph], then: Sequence[Subgraph] = ()
    ) -> Iterator[Subgraph]:
        """Each subgraph, to be checked, while idle workers build those after it, and `then`."""
        rest = iter(subgraphs)
        while subgraph := next(rest, None):
            rest, ahead = itertools.tee(rest)
            self.prefetch(itertools.chain([subgraph], ahead, then))
            yield subgraph

    def prefetch(self, subgraphs: Iterable[Subgraph]) -> None:
        self.trials.prefetch(self.requests(subgraphs))

    def request(self, subgraph: Subgraph, *, is_fresh: bool = False) -> Request:
        return Request(subgraph, not self.failure, self.forgives_overflow, self.is_proof, is_fresh)

    def requests(self, subgraphs: Iterable[Subgraph], tries: int = 1) -> Iterator[Request]:
        """The builds that `check` would ask for, if each of these were clear."""
        seen = set()
        for subgraph in subgraphs:
            if subgraph.nodes and subgraph not in seen and self.answers(subgraph) <= {Answer.CLEAR}:
                left = max(tries, self.tries) - len(self._history(subgraph))
                yield from [self.request(subgraph)] * left
            seen.add(subgraph)

    def answers(self, subgraph: Subgraph) -> set[Answer]:
        """What the subgraph's trials so far have shown."""
        return set(map(self.answer, self._history(subgraph)))

    def answer(self, trial: Trial) -> Answer:
        if trial.was_refused or (not self.failure and trial.differences is None):
            return Answer.UNKNOWN
        if not self.failure:
            return Answer.SAME if trial.wrong else Answer.CLEAR
        if trial.failure is None or failures.got_further(trial.failure, self.failure):
            return Answer.CLEAR
        return Answer.SAME if self._matching(trial.failure) else Answer.UNKNOWN

    def _matching(self, failure: Failure) -> Failure | None:
        """Of all that one failure names, the first that is the fault to look for."""
        if not self.failure:
            return None
        names = [*self.trials.names, *self.old_names]
        named = {each.message: each for each in reversed([failure, *failure.each_named()])}
        same = (x for x in named.values() if failures.same_failure(x, self.failure, names))
        return min(same, key=lambda each: each.node or 0, default=None)

    def _focused(self, trial: Trial) -> Trial:
        same = trial.failure and trial.failure.refusals and self._matching(trial.failure)
        return replace(trial, failure=same) if same else trial

    def _history(self, subgraph: Subgraph) -> list[Trial]:
        return self.trials.history.get((subgraph, not self.failure), [])
