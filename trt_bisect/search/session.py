"""What one call shares between its steps."""

from dataclasses import dataclass

from trt_bisect.judge import Reference, SecondOpinion, Tolerance
from trt_bisect.loading.case import Case
from trt_bisect.trials.runner import Runner


@dataclass(frozen=True)
class Steps:
    """The optional steps, by the names that `bisect` gives them."""

    shrink_nodes: bool
    shrink_tensors: bool
    workaround: bool
    neutral: bool


@dataclass(frozen=True)
class Session:
    case: Case
    target: Runner
    reference: Reference
    evaluator: SecondOpinion | None
    """ONNX's own, for a second opinion. None if it is the reference already."""
    tolerance: Tolerance
    steps: Steps
