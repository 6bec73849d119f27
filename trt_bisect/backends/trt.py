"""TensorRT 7.1 to 11 and TensorRT-RTX, as a backend."""

import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields, replace
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from onnx import ModelProto

from trt_bisect import machine
from trt_bisect.backends import trt_plugins
from trt_bisect.backends.base import Backend, Capabilities, EnterPhase, Job, Options, Run
from trt_bisect.backends.trt_client import Client
from trt_bisect.backends.trt_settings import Settings, parser_flags_in
from trt_bisect.errors import BisectError
from trt_bisect.loading.calibration import Calibration
from trt_bisect.loading.files import opened
from trt_bisect.portable.library import Library

_CORES_FOR_TWO, _CORES_FOR_THREE = 4, 8
# A worker serves one backend, and TensorRT keeps one logger for the life of the process.
_client: Client


@dataclass(frozen=True, kw_only=True, repr=False)
class TensorRT(Settings, Backend):
    """The installed TensorRT, with its own defaults for every option that is not given.

    An option that the installed version lacks raises BisectError.

    Args:
        fp16, bf16, int8: Set the builder flag of that name.
            `bf16="auto"` sets it where TensorRT and the GPU have it.
        fp32_nodes: Names of nodes to keep in FP32 in spite of those flags.
        tf32: False clears the TF32 flag.
        strongly_typed: Take every type from the model.
        strict_nans: Set STRICT_NANS, so that 0 * x, x - x and x / x keep a NaN.
        workspace: The workspace limit in MiB, or text with a unit such as "20G".
        optimization_level: The builder optimisation level, 0 to 5.
        tactic_sources: Names such as "CUBLAS". With "+" or "-" they change the default set.
        refused_tactics: Values of tactics, such as "0x9f3c1a2b", that the builder must not choose.
        parser_flags: Names from OnnxParserFlag to set or, with "-" before them, to clear.
        plugins: Plugin libraries, and .py files or functions that register Python plugins.
        device: The GPU's number. With a list of them, or "all", builds are spread over them.
        configure: Called as `configure(builder, network, config)` just before each build.
        engine: The path of a built engine to check. It is compared, but cannot be bisected.
        engine_host_code_allowed: Let that engine run code of its own, as a version-compatible
            one must. Only for a file that you trust.
        verbose: Keep TensorRT's verbose messages, and the engine's kernels, in the log too.
        calibration_cache: The path of an INT8 calibration cache. If there is no such file,
            the scales from `calibration_data` are saved there.
        calibration_data: Samples to calibrate on, in any form that `bisect` takes.
        precision_constraints: "prefer" or "obey", for the next two.
        layer_precisions, layer_output_types: Types such as "fp16" by layer name, with wildcards.
        input_formats, output_formats: Such as "fp16:chw16": one for all, a list or a dict by name.
        sparsity: Set the SPARSE_WEIGHTS flag.
        dla_core, gpu_fallback: Build for that DLA core, and let the GPU take other layers.
            Without int8, the FP16 flag is then set where there is one.
        timing_cache: The path of your timing cache. Every build starts from it, and none writes it.
        specialize: False keeps TensorRT-RTX on the fallback kernels of a dynamic model.
        cuda_graph: Capture a run in a CUDA graph, and replay that for each call of its shapes.
        contexts: Run so many execution contexts at once, each with its own thread and stream.
        compute_capability: Such as "7.5", or a list. TensorRT-RTX builds for those GPUs, on any.
        python: Build and run in that Python, which needs only NumPy and TensorRT: a path, or a
            command such as `["ssh", "jetson", "python3"]`. Other paths are then paths there,
            but for `calibration_cache`.
    """

    def __repr__(self) -> str:
        return f"TensorRT({', '.join(self._settings())})"

    def _functions(self) -> list[object]:
        return [each for each in (self.configure, *self.plugins) if callable(each)]

    def _runs_users_code(self) -> bool:
        return super()._runs_users_code() or any(str(x).endswith(".py") for x in self.plugins)

    def _with_scales(self, scales: Mapping[str, float]) -> Options:
        if not isinstance(self._scales, Calibration):
            return {}
        return {"_scales": self._scales.corrected(scales), "calibration_cache": None}

    def _first_workers(self) -> int:
        """TensorRT-RTX times no kernels, so other builds can start beside the untouched one."""
        is_rtx = find_spec("tensorrt_rtx") and not find_spec("tensorrt")
        is_free = not self._functions() and not self.engine and self.python is None
        cores = machine.cores() if is_rtx and is_free else 1
        return 1 + (cores >= _CORES_FOR_TWO) + (cores >= _CORES_FOR_THREE)

    def _check_model(self, model: ModelProto, started: Callable[[], Capabilities]) -> None:
        if self.engine is None:
            trt_plugins.refuse_local(model, lambda: started().plugins)

    def _start(self, worker: int) -> Capabilities:
        global _client
        if self.engine:
            with opened(Path(self.engine), "engine"):
                pass  # It may be a Git LFS pointer.
        _client = Client(Library(), self, worker, partial(print, file=sys.stderr))
        return _client.capabilities

    def _build(self, job: Job, enter: EnterPhase) -> Run | None:
        return _client.build(self, job, enter)


def with_defaults(target: TensorRT, defaults: Mapping[str, Any]) -> TensorRT:
    """The options that it was not given are taken from those."""
    unset = {x.name for x in fields(target) if getattr(target, x.name) is x.default}
    return replace(target, **{name: x for name, x in defaults.items() if name in unset})


def from_settings(settings: Mapping[str, Any], given: TensorRT | None = None) -> TensorRT:
    """The target of a saved reproducer. A folder may come from anyone, so it loads no code."""
    given = given or TensorRT()
    if (settings["plugins"] and not given.plugins) or (
        settings["has_hook"] and not given.configure
    ):
        raise BisectError(
            "This reproducer was built with plugins or a configure hook, which are not saved. "
            "Give the target yourself."
        )
    sources, workspace = settings["tactic_sources"], settings["workspace"]
    optional = (
        "precision_constraints",
        "layer_precisions",
        "layer_output_types",
        "dla_core",
        "refused_tactics",
        "cuda_graph",
        "contexts",
        "compute_capability",
    )
    scales = settings.get("scales")
    saved = TensorRT(
        **{name: settings[name] for name in optional if name in settings},
        parser_flags=parser_flags_in(settings),
        specialize=settings.get("unspecialised") is not True,
        sparsity=settings.get("sparsity") is True,
        gpu_fallback=settings.get("gpu_fallback") is True,
        input_formats=settings.get("io_formats"),
        _scales=Calibration(settings["calibrator"], scales) if scales else None,
        **{name: settings[name] for name in ("fp16", "bf16", "int8", "fp32_nodes")},
        tf32=None if settings["tf32"] else False,
        strongly_typed=settings["strongly_typed"] or None,
        strict_nans=settings.get("strict_nans") is True,
        workspace=None if workspace is None else f"{workspace}B",
        optimization_level=settings["optimization_level"],
        tactic_sources=None if sources is None else [n for n, is_on in sources.items() if is_on],
    )
    return with_defaults(given, vars(saved))
