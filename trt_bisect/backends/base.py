"""What every runtime offers. Backends are pickled, then started and run in a worker process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Literal, TypeAlias

from trt_bisect.tensors import Profile, Tensors

Phase: TypeAlias = Literal["parse", "build", "run"]
Precision: TypeAlias = Literal["fp32", "tf32", "fp16", "bf16"]
EnterPhase: TypeAlias = Callable[[Phase], None]

# Starts a line of the log that the report should repeat.
NOTICE = "[trt_bisect] "


@dataclass(frozen=True)
class Job:
    model: bytes
    samples: Sequence[Tensors]
    profiles: Sequence[Profile]


@dataclass(frozen=True)
class Capabilities:
    description: str
    """The product, version, device and settings, for the report."""
    precision: Precision = "fp32"
    """The coarsest arithmetic that the runtime may use on FP32 tensors."""
    cannot_run: str | None = None
    """Why it can only parse and build, if so."""
    builds_once: bool = True
    """Whether one build serves all the samples of a job, which makes further runs cheap."""
    takes_any_model: bool = True
    """False for a ready-made engine, which cannot be marked or cut."""
    may_calibrate: bool = False
    """Whether it may quantise a model that has no Q/DQ nodes, by scales that we do not know."""


class RuntimeFailure(Exception):
    """The runtime refused or failed, in the phase that was last entered."""

    def __init__(self, message: str, node: int | None = None) -> None:
        super().__init__(message)
        self.node = node
        """The position of the node that the runtime itself names, if it does."""


class Backend(ABC):
    @abstractmethod
    def _start(self) -> Capabilities:
        """Load the runtime and check the options. Raises BisectError if it cannot serve."""

    @abstractmethod
    def _run(self, job: Job, enter: EnterPhase) -> list[Tensors]:
        """Outputs for each sample, or an empty list if the runtime can only build."""
