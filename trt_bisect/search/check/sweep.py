"""Judge one engine at many shapes."""

from typing import NamedTuple

from trt_bisect.graph import Graph, edit
from trt_bisect.judge import ErrorBound, Reference, ReferenceFailed, Tolerance, explain
from trt_bisect.judge.evidence import Evidence, Obstacle
from trt_bisect.loading.case import Case
from trt_bisect.search.classify import agreeing, has_unknown_scales
from trt_bisect.search.result import Diagnosis, Result
from trt_bisect.search.subgraph import lacks_op
from trt_bisect.tensors import Tensors
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.runner import Runner


class Swept(NamedTuple):
    result: Result
    relative_error: float | None
    expected: Outcome
    actual: Outcome


def sweep_shapes(case: Case, target: Runner, reference: Reference) -> list[Swept]:
    """The two sides run in turn, so that neither slows the other's timing."""
    graph, samples = case.graph, case.samples
    target.progress.enter("Timing the reference")
    expected = reference.run_each(edit.widen(graph.model), samples, timed=True)
    # A shape that the model cannot take says nothing of the target, and could crash it.
    valid = [n for n, x in enumerate(expected) if not x.failure or lacks_op(x.failure.message)]
    target.progress.enter("Building and timing")
    runs = target.run_each(graph.model, [samples[n] for n in valid], case.profiles, timed=True)
    actual, swept = dict(zip(valid, runs, strict=True)), []
    for n, sample in enumerate(samples):
        target.progress.enter(f"Judging shape {n + 1} of {len(samples)}")
        right, run, error = expected[n], actual.get(n, Outcome()), None
        if run.failure:
            result = Result([Diagnosis(Evidence(run.failure), graph)])
        elif right.failure:
            obstacle = Obstacle.REST_NOT_CHECKED if n in actual else Obstacle.INVALID_SHAPE
            result = Result(obstacle=obstacle, detail=right.failure.message)
        elif run.first is None:
            result = Result(obstacle=Obstacle.CANNOT_RUN, detail=target.capabilities.cannot_run)
        else:
            precision = target.capabilities.precision
            bound = ErrorBound(reference, graph.model, sample, precision, expected=right.first)
            result, error = _judge(graph, bound, run.first, target)
        swept.append(Swept(result, error, right, run))
    return swept


def _judge(
    graph: Graph, bound: ErrorBound, actual: Tensors, target: Runner
) -> tuple[Result, float | None]:
    try:
        differences = bound.measure(actual)
    except ReferenceFailed as error:
        return Result(obstacle=Obstacle.REFERENCE_FAILS, detail=str(error)), None
    largest = max((each.relative_error for each in differences.values()), default=None)
    if not any(each.is_wrong for each in differences.values()):
        breach = Tolerance().breach(bound.expected, actual)
        return agreeing(graph, bound.expected, differences, breach), largest
    is_unscaled = has_unknown_scales(target.capabilities, graph)
    evidence = Evidence(cause=explain(bound, actual), has_unknown_scales=is_unscaled)
    return Result([Diagnosis(evidence, graph)]), largest
