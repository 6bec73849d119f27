"""Build, run and judge subgraphs of one model."""

import logging
import weakref
from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trt_bisect.backends.base import ONCE, Arithmetic, Options, Phase
from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph
from trt_bisect.judge import Difference, ErrorBound, ReferenceFailed
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import Cutter, Subgraph, TestCase
from trt_bisect.tensors import Tensors
from trt_bisect.trials.outcome import Failure, Outcome
from trt_bisect.trials.strands import Lock

logger = logging.getLogger(__name__)


class Request(NamedTuple):
    subgraph: Subgraph
    is_judged: bool = False
    forgives_overflow: bool = False
    is_proof: bool = False
    """Whether it may become the reproducer, and so needs a full log and no timing cache."""
    is_fresh: bool = False
    """Whether it needs a process that has built nothing."""
    is_survey: bool = False
    is_unfused: bool = False
    until: Phase = "run"

    @property
    def key(self) -> Hashable:
        """Give what two requests must share, for one's trial to answer the other."""
        return self.subgraph, self.is_judged, self.is_judged and self.forgives_overflow, self.until


@dataclass(frozen=True)
class Trial:
    """Holds what came of one build of a subgraph, and of its runs."""

    subgraph: Subgraph
    failure: Failure | None = None
    differences: dict[str, Difference] | None = None
    """None if the values were not judged."""
    wrong: Sequence[Difference] = ()
    """Those beyond the error bound, in running order."""
    actual: Tensors = field(default_factory=dict)
    runs_differ: bool = False
    log: str = ""
    expected: Tensors = field(default_factory=dict)
    allowance: Tensors = field(default_factory=dict)
    """For a wrong trial, by as many draws as it took to judge."""
    was_refused: bool = False

    @property
    def is_faulty(self) -> bool:
        return bool(self.failure or self.wrong)


class Trials:
    """Builds, runs and judges test cases. It is their one path to the target and back."""

    def __init__(self, session: Session, cutter: Cutter) -> None:
        self.session, self.cutter, graph = session, cutter, cutter.graph
        self.names = [*graph.producer, *graph.consumers, *(node.name for node in graph.nodes)]
        self.refusal: str | None = None
        """Why the user's function or hook could not take a subgraph, though it took the model."""
        self._history = defaultdict[Hashable, dict[int, Trial]](dict)
        self._building = defaultdict[Hashable, Lock](Lock)
        self._bounds = weakref.WeakValueDictionary[tuple[Subgraph, bool], ErrorBound]()
        self._last_bound: ErrorBound | None = None

    def so_far(self, request: Request) -> list[Trial]:
        """List the trials that `nth` has made of that subgraph."""
        return list(self._history.get(request.key, {}).values())

    def nth(self, request: Request, number: int) -> Trial:
        """Give a subgraph's trial of that number, which is built only once for all who ask."""
        history = self._history[request.key]
        with self._building[request.key, number]:
            if number not in history:
                trial = self.run(request)
                history[number] = trial if trial.wrong else replace(trial, actual={}, expected={})
        return history[number]

    def run(self, request: Request) -> Trial:
        """Make a new build, and more if a failure that comes and goes may hide wrong values."""
        trial = self._run_once(request)
        failure, wants_values = trial.failure, request.is_judged or request.subgraph.marks
        for _ in range(self.session.tries_past(failure) if failure and wants_values else 0):
            if failure and not (trial := self._run_once(request)).failure:
                self.session.schedule.wait_until_needed()
                self.session.flaky.append(failure)
                break
        return trial

    def _run_once(self, request: Request) -> Trial:
        target, subgraph = self.session.target, request.subgraph
        test_case = self.cutter.test_case(subgraph)
        bound = self._shared_bound(request, test_case) if request.is_judged else None
        with self.session.beside_build(bound):
            try:
                outcome = target.run(
                    test_case.model,
                    [test_case.inputs],
                    test_case.profiles,
                    target.capabilities.verbose if request.is_proof else {},
                    warm=not request.is_proof,
                    fresh=request.is_fresh,
                    runs=ONCE if len(subgraph.marks) > 1 or request.is_unfused else target.few_runs,
                    survey=request.is_survey,
                    unfused=request.is_unfused,
                    until=request.until,
                )
            except BisectError as error:
                logger.info("This subgraph cannot be tried: %s", error)
                self.session.schedule.wait_until_needed()
                self.refusal = str(error)
                return Trial(subgraph, was_refused=True)
            if bound and outcome.results:
                try:
                    return judged(self.cutter.graph, subgraph, outcome, bound)
                except ReferenceFailed as error:
                    logger.info("The reference cannot judge this subgraph: %s", error)
        return Trial(subgraph, outcome.failure, actual=outcome.first or {}, log=outcome.log)

    def attempt(
        self,
        test_case: TestCase,
        options: Options | None = None,
        runs: range | None = None,
        *,
        warm: bool = False,
    ) -> Outcome | None:
        """Build and run a model that is no subgraph. None if the user's code cannot take it."""
        target, samples = self.session.target, [test_case.inputs]
        try:
            return target.run(
                test_case.model, samples, test_case.profiles, options, runs=runs or ONCE, warm=warm
            )
        except BisectError as error:
            logger.info("This model cannot be tried: %s", error)
            return None

    def error_bound(
        self, test_case: TestCase, forgives_overflow: bool, precision: Arithmetic | None = None
    ) -> ErrorBound:
        """Make a test case's error bound, by default at the target's precision."""
        can = self.session.target.capabilities
        return ErrorBound(
            self.session.reference,
            test_case.model,
            test_case.inputs,
            precision or can.precision,
            forgive_overflow=forgives_overflow,
            scales=can.scales,
        )

    def _shared_bound(self, request: Request, test_case: TestCase) -> ErrorBound:
        """Give one bound to all builds of a subgraph that run at once, or in a row."""
        key = request.subgraph, request.forgives_overflow
        self._last_bound = self._bounds.get(key) or self.error_bound(test_case, key[1])
        return self._bounds.setdefault(key, self._last_bound)


def _error(differences: dict[str, Difference]) -> float:
    return max((each.relative_error for each in differences.values()), default=0.0)


def judged(graph: Graph, subgraph: Subgraph, outcome: Outcome, bound: ErrorBound) -> Trial:
    """Judge several runs on one sample. The trial is wrong if any run is."""
    distinct, measured = outcome.distinct, []
    for run in distinct:
        measured.append((run, differences := bound.measure(run)))
        if wrong := [each for each in differences.values() if each.is_wrong]:
            break
    # If all pass, a tolerance must be held against the one that is furthest off.
    actual, differences = measured[-1] if wrong else max(measured, key=lambda x: _error(x[1]))
    wrong.sort(key=lambda each: graph.producer.get(each.tensor, len(graph.nodes)))
    allowance = bound.allowances(in_full=False) if wrong else {}
    trial = Trial(subgraph, None, differences, wrong, actual, len(distinct) > 1, outcome.log)
    return replace(trial, expected=bound.expected, allowance=allowance)
