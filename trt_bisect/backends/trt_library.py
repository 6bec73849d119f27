"""TensorRT as loaded in a worker: parse and build."""

import importlib
import os
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto

from trt_bisect import machine
from trt_bisect.backends import (
    cuda,
    identity,
    kernels,
    trt_calibrator,
    trt_messages,
    trt_network,
    trt_options,
    trt_parser,
    trt_plugins,
)
from trt_bisect.backends.base import Capabilities, EnterPhase, Job, Run, RuntimeFailure
from trt_bisect.backends.trt_engine import Engine
from trt_bisect.backends.trt_settings import Settings
from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph
from trt_bisect.graph.profiles import first_admitting, spanning
from trt_bisect.graph.trivial import trivial_model
from trt_bisect.loading.calibration import Calibration, tensor_names
from trt_bisect.loading.files import opened, read_file
from trt_bisect.tensors import Profile, Tensors

_OLDEST = (8, 5)
_MOST_PER_GPU = 12
_AMPERE = 8
# Environment variables that change what TensorRT builds.
_VARIABLES = ("NVIDIA_TF32_OVERRIDE", "TRT_", "__LUNOWUD")


class Library:
    def __init__(self, options: Settings, worker: int) -> None:
        if options.engine:
            with opened(Path(options.engine), "engine"):
                pass  # So that a wrong path is named before a missing GPU.
        self._trt = trt = _import_tensorrt()
        self._errors: list[str] = []
        self._logger = _make_logger(trt, self._errors)
        self._gpu: str | None = None
        self._cannot_run: str | None = None
        self._devices = [0]
        self._timings: Any = None
        self._calibrator: Any = None
        try:
            self._devices = cuda.choose_devices(options.device)
            self._gpu = cuda.select_device(self._devices[worker % len(self._devices)])
        except cuda.NoGpu as reason:
            if not trt_options.is_rtx(trt) or options.engine:
                raise BisectError(
                    f"{trt_options.product(trt)} needs a GPU for this, and {reason}. Use a "
                    "machine that has one. Without one, tensorrt-rtx can still parse and build."
                ) from None
            self._cannot_run = str(reason)
        self._options = self._resolved(options)
        if hasattr(trt, "init_libnvinfer_plugins"):
            trt.init_libnvinfer_plugins(self._logger, "")
        self._plugins = [trt_plugins.load(trt, each) for each in options.plugins]
        self._builder = trt.Builder(self._logger)
        if self._gpu and trt_options.is_rtx(trt) and not options.engine:
            self._cannot_run = self._why_gpu_is_refused()

    def capabilities(self) -> Capabilities:
        """Also checks the options, so that one that this version lacks is reported at once."""
        trt, options = self._trt, self._options
        trt_options.network_flags(trt, options)
        trt_options.check_precisions(trt, options, self._builder)
        config = self._builder.create_builder_config()
        trt_options.apply(trt, options, config)
        details = ", ".join([self._gpu or "no GPU", *options._settings()])
        environment = {"tensorrt": trt_options.product(trt), "gpu": self._gpu or "none"}
        environment |= cuda.versions() if self._gpu else {}
        settings = trt_options.as_data(trt, options, config)
        plugins = [identity.of_file(str(each)) for each in options.plugins if not callable(each)]
        switches = sorted(x for x in os.environ.items() if x[0].startswith(_VARIABLES))
        facts = (environment, settings, plugins, switches, options.verbose, self._cannot_run)
        found = options._scales if isinstance(options._scales, Calibration) else None
        return Capabilities(
            f"{trt_options.product(trt)} ({details})",
            trt_options.arithmetic(options),
            self._cannot_run,
            name="TensorRT",
            takes_any_model=options.engine is None,
            shows_unfused=hasattr(trt.INetworkDefinition, "mark_unfused_tensors_as_debug_tensors"),
            may_calibrate=options.int8,
            scales=found.scales if found else {},
            has_inner_scales=bool(found and found.has_inner_scales),
            has_dummy_scales=options._scales == "dummy" and not options.configure,
            timing="one enqueue and synchronise, with the buffers already on the GPU",
            verbose={"verbose": True},
            alternatives=trt_options.alternatives(trt, options, config),
            has_layer_precision=bool(options.fp16 or options.bf16 or found),
            fp32_nodes=options.fp32_nodes,
            environment=environment,
            settings=settings,
            plugins=trt_plugins.registered(trt),
            identity=repr((*facts, found.cache) if found else facts)
            if all(plugins) and not options.engine
            else None,
            most_workers=self._most_workers(),
            free_device_bytes=cuda.free_bytes() * len(self._devices) if self._gpu else None,
        )

    def _resolved(self, options: Settings) -> Settings:
        is_recent = options.bf16 == "auto" and bool(self._gpu) and cuda.compute_major() >= _AMPERE
        return trt_options.resolved(self._trt, options, is_recent)

    def _most_workers(self) -> int:
        if self._options.configure or self._options.engine:
            return 1  # A hook may not expect to run twice at once.
        if not trt_options.is_rtx(self._trt):
            return len(self._devices)  # It times kernels on the GPU, so builds disturb each other.
        return min(_MOST_PER_GPU * len(self._devices), machine.cores() * 3 // 4)

    def build(self, options: Settings, job: Job, enter: EnterPhase) -> Run | None:
        """`options` may differ from the first ones, but not in the device or the plugins."""
        self._options = options = self._resolved(options)
        self._logger.verbose = options.verbose
        self._errors.clear()
        model = ModelProto.FromString(job.model)
        graph = model.graph
        if options.engine is not None:
            enter("run")
            return self._load_saved(graph, Path(options.engine))
        if job.survey:
            enter("parse")
            trt_parser.survey(job.as_given(), lambda part: self._parse(job, part)[1])
            return None
        plan = self._make_plan(job, model, enter)
        if options._scales == "wanted":
            return lambda sample, timed: {"cache": np.frombuffer(self._calibrator.written, "u1")}
        if self._cannot_run:
            return None
        enter("run")
        self._errors.clear()  # The build survived those.
        engine = self._load(plan)
        if job.unfused:
            engine.show_unfused()
        if options.verbose or job.unfused:
            for line in kernels.log_lines(engine.inspect(), Graph(model)):
                print(line, file=sys.stderr)
        declarations = {each.name: each for each in graph.input}
        return lambda sample, timed: engine.run(
            sample, first_admitting(job.profiles, declarations, sample) or 0, timed
        )

    def _parse(self, job: Job, model: bytes) -> tuple[Any, Any, bool]:
        network = self._builder.create_network(trt_options.network_flags(self._trt, self._options))
        parser = self._trt.OnnxParser(network, self._logger)
        # The parser looks for external weights beside the model's path.
        where = [str(Path(job.folder, "model.onnx"))] if job.folder and not job.is_spilled else []
        return network, parser, parser.parse(model, *where)

    def _make_plan(self, job: Job, parsed: ModelProto, enter: EnterPhase) -> Any:
        trt, options, builder, graph = self._trt, self._options, self._builder, parsed.graph
        enter("parse")
        model = job.as_given()  # Kept until the build ends, in case the parser points into it.
        network, parser, is_parsed = self._parse(job, model)
        if not is_parsed and parser.num_errors:
            raise trt_parser.failure(parser, graph.node)
        if not is_parsed:
            raise self._failure("the parser gave no reason")
        enter("build")
        self._errors.clear()
        config = builder.create_builder_config()
        trt_options.apply(trt, options, config)
        if options.verbose or job.unfused:
            config.profiling_verbosity = trt.ProfilingVerbosity.DETAILED  # For the inspector.
        if job.unfused:
            network.mark_unfused_tensors_as_debug_tensors()
        for profile in job.profiles or [{}]:
            self._add_profile(network, config, profile, job.samples)
        settings = trt_options.as_data(trt, options, config)
        trt_network.set_precisions(trt, network, config, settings)
        if options.fp32_nodes:
            trt_options.keep_in_fp32(trt, graph, options.fp32_nodes, network, config)
        if options.configure:
            self._call_hook(network, config)
        elif job.quick and not trt_options.is_rtx(trt):
            self._share_timings(config)
        self._calibrate(job, parsed, network, config)
        trt_network.set_ranges(trt, network, config, settings)
        plan = builder.build_serialized_network(network, config)
        # The scales are of use even if the build then fails.
        if not (self._calibrator.written if options._scales == "wanted" else plan is not None):
            raise self._failure("the builder gave no reason")
        return plan

    def _calibrate(self, job: Job, model: ModelProto, network: Any, config: Any) -> None:
        """Only the whole model reads the cache. A subgraph gets its tensors' ranges by name."""
        found = self._options._scales
        if found == "wanted":
            self._calibrator = trt_calibrator.feeding(self._trt, network, job.samples)
        elif (
            isinstance(found, Calibration)
            and found.cache
            and found.scales.keys() <= (names := tensor_names(Graph(model)))
            and found.tensor_count == len(names)
        ):
            self._calibrator = trt_calibrator.reading(self._trt, found.header, found.cache)
            ends = map(network.get_input, range(network.num_inputs))
            for tensor in (*ends, *map(network.get_output, range(network.num_outputs))):
                # TensorRT checks these before it reads the cache.
                if tensor.dtype == self._trt.int8 and (scale := found.scales.get(tensor.name)):
                    tensor.set_dynamic_range(-127 * scale, 127 * scale)
        else:
            return
        config.int8_calibrator = self._calibrator

    def _share_timings(self, config: Any) -> None:
        """Besides saving time, a subgraph then gets the tactics that the whole model got."""
        if self._timings is None:
            self._timings = config.create_timing_cache(b"")
        config.set_timing_cache(self._timings, ignore_mismatch=False)

    def _add_profile(
        self, network: Any, config: Any, profile: Profile, samples: Sequence[Tensors]
    ) -> None:
        result = self._builder.create_optimization_profile()
        needed = False
        for tensor in map(network.get_input, range(network.num_inputs)):
            name = tensor.name
            if tensor.is_shape_tensor:
                given = [tuple(sample[name].ravel().tolist()) for sample in samples]
                bounds = profile.get(name, spanning(given[0], given))
                result.set_shape_input(name, *map(list, bounds))
            elif -1 in tuple(tensor.shape):
                result.set_shape(name, *profile.get(name, [samples[0][name].shape] * 3))
            else:
                continue
            needed = True
        # TensorRT 8 wants a profile, even an empty one, for shapes that depend on the data.
        if needed or (trt_options.is_legacy(self._trt) and _has_runtime_shapes(network)):
            config.add_optimization_profile(result)
            if self._options._scales == "wanted":
                config.set_calibration_profile(result)

    def _call_hook(self, network: Any, config: Any) -> None:
        assert self._options.configure
        try:
            self._options.configure(self._builder, network, config)
        except Exception as error:
            raise BisectError(
                f"The configure hook raised {error!r}. "
                "Fix it, and note that it is also called for subgraphs of the model."
            ) from None
        for name in ("fp16", "bf16", "int8"):
            flag = getattr(self._trt.BuilderFlag, name.upper(), None)
            if flag is not None and config.get_flag(flag) and not getattr(self._options, name):
                raise BisectError(
                    f"The configure hook sets the {name.upper()} flag. "
                    f"Pass {name}=True as well, so that its rounding is allowed for."
                )

    def _load(self, plan: Any) -> Engine:
        runtime = self._trt.Runtime(self._logger)
        if self._options.engine_host_code_allowed and hasattr(runtime, "engine_host_code_allowed"):
            runtime.engine_host_code_allowed = True
        if self._options.dla_core is not None:
            runtime.DLA_core = self._options.dla_core
        scales = trt_network.io_scales(trt_options.only_if_given(self._options))
        return Engine(self._trt, runtime, plan, self._failure, scales)

    def _load_saved(self, graph: GraphProto, path: Path) -> Run:
        try:
            engine = self._load(read_file(path, "engine"))
        except RuntimeFailure as error:
            remedy = trt_messages.remedy_for_loading(self._errors)
            raise BisectError(f"Cannot load {path}: {error}. {remedy}") from None
        theirs, ours = set(engine.inputs), {value.name for value in graph.input}
        lacking = {value.name for value in graph.output} - set(engine.outputs)
        if differing := (theirs - ours) | lacking:
            raise BisectError(
                f"{path} and the model differ in {sorted(differing)}. "
                "Give the model that the engine was built from."
            )
        return lambda sample, timed: engine.run(sample, engine.profile_for(sample), timed)

    def _why_gpu_is_refused(self) -> str | None:
        """TensorRT-RTX builds for any GPU but runs only on some. That is no fault of a model."""
        network = self._builder.create_network(0)
        parser = self._trt.OnnxParser(network, self._logger)
        parser.parse(trivial_model().SerializeToString())
        plan = self._builder.build_serialized_network(
            network, self._builder.create_builder_config()
        )
        try:
            if plan is not None:
                self._load(plan)
        except RuntimeFailure as error:
            return f"it does not run engines on this GPU ({error})"
        return None

    def _failure(self, otherwise: str) -> RuntimeFailure:
        return RuntimeFailure(trt_messages.first_cause(self._errors) or otherwise)


def _has_runtime_shapes(network: Any) -> bool:
    tensors = (layer.get_output(slot) for layer in network for slot in range(layer.num_outputs))
    return any("-1" in str(tensor.shape) for tensor in tensors if tensor is not None)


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
                f"TensorRT {trt.__version__} is too old. Install 8.5 or later, "
                "or check its outputs with tb.compare()."
            )
        return trt
    raise BisectError(
        "TensorRT is not installed. Run `pip install tensorrt` or `pip install tensorrt-rtx`."
    )


def _make_logger(trt: Any, errors: list[str]) -> Any:
    levels = trt.ILogger.Severity

    class Logger(trt.ILogger):  # type: ignore[misc]
        verbose = False

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(levels.ERROR):
                errors.append(message.strip())
            if self.verbose or int(severity) <= int(levels.INFO):
                # A worker's standard error is a file, so this survives a crash.
                print(f"[{severity.name[0]}] {message}", file=sys.stderr, flush=True)

    return Logger()
