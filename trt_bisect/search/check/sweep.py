"""Judge one engine at many shapes."""

from collections.abc import Sequence
from dataclasses import dataclass

from trt_bisect.graph import edit, profiles
from trt_bisect.judge.causes.explain import explain
from trt_bisect.judge.causes.undefined import random_source
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.judge.verdict import Verdict
from trt_bisect.loading.case import Case
from trt_bisect.search.classify import has_unknown_scales
from trt_bisect.search.subgraph import lacks_op
from trt_bisect.tensors import Shape, Tensors
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.runner import Runner


@dataclass(frozen=True)
class Point:
    shapes: dict[str, Shape]
    """By input name. For a shape tensor that the profile ranges over, its values."""
    verdict: Verdict
    relative_error: float | None = None
    """The largest over the outputs."""
    target_ms: float | None = None
    reference_ms: float | None = None
    message: str | None = None
    """Why it fails, or why no values were compared."""


def sweep_shapes(case: Case, target: Runner, reference: Reference) -> list[Point]:
    """The two sides run in turn, so that neither slows the other's timing."""
    graph = case.graph
    target.progress.enter("Timing the reference")
    expected = reference.run_each(edit.widen(graph.model), case.samples, timed=True)
    # A shape that the model cannot take says nothing of the target, and could crash it.
    tried = [
        n for n, each in enumerate(expected) if not each.failure or lacks_op(each.failure.message)
    ]
    samples = [case.samples[n] for n in tried]
    target.progress.enter("Building and timing the target")
    actual = dict(
        zip(tried, target.run_each(graph.model, samples, case.profiles, timed=True), strict=True)
    )
    points = []
    for n, sample in enumerate(case.samples):
        target.progress.enter(f"Judging shape {n + 1} of {len(case.samples)}")
        outcome = actual.get(n)
        verdict, error, message = _judge(case, sample, expected[n], outcome, target, reference)
        shapes = {
            name: profiles.extent(graph.inputs[name], array)
            if case.profiles and name in case.profiles[0]
            else array.shape
            for name, array in sample.items()
        }
        times = (_milliseconds(each.latencies if each else ()) for each in (outcome, expected[n]))
        points.append(Point(shapes, verdict, error, next(times), next(times), message))
    return points


def _judge(
    case: Case,
    sample: Tensors,
    expected: Outcome,
    actual: Outcome | None,
    target: Runner,
    reference: Reference,
) -> tuple[Verdict, float | None, str | None]:
    if actual and actual.failure:
        return "fails", None, actual.failure.message
    if expected.failure or actual is None:
        said = expected.failure.message if expected.failure else ""
        return (
            "unchecked" if actual else "inconclusive",
            None,
            f"The reference cannot run it: {said}",
        )
    if actual.first is None:
        return "unchecked", None, f"It builds, but {target.capabilities.cannot_run}."
    try:
        precision = target.capabilities.precision
        bound = ErrorBound(reference, case.graph.model, sample, precision, expected=expected.first)
        differences = bound.measure(actual.first).values()
    except ReferenceFailed as error:
        return "inconclusive", None, f"The reference cannot judge it: {error}"
    largest = max((each.relative_error for each in differences), default=None)
    if any(each.is_wrong for each in differences):
        if cause := explain(bound, actual.first):
            return cause.verdict, largest, f"At '{cause.node}': {cause.reason}"
        if has_unknown_scales(target.capabilities, case.graph):
            return (
                "inconclusive",
                largest,
                "INT8 without Q/DQ nodes rounds by scales that are not in the model.",
            )
        return "wrong", largest, None
    if cause := random_source(case.graph, [x.tensor for x in differences if x.unequal_elements]):
        return cause.verdict, largest, f"At '{cause.node}': {cause.reason}"
    if sum(each.is_compared for each in differences) < len(case.graph.outputs):
        return "unchecked", largest, "Not every output could be compared."
    return "match", largest, None


def _milliseconds(latencies: Sequence[float | None]) -> float | None:
    return latencies[0] * 1e3 if latencies and latencies[0] is not None else None
