"""One shape of a sweep, as users see it."""

from dataclasses import dataclass

from trt_bisect.graph import profiles
from trt_bisect.judge.evidence import Obstacle
from trt_bisect.judge.verdict import Verdict
from trt_bisect.loading.case import Case
from trt_bisect.report import reasons
from trt_bisect.search.check import Swept
from trt_bisect.search.result import Result
from trt_bisect.tensors import Shape, Tensors
from trt_bisect.trials.outcome import Outcome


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
    """Why it is no match, unless its values are plainly wrong."""


def point(case: Case, sample: Tensors, swept: Swept, target: str) -> Point:
    ranged = case.profiles[0] if case.profiles else {}
    shapes = {
        name: profiles.extent(case.graph.inputs[name], array) if name in ranged else array.shape
        for name, array in sample.items()
    }
    times = _milliseconds(swept.actual), _milliseconds(swept.expected)
    message = _message(swept.result, target)
    return Point(shapes, swept.result.verdict, swept.relative_error, *times, message)


def _message(result: Result, target: str) -> str | None:
    if result.obstacle is Obstacle.STOPPED:
        return f"The sweep {result.stopped} before it had judged every shape."
    if not result.diagnoses:
        if result.agreement and result.agreement.breach:
            return f"It is only rounding, but {result.agreement.breach}."
        what = reasons.of_result(result, target)[0] or None
        return f"{what} {result.detail}" if result.obstacle is Obstacle.REST_NOT_CHECKED else what
    evidence = result.diagnoses[0].evidence
    if evidence.failure:
        return evidence.failure.message
    why = reasons.why(evidence, target)
    return f"At '{evidence.cause.node}': {why}" if evidence.cause else why


def _milliseconds(outcome: Outcome) -> float | None:
    seconds = outcome.latencies[0] if outcome.latencies else None
    return None if seconds is None else seconds * 1e3
