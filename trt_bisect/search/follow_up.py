"""What comes after the faults are found: shrink each, make it neutral, look for a workaround."""

import contextlib
import logging
import time
from collections.abc import Iterator
from dataclasses import dataclass

from trt_bisect.graph import walk
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.loading.case import Case
from trt_bisect.search.oracle.trials import Problem, Trial
from trt_bisect.search.reduce.edit_oracle import SameFault
from trt_bisect.search.reduce.edits import Shrinking
from trt_bisect.search.reduce.neutral import neutralise
from trt_bisect.search.result import Diagnosis, Result
from trt_bisect.search.workarounds.proof import Workarounds
from trt_bisect.trials.budget import BudgetSpent

logger = logging.getLogger(__name__)

_AVOIDABLE = ("wrong", "fails", "overflow")


@dataclass(frozen=True)
class Steps:
    shrink_nodes: bool
    shrink_tensors: bool
    workaround: bool
    neutral: bool


class FollowUp:
    """Improves the result in place, so that it is whole wherever the search is stopped."""

    def __init__(
        self, problem: Problem, evaluator: Reference | None, result: Result, steps: Steps
    ) -> None:
        self._problem, self._evaluator, self._result, self._steps = (
            problem,
            evaluator,
            result,
            steps,
        )

    def run(self, case: Case, whole: Trial) -> None:
        result, steps = self._result, self._steps
        located = list(result.diagnoses)
        for number, found in enumerate(located):
            if found.test_case is None:
                continue
            if (steps.shrink_nodes or steps.shrink_tensors) and _is_worth_shrinking(found):
                with self._step("Shrinking"):
                    self._shrink(number)
            with self._step("Finishing the reproducer"):
                self._finish(result.diagnoses[number])
        avoidable = located and all(
            each.test_case and each.verdict in _AVOIDABLE for each in located
        )
        # If the whole model agrees as it is, no change can be shown to have helped.
        if steps.workaround and avoidable and (whole.failure or whole.wrong):
            with self._step("The search for a workaround"):
                Workarounds(self._problem, case, located, result).run()

    @contextlib.contextmanager
    def _step(self, name: str) -> Iterator[None]:
        """A fault that took an hour to confirm must not be lost to an error in an extra step."""
        started = time.monotonic()
        self._problem.target.progress.enter(name)
        try:
            yield
            logger.info("%s took %.1f s", name, time.monotonic() - started)
        except BudgetSpent:
            raise
        except Exception as error:
            logger.warning("%s stopped early.", name, exc_info=True)
            self._result.notes.append(f"{name} stopped early, on {error!r}.")

    def _finish(self, found: Diagnosis) -> None:
        self._set_allowance(found)
        if self._steps.neutral:
            fault = SameFault(self._problem, found, self._evaluator)
            found.neutral = neutralise(fault, is_minimal=found.is_minimal)
            if found.neutral:
                self._set_allowance(found.neutral.diagnosis)

    def _shrink(self, number: int) -> None:
        found, steps = self._result.diagnoses[number], self._steps
        fault = SameFault(self._problem, found, self._evaluator)
        # Every smaller size that still hangs would cost a whole time-out.
        tensors = steps.shrink_tensors and not _hangs(found)
        shrinking = Shrinking(fault, found, nodes=steps.shrink_nodes, tensors=tensors)
        try:
            shrunk = shrinking.run()
        except BaseException:
            self._adopt(number, shrinking.best_so_far())
            raise
        self._adopt(number, shrunk)

    def _adopt(self, number: int, shrunk: Diagnosis) -> None:
        found = self._result.diagnoses[number]
        if shrunk.culprit is not None:
            name = shrunk.nodes[shrunk.culprit].name
            if name not in {node.name for node in found.nodes}:
                outer = [] if found.culprit is None else [found.nodes[found.culprit]]
                outer += (
                    n for n in found.nodes if name in (x.name for x in walk.nested_nodes([n]))
                )
                if not outer:  # A node that shrinking made, which the user does not have.
                    return
                shrunk.inside, shrunk.reach = outer[0], None  # That was shown of the outer node.
        if shrunk is not found:
            shrunk.before_shrinking = found
            self._result.diagnoses[number] = shrunk

    def _set_allowance(self, found: Diagnosis) -> None:
        """In full, so that a release without the fault passes the saved script."""
        assert found.test_case
        with contextlib.suppress(ReferenceFailed):
            bound = self._problem.bound(found.test_case)
            found.expected, found.allowance = bound.expected, bound.allowances(in_full=True)


def _hangs(found: Diagnosis) -> bool:
    return bool(found.trial and found.trial.failure and found.trial.failure.stage == "timeout")


def _is_worth_shrinking(found: Diagnosis) -> bool:
    if found.verdict == "inconclusive":
        return False
    is_steady = found.repeats is not None and not found.repeats.is_flaky
    return found.culprit is not None or (is_steady and not _hangs(found))
