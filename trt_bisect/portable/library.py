"""TensorRT as loaded in a worker."""

import hashlib
import importlib
import os
import platform
from pathlib import Path
from typing import Any, Dict, Optional

from trt_bisect import machine
from trt_bisect.errors import BisectError, RuntimeFailure
from trt_bisect.portable import cuda, plugins
from trt_bisect.portable import options as trt_options
from trt_bisect.portable.build import Build, Toolkit, open_engine, users_timings
from trt_bisect.portable.options import Options
from trt_bisect.portable.releases import is_legacy, is_rtx
from trt_bisect.portable.setup import set_flags, start_timings, wanted_capabilities

_OLDEST = (7, 1)
_MOST_PER_GPU = 12
# Builds that time their kernels disturb each other, and more than these fill the GPU.
_MOST_TIMING_PER_GPU = 4
_AMPERE = 8
# Environment variables that change what TensorRT builds.
_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TRT_", "__LUNOWUD")


class Library:
    def start(self, given: Dict[str, Any], worker: int, probe: bytes) -> Dict[str, Any]:
        """Gives the facts of this TensorRT with those options. `probe` is a trivial model."""
        options = Options(**given)
        if options.engine:  # So that a wrong path is named before a missing GPU.
            open_engine(options.engine).close()
        self._trt = trt = _import_tensorrt()
        self._gpu: Optional[str] = None
        self._cannot_run: Optional[str] = None
        self._devices = [0]
        try:
            self._devices = cuda.choose_devices(options.device)
            self._gpu = cuda.select_device(self._devices[worker % len(self._devices)])
        except cuda.NoGpu as reason:
            if not is_rtx(trt) or options.engine:
                raise BisectError(
                    f"{trt_options.product(trt)} needs a GPU for this, and {reason}. Use a "
                    "machine that has one. Without one, tensorrt-rtx can still parse and build."
                ) from None
            self._cannot_run = str(reason)
        self._toolkit = Toolkit(trt, options.plugins)
        wanted = wanted_capabilities(options.given)
        if self._gpu and wanted and cuda.compute_capability() not in wanted:
            self._cannot_run = f"this GPU has the compute capability {cuda.compute_capability()}"
        elif self._gpu and is_rtx(trt) and not options.engine:
            self._cannot_run = self._why_gpu_is_refused(probe)
        return self._facts(self._resolved(options))

    def begin(self, given: Dict[str, Any], kernels: Optional[str], warm: bool) -> Build:
        """Begin a build. Its options may differ from the first, but not in device or plugins."""
        return Build(self._toolkit, self._resolved(Options(**given)), kernels, warm)

    def _facts(self, options: Options) -> Dict[str, Any]:
        """Also checks the options, so that one that this version lacks is reported at once."""
        trt, builder = self._trt, self._toolkit.builder
        settings = trt_options.checked(trt, options, builder)
        config = builder.create_builder_config()
        set_flags(trt, config, settings)
        timings = users_timings(options)
        start_timings(trt, config, settings, timings)
        environment = {"tensorrt": trt_options.product(trt), "gpu": self._gpu or "none"}
        return {
            "environment": {**environment, **(cuda.versions() if self._gpu else {})},
            "system": {"os": platform.platform(), "python": platform.python_version()},
            "gpu": self._gpu,
            "cannot_run": self._cannot_run,
            "settings": settings,
            "alternatives": trt_options.alternatives(trt, options, config),
            "plugins": plugins.registered(trt),
            "plugin_digests": [_digest(each) for each in options.plugins if not callable(each)],
            "timings_digest": None if is_rtx(trt) else hashlib.sha256(timings).hexdigest(),
            "switches": sorted(x for x in os.environ.items() if x[0].startswith(_VARIABLES)),
            "shows_unfused": hasattr(
                trt.INetworkDefinition, "mark_unfused_tensors_as_debug_tensors"
            ),
            "specialises": hasattr(trt, "DynamicShapesKernelSpecializationStrategy"),
            "refuses_tactics": hasattr(config, "algorithm_selector"),
            "newest_opset": (trt_options.newest_opset(trt.__version__) if is_legacy(trt) else None),
            "most_workers": self._most_workers(options),
            "timing_gpus": 0 if is_rtx(trt) else len(self._devices),
            "free_device_bytes": cuda.free_bytes() * len(self._devices) if self._gpu else None,
            "memory_bytes": machine.memory(),
        }

    def _resolved(self, options: Options) -> Options:
        is_recent = options.bf16 == "auto" and bool(self._gpu) and cuda.compute_major() >= _AMPERE
        return trt_options.resolved(self._trt, options, is_recent)

    def _most_workers(self, options: Options) -> int:
        if options.configure or options.engine:
            return 1  # A hook may not expect to run twice at once.
        gpus, cores = len(self._devices), machine.cores()
        if is_rtx(self._trt):
            return min(_MOST_PER_GPU * gpus, cores * 3 // 4)
        # A DLA holds only a few engines at once.
        each = 1 if "dla_core" in options.given else _MOST_TIMING_PER_GPU
        return max(gpus, min(each * gpus, cores // 2))

    def _why_gpu_is_refused(self, probe: bytes) -> Optional[str]:
        """TensorRT-RTX builds for any GPU but runs only on some. That is no fault of a model."""
        builder = self._toolkit.builder
        network = builder.create_network(0)
        parser = self._trt.OnnxParser(network, self._toolkit.log.logger)
        parser.parse(probe)
        plan = builder.build_serialized_network(network, builder.create_builder_config())
        try:
            if plan is not None:
                self._toolkit.load(plan, Options())
        except RuntimeFailure as error:
            return f"it does not run engines on this GPU ({error})"
        return None


def _digest(path: str) -> Optional[str]:
    """None for a library that the loader finds by its name."""
    return hashlib.sha256(Path(path).read_bytes()).hexdigest() if Path(path).is_file() else None


def _import_tensorrt() -> Any:
    for name in ("tensorrt", "tensorrt_rtx"):
        try:
            trt = importlib.import_module(name)
        except (ImportError, OSError) as error:
            if isinstance(error, ModuleNotFoundError) and error.name == name:
                continue
            raise BisectError(
                f"{name} is installed but cannot be imported: {error}. "
                "Reinstall it, or put its libraries on the library path."
            ) from None
        version = tuple(map(int, trt.__version__.split(".")[:2]))
        if name == "tensorrt" and version < _OLDEST:
            raise BisectError(
                f"TensorRT {trt.__version__} is too old. Install 7.1 or later, "
                "or check its outputs with tb.compare()."
            )
        return trt
    remedy = how_to_install(platform.release())
    raise BisectError(f"TensorRT is not installed (No module named 'tensorrt'). {remedy}")


def how_to_install(kernel_release: str) -> str:
    if "tegra" in kernel_release:  # TensorRT's installer refuses by the same sign.
        return (
            "On a Jetson it comes with JetPack, and pip cannot install it. Use the system's "
            "python3, or a venv made from it with --system-site-packages."
        )
    return "Run `pip install tensorrt` or `pip install tensorrt-rtx`."
