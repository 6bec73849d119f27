"""Decide whether a subgraph shows one particular fault. None is built twice without reason."""

import enum
import logging
from collections.abc import Iterable, Sequence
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
    """Says whether a subgraph shows one fault. A copy with other terms shares its trials."""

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
        """Make an oracle for the same fault in an edited model."""
        trials, names = Trials(self.session, cutter), [*self.old_names, *self.trials.names]
        return replace(self, trials=trials, old_names=names, is_proof=False)

    def error_bound(self, test_case: TestCase, precision: Arithmetic | None = None) -> ErrorBound:
        return self.trials.error_bound(test_case, self.forgives_overflow, precision)

    def check(self, subgraph: Subgraph, tries: int = 1) -> tuple[Answer, Trial]:
        """Give the first answer that is not clear, of at least that many builds, and its trial."""
        request = self.request(subgraph)

        def telling(number: int) -> Trial | None:
            trial = self.trials.nth(request, number)
            return None if self.answer(trial) is Answer.CLEAR else trial

        count = max(tries, self.tries, len(self.trials.so_far(request)))
        trial = self.session.schedule.first(range(count), telling)
        answer = self.answer(trial := trial or self.trials.nth(request, count - 1))
        logger.info("%d nodes: %s", len(subgraph.nodes), answer.value)
        return answer, self._focused(trial)

    def failing(self, subgraph: Subgraph) -> Trial | None:
        """Give the subgraph's trial if it shows the fault."""
        answer, trial = self.check(subgraph) if subgraph.nodes else (None, None)
        return trial if answer is Answer.SAME else None

    def first_failing(self, subgraphs: Iterable[Subgraph]) -> Trial | None:
        return self.session.schedule.first(subgraphs, self.failing)

    def request(self, subgraph: Subgraph, *, is_fresh: bool = False) -> Request:
        terms = not self.failure, self.forgives_overflow, self.is_proof, is_fresh
        return Request(subgraph, *terms, until=self.failure.phase if self.failure else "run")

    def answers(self, subgraph: Subgraph) -> set[Answer]:
        """Give what the subgraph's trials so far have shown."""
        return set(map(self.answer, self.trials.so_far(self.request(subgraph))))

    def answer(self, trial: Trial) -> Answer:
        if trial.was_refused or (not self.failure and trial.differences is None):
            return Answer.UNKNOWN
        if not self.failure:
            return Answer.SAME if trial.wrong else Answer.CLEAR
        if trial.failure is None or failures.got_further(trial.failure, self.failure):
            return Answer.CLEAR
        return Answer.SAME if self._matching(trial.failure) else Answer.UNKNOWN

    def _matching(self, failure: Failure) -> Failure | None:
        """Find the fault to look for among all that one failure names."""
        if not self.failure:
            return None
        names = [*self.trials.names, *self.old_names]
        named = {each.message: each for each in reversed([failure, *failure.each_named()])}
        same = (x for x in named.values() if failures.same_failure(x, self.failure, names))
        return min(same, key=lambda each: each.node or 0, default=None)

    def _focused(self, trial: Trial) -> Trial:
        same = trial.failure and trial.failure.refusals and self._matching(trial.failure)
        return replace(trial, failure=same) if same else trial
