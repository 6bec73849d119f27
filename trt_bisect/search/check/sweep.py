"""Judge one engine at many shapes."""

import time
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from trt_bisect.graph import Graph, edit
from trt_bisect.judge import ErrorBound, Reference, Tolerance
from trt_bisect.judge.evidence import Obstacle
from trt_bisect.judge.second_opinion import SecondOpinion
from trt_bisect.loading.case import Case
from trt_bisect.search.classify import Assessor
from trt_bisect.search.result import INTERRUPTED, Result
from trt_bisect.search.subgraph import lacks_op
from trt_bisect.tensors import Tensors
from trt_bisect.trials.budget import BudgetSpent, MachineFault
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.runner import Runner

_SHARE_OF_TIME, _MOST_AT_ONCE = 0.25, 8


class Swept(NamedTuple):
    result: Result
    relative_error: float | None
    expected: Outcome
    actual: Outcome


def sweep_shapes(
    case: Case,
    target: Runner,
    reference: Reference,
    evaluator: SecondOpinion | None,
    deadline: float | None = None,
) -> list[Swept]:
    """Judge each sample. Ctrl-C, or a budget that is spent, leaves the other shapes open."""
    swept: dict[int, Swept] = {}
    stopped = "was about to reach max_seconds"
    try:
        while len(swept) < len(case.samples):
            # Where each shape has its own build, a stop should not lose all that came before.
            count = len(case.samples) if target.capabilities.builds_once else len(swept) // 2 + 1
            wanted = range(len(case.samples))[len(swept) :][:count]
            _sweep(case, wanted, target, reference, evaluator, deadline, swept)
            if len(swept) < wanted.stop:
                break
    except KeyboardInterrupt:
        stopped = INTERRUPTED
    except MachineFault:
        raise
    except BudgetSpent as limit:
        stopped = str(limit)
    left = Swept(Result(obstacle=Obstacle.STOPPED, stopped=stopped), None, Outcome(), Outcome())
    return [swept.get(n, left) for n in range(len(case.samples))]


def _on_reference(
    graph: Graph, samples: Sequence[Tensors], reference: Reference, deadline: float | None
) -> list[Outcome]:
    """Time the reference, with a deadline on only as many shapes as leave time for the rest."""
    model, now = edit.widen(graph.model), time.monotonic()
    if deadline is None:
        return reference.run_each(model, samples, timed=True)
    end, expected = now + (deadline - now) * _SHARE_OF_TIME, list[Outcome]()
    while (done := len(expected)) < len(samples) and (not done or time.monotonic() < end):
        some = samples[done : done + min(done + 1, _MOST_AT_ONCE)]
        expected += reference.run_each(model, some, timed=True)
    return expected


def _sweep(
    case: Case,
    wanted: range,
    target: Runner,
    reference: Reference,
    evaluator: SecondOpinion | None,
    deadline: float | None,
    swept: dict[int, Swept],
) -> None:
    """Add these shapes to `swept`. The two sides run in turn, so that neither slows the other."""
    graph = case.graph
    target.progress.enter("Timing the reference")
    samples = case.samples[wanted.start : wanted.stop]
    expected = _on_reference(graph, samples, reference, deadline)
    samples = samples[: len(expected)]
    # A shape that the model cannot take says nothing of the target, and could crash it.
    valid = [n for n, x in enumerate(expected) if not x.failure or lacks_op(x.failure.message)]
    target.progress.enter("Building and timing")
    fed = [samples[n] for n in valid]
    runs = target.run_each(graph.model, fed, case.profiles, timed=True, runs=target.many_runs)
    actual = dict(zip(valid, runs, strict=True))
    can = target.capabilities
    assessor = Assessor(graph, can, Tolerance(), evaluator)

    def judge(n: int) -> None:
        target.progress.enter(f"Judging shape {wanted[n] + 1} of {len(case.samples)}")
        right, run = expected[n], actual.get(n, Outcome())
        if right.failure and not run.failure:
            obstacle = Obstacle.REST_NOT_CHECKED if n in actual else Obstacle.INVALID_SHAPE
            result = Result(obstacle=obstacle, detail=right.failure.message)
        else:
            terms = reference, graph.model, samples[n], can.precision
            bound = ErrorBound(*terms, expected=right.first, scales=can.scales)
            result = assessor.outcome(run, bound)
        differences = (result.whole and result.whole.differences) or {}
        error = max((each.relative_error for each in differences.values()), default=None)
        swept[wanted[n]] = Swept(replace(result, whole=None), error, right, run)

    reference.runner.schedule.each(range(len(samples)), judge)
