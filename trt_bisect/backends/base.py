"""What every runtime offers. Backends are pickled, then started and run in a worker process."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal, TypeAlias

from onnx import ModelProto

from trt_bisect.errors import Refusal as Refusal
from trt_bisect.errors import RuntimeFailure as RuntimeFailure
from trt_bisect.graph import external
from trt_bisect.portable.stopwatch import Stopwatch, Timed
from trt_bisect.tensors import Profile, Tensors

Phase: TypeAlias = Literal["parse", "build", "run"]
Precision: TypeAlias = Literal["fp32", "tf32", "fp16", "bf16"]
# With both builder flags, a layer may round as BF16 does or overflow as FP16 does.
Arithmetic: TypeAlias = Precision | Literal["fp16+bf16"]
EnterPhase: TypeAlias = Callable[[Phase], None]
# Runs one sample on a built model. It calls the part that is worth timing through the stopwatch.
Run: TypeAlias = Callable[[Tensors, Stopwatch], Tensors]
Through: TypeAlias = Callable[[Callable[[Tensors], Tensors], Tensors], Tensors]
# Other values for some of a backend's fields.
Options: TypeAlias = Mapping[str, Any]

# Starts a line of a reference's log, with the refusal for which ONNX's evaluator stood in.
STOOD_IN = "[stand-in] "
# Starts a line of the log that is only detail.
VERBOSE = "[V] "
ONCE = range(1, 2)


@dataclass(frozen=True)
class Job:
    model: bytes
    samples: Sequence[Tensors]
    profiles: Sequence[Profile]
    options: Options = field(default_factory=dict)
    timed: Timed = False
    folder: str | None = None
    """Where external weights lie. If it is the user's, it is the job's working directory."""
    is_spilled: bool = False
    """Whether the user gave those weights inside the model."""
    warm: bool = False
    """Whether the build may draw on the kernels or timings of earlier ones."""
    runs: range = ONCE
    """How often to run each sample: at least the first number, and more while that is quick."""
    survey: bool = False
    """Whether only to parse, going on past each node that is refused."""
    unfused: bool = False
    """Whether to log the kernels, and give the tensors between them with the outputs."""

    until: Phase = "run"
    """The last phase that matters. A failure to build is sought far sooner without running."""
    kernels: str | None = None
    """The file through which `warm` builds share their kernels or timings."""
    specialised: bool = False
    """Whether the first run of a sample is on the kernels that are compiled for its shape."""
    through: Through | None = None
    """Makes the runs of each sample, in the worker, and gives what is sent back in their place."""
    earlier: Sequence[Sequence[Tensors]] = ()
    """For each sample, the calls to make before it. Their results are not sent back."""
    revisits: bool = False
    """Whether to run some samples again at the end, since a result may depend on other calls."""

    def as_given(self) -> bytes:
        """The model, with its weights where the user had them."""
        if self.folder and self.is_spilled:
            model = ModelProto.FromString(self.model)
            return external.serialised_with_weights(model, Path(self.folder))
        return self.model


@dataclass(frozen=True)
class Capabilities:
    description: str
    """The product, version, device and settings, for the report."""
    precision: Arithmetic = "fp32"
    """The coarsest arithmetic that the runtime may use on FP32 tensors."""
    cannot_run: str | None = None
    """Why it can only parse and build, if so."""
    builds_once: bool = True
    """Whether one build serves all the samples of a job, which makes further runs cheap."""
    takes_any_model: bool = True
    """False for a ready-made engine, which cannot be marked or cut."""
    may_calibrate: bool = False
    """Whether it may quantise a model that has no Q/DQ nodes."""
    scales: Mapping[str, float] = field(default_factory=dict)
    """Those by which it does so, where they are known."""
    has_inner_scales: bool = False
    """Whether the whole model has further scales, for tensors inside its nodes."""
    has_dummy_scales: bool = False
    """Whether they are made up, so that its values mean nothing."""
    identity: str | None = None
    """All that decides its results, the user's functions aside. None if that is not known."""
    survives_errors: bool = False
    """Whether the worker is sure to be sound after a run has failed."""
    leaks: bool = False
    """Whether only the end of its process frees an engine."""
    timing: str = "one call"
    """What a latency includes."""
    verbose: Options = field(default_factory=dict)
    """The options that give the fullest log."""
    alternatives: Sequence[Options] = ()
    """Other settings that may avoid a fault, the least costly to the user first."""
    plainer: Sequence[Options] = ()
    """The options that each take back one thing about how the engine is served."""
    has_layer_precision: bool = False
    """Whether the option `fp32_nodes` has an effect."""
    fp32_nodes: Sequence[str] = ()
    refused_tactics: Sequence[str] | None = None
    """None if it has no such option."""
    environment: Mapping[str, str] = field(default_factory=dict)
    """Versions, for a bug report."""
    settings: Mapping[str, Any] | None = None
    """For TensorRT, what another program needs to build the same engine, as JSON types."""
    plugins: frozenset[str] = frozenset()
    """The names in the worker's registry."""
    newest_opset: int | None = None
    """That its parser knows, if that is older than what PyTorch exports."""
    most_workers: int = 1
    """How many builds at once pay off, and are known to be safe."""
    timing_gpus: int = 0
    """On how many GPUs its builds time kernels, which other builds there disturb."""
    free_device_bytes: int | None = None
    memory_bytes: int | None = None
    """Of the machine that builds, if that may be another."""
    shows_unfused: bool = False
    """Whether it heeds a job's `unfused`."""
    specialises: bool = False
    """Whether a dynamic model has fallback kernels, and others that are compiled for each shape."""
    is_function: bool = False
    """Whether the user's own code stands between the model and its results."""
    name: str = "the target"
    """What a sentence of the report calls it."""

    def builds_for(self, job: Job) -> int:
        """Calling a quick function again, on a model that it has had, counts as running."""
        return 1 if self.builds_once else len(job.samples) * (job.runs == ONCE)

    def is_like(self, other: "Capabilities") -> bool:
        """Whether one search may mix the results of both."""
        return (self.description, self.identity) == (other.description, other.identity)


class Backend(ABC):
    def _functions(self) -> Sequence[object]:
        """The user's own code that it calls."""
        return ()

    def _runs_users_code(self) -> bool:
        """Say whether its results may depend on Python code of the user's."""
        return bool(self._functions())

    def _profiles(self) -> list[Profile]:
        """Those among its own options, for a call that gives none."""
        return []

    def _custom_ops(self) -> Mapping[str, Callable[..., Any]]:
        """Give the user's functions for ops that it lacks."""
        return {}

    def _has_own(self, op: str) -> bool:
        """Say whether, as a reference, it may have its own idea of an op that ONNX lacks."""
        return any(name.rpartition(".")[2] == op for name in self._custom_ops())

    def _with_scales(self, scales: Mapping[str, float]) -> Options:
        """Give the options that replace some of its INT8 scales, if it has such."""
        return {}

    def _maps_weights(self) -> bool:
        """Say whether it always runs on this machine, and is quickest with weights in files."""
        return False

    def _first_workers(self) -> int:
        """How many it is sure to allow, before any has started to say so."""
        return 1

    def _check_model(self, model: ModelProto, started: Callable[[], Capabilities]) -> None:  # noqa: B027
        """Raises BisectError if a worker lacks what the user's own process has for this model."""

    @abstractmethod
    def _start(self, worker: int) -> Capabilities:
        """Load the runtime in the worker of this number. Raises BisectError if it cannot serve."""

    @abstractmethod
    def _build(self, job: Job, enter: EnterPhase) -> Run | None:
        """None if the runtime can only build."""
