"""What one call shares between its steps."""

from dataclasses import dataclass, field

from trt_bisect.judge import Reference, SecondOpinion, Tolerance
from trt_bisect.loading.case import Case
from trt_bisect.trials.outcome import Failure
from trt_bisect.trials.runner import Runner

_TRIES_IF_FLAKY = 12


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
    flaky: list[Failure] = field(default_factory=list)
    """The failures that have been seen to come and go. Values are sought behind those."""

    def tries_past(self, failure: Failure) -> int:
        """How many more builds are worth making, for values that this failure has kept from us."""
        if any(failure.phase == each.phase for each in self.flaky):
            return _TRIES_IF_FLAKY
        # A kernel that strays outside its buffers faults in some builds, and is wrong in others.
        lacks_resources = failure.stage == "timeout" or failure.is_out_of_memory
        return int(failure.phase == "run" and not lacks_resources)
