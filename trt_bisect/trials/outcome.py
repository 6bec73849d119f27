"""What came of running one model."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Literal, TypeAlias

from trt_bisect.backends.base import Phase, Refusal
from trt_bisect.portable import messages
from trt_bisect.tensors import Tensors
from trt_bisect.trials.reruns import Reruns

Stage: TypeAlias = Literal["parse", "build", "run", "crash", "timeout"]

LOST = "a lost connection"
_OUT_OF_MEMORY = re.compile(r"out.?of.?memory|MemoryError|bad.alloc|SIGKILL", re.IGNORECASE)
# No runtime sends these signals to itself, and no model fills a disk.
_FROM_OUTSIDE = re.compile(r"\((SIGTERM|SIGHUP|SIGINT|SIGQUIT|SIGXFSZ|STATUS_CONTROL_C_EXIT)\)")
_DISK_IS_FULL = re.compile(
    r"No space left on device|Disk quota exceeded|not enough space on the disk", re.IGNORECASE
)


@dataclass(frozen=True)
class Failure:
    stage: Stage
    phase: Phase
    """What the runtime was doing. Differs from `stage` only for a crash or a time-out."""
    message: str
    node: int | None = None
    """The position of the node that the runtime itself names, if it does."""
    refusals: Sequence[Refusal] = ()
    """Every node that it names, that one included."""

    def of(self, refusal: Refusal) -> "Failure":
        """Give the failure as it would be if that refusal's node had been named first."""
        return replace(self, message=refusal.message, node=refusal.node)

    def each_named(self) -> list["Failure"]:
        return list(map(self.of, self.refusals))

    @property
    def is_out_of_memory(self) -> bool:
        return self.lacks_gpu_memory or bool(_OUT_OF_MEMORY.search(self.message))

    @property
    def lacks_gpu_memory(self) -> bool:
        return bool(messages.NO_GPU_MEMORY.search(self.message))

    @property
    def lacks_driver(self) -> bool:
        return messages.NEEDS_DRIVER in self.message


@dataclass(frozen=True)
class Outcome:
    results: list[Tensors] = field(default_factory=list)
    """Outputs for each sample. Empty after a failure, or if the runtime can only build."""
    failure: Failure | None = None
    log: str = ""
    latencies: list[float | None] = field(default_factory=list)
    """Seconds for each sample, if the run was timed."""
    before_failure: list[Tensors] = field(default_factory=list)
    """Outputs for the samples that ran before the one that failed."""
    reruns: list[Reruns] = field(default_factory=list)
    """For each sample, if the job asked for more than one run."""

    @property
    def machine_fault(self) -> str | None:
        """Say what went wrong with the machine, if that is why the job failed."""
        if not self.failure:
            return None
        if self.failure.stage == "crash" and self.failure.message == LOST:
            return self.failure.message
        # A runtime may log the cause, and then fail with an error that does not name it.
        if _DISK_IS_FULL.search(f"{self.failure.message} {self.log}"):
            return f"a full disk ({self.failure.message})"
        signal = self.failure.stage == "crash" and _FROM_OUTSIDE.search(self.failure.message)
        return f"a signal from outside ({signal[1]})" if signal else None

    def with_logged_cause(self) -> "Outcome":
        """Give a failure the cause that a TensorRT inside the target has only printed."""
        if not self.failure or self.failure.stage in ("crash", "timeout"):
            return self
        message = self.failure.message
        quoted, printed = (messages.cause_among(messages.in_log(x)) for x in (message, self.log))
        if quoted and "Error Code" in quoted:  # The rest of that log may mislead.
            message = quoted
        elif printed and "Error Code" in printed and printed not in message:
            message += f" TensorRT logged: {printed}"
        return replace(self, failure=replace(self.failure, message=message))

    @property
    def runs(self) -> int:
        return sum(each.runs for each in self.reruns) or len(self.results)

    @property
    def distinct(self) -> list[Tensors]:
        """List the first result of the first sample, and the rerun that is furthest from it."""
        return [*self.results[:1], *(x.furthest for x in self.reruns[:1] if x.furthest is not None)]

    def of_sample(self, index: int) -> "Outcome":
        at = slice(index, index + 1)
        ran = self.results or self.before_failure
        return Outcome(ran[at], None, self.log, self.latencies[at], reruns=self.reruns[at])

    @property
    def first(self) -> Tensors | None:
        return self.results[0] if self.results else None
