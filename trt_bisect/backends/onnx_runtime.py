"""ONNX Runtime, as the reference or the target."""

import contextlib
import importlib
import re
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import KW_ONLY, dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
from onnx import ModelProto

from trt_bisect import machine
from trt_bisect.backends import custom_ops, ort_tensorrt
from trt_bisect.backends.base import (
    Backend,
    Capabilities,
    EnterPhase,
    Job,
    Run,
    RuntimeFailure,
)
from trt_bisect.backends.custom_ops import Functions
from trt_bisect.errors import BisectError
from trt_bisect.graph.trivial import trivial_model
from trt_bisect.portable.engine import NOTICE
from trt_bisect.portable.folders import working_in
from trt_bisect.portable.stopwatch import Stopwatch
from trt_bisect.tensors import Profile, Tensors

_CPU, _CUDA = "CPUExecutionProvider", "CUDAExecutionProvider"
_TENSORRTS = {"tensorrt": ort_tensorrt.PROVIDER, "tensorrt-rtx": ort_tensorrt.RTX_PROVIDER}
_PROVIDERS = {"cpu": _CPU, "cuda": _CUDA, **_TENSORRTS}
_NAMES = {"cpu": "CPU", "cuda": "CUDA", "tensorrt": "TensorRT", "tensorrt-rtx": "TensorRT-RTX"}
_ERRORS_ONLY = 3
_MOST_WORKERS = 8
_WEIGHTS_FOLDER = "session.model_external_initializers_file_folder_path"


