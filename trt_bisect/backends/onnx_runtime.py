"""ONNX Runtime, as the reference or the target."""

import re
from dataclasses import KW_ONLY, dataclass, replace
from typing import Any, Literal

import numpy as np
from onnx import ModelProto

from trt_bisect import machine
from trt_bisect.backends.base import (
    Backend,
    Capabilities,
    EnterPhase,
    Job,
    Run,
    RuntimeFailure,
    working_in,
)
from trt_bisect.errors import BisectError
from trt_bisect.graph.trivial import trivial_model
from trt_bisect.portable.stopwatch import Stopwatch
from trt_bisect.tensors import Tensors

_CUDA = "CUDAExecutionProvider"
_ERRORS_ONLY = 3
_MOST_WORKERS = 8
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


@dataclass(frozen=True)
class OnnxRuntime(Backend):
    """ONNX Runtime on the CPU or, with `provider="cuda"`, on a GPU with TF32 off.

    Graph optimisations are off unless `optimize` is set, so that each node runs as written.
    """

    provider: Literal["cpu", "cuda"] = "cpu"
    _: KW_ONLY
    optimize: bool = False
    device: int = 0

    def __post_init__(self) -> None:
        if self.provider not in ("cpu", "cuda"):
            raise BisectError(f"Unknown provider {self.provider!r}. Use 'cpu' or 'cuda'.")

    def _start(self, worker: int) -> Capabilities:
        try:
            import onnxruntime
        except ImportError as error:
            raise BisectError(
                f"ONNX Runtime cannot be imported ({error}). "
                "Install onnxruntime or onnxruntime-gpu, not both."
            ) from None
        if self.provider == "cuda":
            self._require_cuda()
        settings = self.provider.upper() + (", optimised" if self.optimize else "")
        return Capabilities(
            f"ONNX Runtime {onnxruntime.__version__} ({settings})",
            name="ONNX Runtime",
            identity=f"{self!r} {onnxruntime.__version__}" if self.provider == "cpu" else None,
            survives_errors=self.provider == "cpu",
            timing="one run from and to host memory, graph optimisations "
            + ("on" if self.optimize else "off"),
            alternatives=[{"optimize": False}] if self.optimize else [],
            most_workers=min(_MOST_WORKERS, machine.cores() // 2) if self.provider == "cpu" else 1,
        )

    def _build(self, job: Job, enter: EnterPhase) -> Run:
        enter("build")
        if job.is_spilled and self.optimize:  # It must pack the weights as it does for the user.
            job = replace(job, model=job.as_given(), folder=None)
        try:
            with working_in(job.folder):  # Older releases look for weights only there.
                session = self._session(job)
        except Exception as error:  # Its errors share no base class.
            raise RuntimeFailure(str(error)) from None
        names = [output.name for output in session.get_outputs()]

        def run(sample: Tensors, timed: Stopwatch) -> Tensors:
            try:
                values = timed(lambda: session.run(None, sample))
            except Exception as error:
                raise RuntimeFailure(str(error)) from None
            return {n: v for n, v in zip(names, values, strict=True) if isinstance(v, np.ndarray)}

        return run

    def _session(self, job: Job, threads: int = 0) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.log_severity_level, options.intra_op_num_threads = _ERRORS_ONLY, threads
        # Spinning threads would slow the target, which runs next.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        if job.folder:
            options.add_session_config_entry(_WEIGHTS_FOLDER, job.folder)
            # These would keep a second copy of every weight.
            options.add_session_config_entry("session.disable_prepacking", "1")
            options.enable_cpu_mem_arena, options.enable_mem_pattern = job.is_spilled, False
        if not self.optimize:
            options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
            # Planning either takes far longer than running a noisy copy of a large model.
            options.enable_mem_reuse = options.enable_mem_pattern = False
        cuda = (_CUDA, {"device_id": self.device, "use_tf32": 0})
        providers = [cuda if self.provider == "cuda" else "CPUExecutionProvider"]
        try:
            session = onnxruntime.InferenceSession(job.model, options, providers, enable_fallback=0)
        except Exception as error:
            newest = re.search(r"max supported IR version: (\d+)", str(error))
            if not newest:
                raise
            # Exporters stamp the newest IR version, whether or not the model needs it.
            older = ModelProto.FromString(job.model)
            older.ir_version = int(newest[1])
            return self._session(replace(job, model=older.SerializeToString()), threads)
        if self.provider == "cuda" and _CUDA not in session.get_providers():
            raise RuntimeFailure("the CUDA provider did not load")
        return session

    def _require_cuda(self) -> None:
        import onnxruntime

        remedy = "Install onnxruntime-gpu, with its CUDA and cuDNN, or use provider='cpu'."
        if _CUDA not in onnxruntime.get_available_providers():
            raise BisectError(f"This ONNX Runtime has no CUDA provider. {remedy}")
        if hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()  # Finds CUDA and cuDNN in NVIDIA's wheels.
        try:
            self._session(Job(trivial_model().SerializeToString(), [], []))
        except Exception as error:
            raise BisectError(f"ONNX Runtime cannot use the GPU: {error}. {remedy}") from None
