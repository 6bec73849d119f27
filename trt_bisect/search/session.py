"""What one call shares between its steps."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import partial

from trt_bisect.judge import ErrorBound, Reference, SecondOpinion, Tolerance
from trt_bisect.loading.case import Case
from trt_bisect.trials.outcome import Failure
from trt_bisect.trials.runner import Runner
from trt_bisect.trials.schedule import Scheduler

_TRIES_IF_FLAKY = 12


@dataclass(frozen=True)
class Steps:
    """Says which optional steps to take, by the names that `bisect` gives them."""

    shrink_nodes: bool
    shrink_tensors: bool
    workaround: bool
    neutral: bool
    is_conversion: bool = False
    """Whether `convert` has made the model. It times the result itself, and keeps the outputs."""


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

    @property
    def schedule(self) -> Scheduler:
        """Give the scheduler for steps that build on the target."""
        return self.target.schedule

    @property
    def has_values_to_judge(self) -> bool:
        """Say whether the target can run any subgraph, and gives values that mean something."""
        can = self.target.capabilities
        return can.takes_any_model and not can.cannot_run and not can.has_dummy_scales

    def beside_build(
        self, bound: ErrorBound | None, *, typical: bool = False
    ) -> AbstractContextManager[object]:
        """Let the reference prepare a bound while the block waits for the target."""
        if not bound or not self.has_values_to_judge:
            return nullcontext()
        return self.reference.runner.schedule.beside(partial(bound.prepare, with_typical=typical))

    def tries_past(self, failure: Failure) -> int:
        """Say how many more builds are worth making, for values that this failure has hidden."""
        if any(failure.phase == each.phase for each in self.flaky):
            return _TRIES_IF_FLAKY
        # A kernel that strays outside its buffers faults in some builds, and is wrong in others.
        lacks_resources = failure.stage == "timeout" or failure.is_out_of_memory
        return int(failure.phase == "run" and not lacks_resources)