@dataclass(frozen=True)
class OnnxRuntime(Backend):
    """ONNX Runtime on the CPU, on a GPU with TF32 off, or through a TensorRT provider.

    Args:
        optimize: Optimise the graph. Default: only for TensorRT's, as a user's session does.
            Without that, each node runs as written.
        options: For the provider, such as `{"trt_fp16_enable": True}`.
        custom_ops: For each op type that it lacks, such as a plugin's, a function
            `f(*inputs, **attributes)` that gives an array or a tuple of them.
    """

    provider: Literal["cpu", "cuda", "tensorrt", "tensorrt-rtx"] = "cpu"
    _: KW_ONLY
    optimize: bool | None = None
    device: int = 0
    options: Mapping[str, Any] | None = None
    custom_ops: Functions | None = None

    def __post_init__(self) -> None:
        if self.custom_ops is not None:
            object.__setattr__(self, "custom_ops", custom_ops.checked(self.custom_ops))
        if self.provider not in tuple(_PROVIDERS):
            raise BisectError(f"Unknown provider {self.provider!r}. Use one of {list(_PROVIDERS)}.")
        if self.options is not None and (
            self.provider == "cpu" or not isinstance(self.options, Mapping)
        ):
            raise BisectError("options is a dict, for any provider but 'cpu'.")
        if self.optimize is None:
            object.__setattr__(self, "optimize", self.provider in _TENSORRTS)

    def _functions(self) -> list[object]:
        return list(self._custom_ops().values())

    def _custom_ops(self) -> Functions:
        return self.custom_ops or {}

    def _profiles(self) -> list[Profile]:
        name = _TENSORRTS.get(self.provider)
        return ort_tensorrt.profiles_in(self.options or {}, name) if name else []

    def _start(self, worker: int) -> Capabilities:
        try:
            import onnxruntime
        except ImportError as error:
            raise BisectError(
                f"ONNX Runtime cannot be imported ({error}). "
                "Install onnxruntime or onnxruntime-gpu, not both."
            ) from None
        if self.provider != "cpu":
            self._require_gpu()
        given, is_tensorrt = self.options or {}, self.provider in _TENSORRTS
        settings = _NAMES[self.provider] + (", optimised" if self.optimize else "")
        settings += "".join(f", {key}={value!r}" for key, value in given.items())
        settings += f", with functions for {list(self.custom_ops)}" if self.custom_ops else ""
        # A function's repr has its address, which differs from worker to worker.
        own = replace(self, custom_ops=None), list(self._custom_ops()), onnxruntime.__version__
        return Capabilities(
            f"ONNX Runtime {onnxruntime.__version__} ({settings})",
            ort_tensorrt.arithmetic(given) if is_tensorrt else "fp32",
            name="ONNX Runtime" + (f"'s {_NAMES[self.provider]} provider" if is_tensorrt else ""),
            may_calibrate=ort_tensorrt.is_on(given, "int8"),
            identity=repr(own) if self.provider == "cpu" else None,
            survives_errors=self.provider == "cpu",
            timing="one run from and to host memory, graph optimisations "
            + ("on" if self.optimize else "off"),
            alternatives=[{"optimize": False}] if self.optimize else [],
            most_workers=min(_MOST_WORKERS, machine.cores() // 2) if self.provider == "cpu" else 1,
        )

    def _build(self, job: Job, enter: EnterPhase) -> Run:
        enter("build")
        functions = self.custom_ops
        in_stretches = functions and custom_ops.with_functions(job, functions, self._build_plain)
        return in_stretches or self._build_plain(job)

    def _build_plain(self, job: Job) -> Run:
        # It must pack the weights as it does for the user.
        if job.is_spilled and (self.optimize or job.timed):
            job = replace(job, model=job.as_given(), folder=None)
        try:
            with working_in(job.folder):  # Older releases look for weights only there.
                is_tensorrt = self.provider in _TENSORRTS
                session = self._on_tensorrt(job) if is_tensorrt else self._session(job)
        except BisectError:
            raise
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

    def _on_tensorrt(self, job: Job) -> Any:
        """It gives away the nodes that TensorRT refuses, and only a traced run tells which."""
        name = _TENSORRTS[self.provider]
        has_profile = ort_tensorrt.can_take(job.profiles, name)
        with tempfile.TemporaryDirectory() as folder:
            trace = str(Path(folder, "trace"))
            try:
                session = self._session(job, trace=trace)
            except Exception as error:
                if ort_tensorrt.WANTS_MORE_PROFILES not in str(error):
                    raise
                session, has_profile = self._session(replace(job, profiles=[]), trace=trace), False
            if job.samples:
                with contextlib.suppress(Exception):  # The run that counts fails in its own phase.
                    session.run(None, job.samples[0])
            notices = list(ort_tensorrt.given_to_others(Path(session.end_profiling()), name))
        if not has_profile:
            notices.append("The provider could not take the profile, and chose its own ranges.")
        for notice in notices:
            print(NOTICE + notice, file=sys.stderr)
        return session

    def _session(self, job: Job, threads: int = 0, trace: str | None = None) -> Any:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        if trace:
            options.enable_profiling, options.profile_file_prefix = True, trace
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
            # This keeps the model's own order. The default one may widen every weight first, or
            # hold every tensor until its shape is read.
            options.execution_order = onnxruntime.ExecutionOrder.PRIORITY_BASED
        providers = self._providers(job, options)
        try:
            session = onnxruntime.InferenceSession(job.model, options, providers, enable_fallback=0)
        except Exception as error:
            newest = re.search(r"max supported IR version: (\d+)", str(error))
            if not newest:
                raise
            # Exporters stamp the newest IR version, whether or not the model needs it.
            older = ModelProto.FromString(job.model)
            older.ir_version = int(newest[1])
            return self._session(replace(job, model=older.SerializeToString()), threads, trace)
        if _PROVIDERS[self.provider] not in session.get_providers():
            raise BisectError(f"the {_NAMES[self.provider]} provider did not load")
        return session

    def _providers(self, job: Job, session_options: Any) -> list[Any] | None:
        """List the providers in order, or give None after adding one to the session's options."""
        import onnxruntime

        given, device = dict(self.options or {}), {"device_id": self.device}
        if self.provider not in _TENSORRTS:
            return [
                (_CUDA, {**device, "use_tf32": 0, **given}) if self.provider == "cuda" else _CPU
            ]
        name = _TENSORRTS[self.provider]
        own = ort_tensorrt.provider_options(device | given, job.profiles, name)
        if self.provider == "tensorrt-rtx":
            ort_tensorrt.add_by_device(session_options, name, own)
            return None
        has_cuda = _CUDA in onnxruntime.get_available_providers()
        cuda = [(_CUDA, {"device_id": own["device_id"]})] if has_cuda else []
        return [(name, own), *cuda, _CPU]

    def _require_gpu(self) -> None:
        if self.provider == "tensorrt-rtx":
            ort_tensorrt.register_rtx()
            remedy = "It needs an RTX GPU, Ampere or later, and a driver for its CUDA."
        else:
            remedy = self._load_built_in()
        try:
            self._session(Job(trivial_model().SerializeToString(), [], []))
        except Exception as error:
            raise BisectError(f"ONNX Runtime cannot use the GPU: {error}. {remedy}") from None

    def _load_built_in(self) -> str:
        """Load the libraries of a provider of onnxruntime-gpu, and give the remedy if it fails."""
        import onnxruntime

        name = _NAMES[self.provider]
        needs = "CUDA and cuDNN" if self.provider == "cuda" else "CUDA, cuDNN and TensorRT"
        remedy = f"Install onnxruntime-gpu, with its {needs}, or use provider='cpu'."
        if _PROVIDERS[self.provider] not in onnxruntime.get_available_providers():
            raise BisectError(f"This ONNX Runtime has no {name} provider. {remedy}")
        if hasattr(onnxruntime, "preload_dlls"):
            onnxruntime.preload_dlls()  # Finds CUDA and cuDNN in NVIDIA's wheels.
        if self.provider == "tensorrt":
            with contextlib.suppress(ImportError):
                importlib.import_module("tensorrt")  # The same for the libraries in its wheel.
        return remedy
