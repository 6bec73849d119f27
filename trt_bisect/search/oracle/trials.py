"""Build and run subgraphs of one model, some of them ahead of need."""

import itertools
import logging
from collections import Counter
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from trt_bisect.backends.base import ONCE, Arithmetic
from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph
from trt_bisect.judge import Difference, ErrorBound, ReferenceFailed
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import Cutter, Subgraph, TestCase
from trt_bisect.tensors import Tensors
from trt_bisect.trials.outcome import Failure, Outcome
from trt_bisect.trials.runner import Build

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


@dataclass(frozen=True)
class Trial:
    """One build of a subgraph, and its runs."""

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


class _Started(NamedTuple):
    build: Build
    bound: ErrorBound | None


class Trials:
    """Starting a build early changes no answer, and dropping one cancels it."""

    def __init__(self, session: Session, cutter: Cutter) -> None:
        self.session, self.cutter, graph = session, cutter, cutter.graph
        self.names = [*graph.producer, *graph.consumers, *(node.name for node in graph.nodes)]
        self.history: dict[tuple[Subgraph, bool], list[Trial]] = {}
        """By subgraph, and whether its values were judged."""
        self.refusal: str | None = None
        """Why the user's function or hook could not take a subgraph, though it took the model."""
        self._prefetched: dict[Request, list[_Started]] = {}
        self._held: dict[Request, list[_Started]] = {}
        self._last_bound: tuple[Subgraph, ErrorBound] | None = None

    @property
    def is_busy(self) -> bool:
        return any(not x.build.so_far for each in self._prefetched.values() for x in each)

    def prefetch(self, requests: Iterable[Request], cutter: Cutter | None = None) -> None:
        """Start on these, the likeliest first, and stop all others. One worker reads none.

        Another `cutter` must make the same test cases of them.
        """
        if (width := self.session.target.width) == 1:
            return
        wanted = Counter(x for x in itertools.islice(requests, width) if not self._held.get(x))
        self._prefetched = {x: self._prefetched.get(x, [])[:count] for x, count in wanted.items()}
        for request, started in self._prefetched.items():
            started += (self._start(request, cutter) for _ in range(wanted[request] - len(started)))

    def hold(self, request: Request) -> None:
        """Start a long build, and let it go on whatever is prefetched later."""
        self._held[request] = self._prefetched.pop(request, []) or [self._start(request)]

    def peek(self, request: Request, unless: Build) -> Tensors | None:
        """The outputs of a prefetched build, if it ends first. They may only guide other work."""
        if not (started := self._prefetched.get(request)) or unless.so_far:
            return None
        self.session.target.wait_for_any(started[0].build.task, unless.task)
        outcome = started[0].build.so_far
        return outcome.first if outcome and not unless.so_far else None

    def run(self, request: Request) -> Trial:
        """Make a new build, and more if a failure that comes and goes may hide wrong values."""
        trial = self._run_once(request)
        failure, wants_values = trial.failure, request.is_judged or request.subgraph.marks
        for _ in range(self.session.tries_past(failure) if failure and wants_values else 0):
            if failure and not (trial := self._run_once(request)).failure:
                self.session.flaky.append(failure)
                break
        return trial

    def _run_once(self, request: Request) -> Trial:
        waiting = self._held.get(request) or self._prefetched.get(request)
        build, bound = waiting.pop(0) if waiting else self._start(request)
        self._prepare_bounds(_Started(build, bound))
        outcome = self._outcome(build)
        if outcome is None:
            return Trial(request.subgraph, was_refused=True)
        if bound and outcome.results:
            try:
                return judged(self.cutter.graph, request.subgraph, outcome, bound)
            except ReferenceFailed as error:
                logger.info("The reference cannot judge this subgraph: %s", error)
        return Trial(request.subgraph, outcome.failure, actual=outcome.first or {}, log=outcome.log)

    def attempt(self, test_case: TestCase) -> Outcome | None:
        """For a model that is no subgraph. None if it was refused."""
        target = self.session.target
        return self._outcome(target.submit(test_case.model, [test_case.inputs], test_case.profiles))

    def error_bound(
        self, test_case: TestCase, forgives_overflow: bool, precision: Arithmetic | None = None
    ) -> ErrorBound:
        """By default at the target's precision."""
        can = self.session.target.capabilities
        return ErrorBound(
            self.session.reference,
            test_case.model,
            test_case.inputs,
            precision or can.precision,
            forgive_overflow=forgives_overflow,
            scales=can.scales,
        )

    def _start(self, request: Request, cutter: Cutter | None = None) -> _Started:
        target, subgraph = self.session.target, request.subgraph
        test_case = (cutter or self.cutter).test_case(subgraph)
        build = target.submit(
            test_case.model,
            [test_case.inputs],
            test_case.profiles,
            target.capabilities.verbose if request.is_proof else {},
            quick=not request.is_proof,
            fresh=request.is_fresh,
            runs=ONCE if len(subgraph.marks) > 1 or request.is_unfused else target.few_runs,
            survey=request.is_survey,
            unfused=request.is_unfused,
        )
        if not request.is_judged:
            return _Started(build, None)
        if not self._last_bound or self._last_bound[0] != subgraph:
            self._last_bound = subgraph, self.error_bound(test_case, request.forgives_overflow)
        return _Started(build, self._last_bound[1])

    def _prepare_bounds(self, awaited: _Started) -> None:
        """That takes this process a while, so for later trials only until the build has ended."""
        if self.session.target.width == 1:
            return
        self.session.target.ask_for(awaited.build)
        for each in (awaited, *itertools.chain(*self._prefetched.values())):
            if each.bound and (each is awaited or not awaited.build.so_far):
                each.bound.prefetch()

    def _outcome(self, build: Build) -> Outcome | None:
        try:
            return self.session.target.outcome(build)
        except BisectError as error:
            logger.info("This subgraph cannot be tried: %s", error)
            self.refusal = str(error)
            return None


def _error(differences: dict[str, Difference]) -> float:
    return max((each.relative_error for each in differences.values()), default=0.0)


def judged(graph: Graph, subgraph: Subgraph, outcome: Outcome, bound: ErrorBound) -> Trial:
    """The trial for several runs on one sample. It is wrong if any run is."""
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
