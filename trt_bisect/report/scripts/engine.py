"""Build and run one ONNX file on TensorRT. This text is put into each script that is saved."""

import ctypes
import importlib
import importlib.util
import runpy
from pathlib import Path
from typing import (
    Any,
    Dict,
    List,
    NoReturn,
    Optional,
    Set,
    Tuple,
)

import numpy as np

from trt_bisect.portable.contexts import make_context
from trt_bisect.portable.driver import call_driver
from trt_bisect.portable.layouts import packed, packed_shape, quantised, unpacked
from trt_bisect.portable.network import io_scales, set_precisions, set_ranges
from trt_bisect.portable.releases import (
    build_plan,
    choose_dla,
    constraint_flag,
    load_plan,
    set_workspace,
)
from trt_bisect.portable.tactics import refuse_tactics

FLAGS = ("fp16", "bf16", "int8")
PYTHON_PLUGINS: List[object] = []  # The registry does not keep their creators alive.
DTYPES = {"FLOAT": "f4", "HALF": "f2", "BF16": "u2", "INT32": "i4", "INT64": "i8"}
DTYPES.update({"INT8": "i1", "UINT8": "u1", "BOOL": "?"})


class StepFailed(Exception):
    """Its arguments are the step and the message."""


def fail(step: str, message: object) -> NoReturn:
    raise StepFailed(step, message)


def installed(product: str) -> Optional[str]:
    return next(filter(importlib.util.find_spec, (product, "tensorrt", "tensorrt_rtx")), None)


def start(trt: Any, plugins: List[str]) -> Any:
    """Gives the logger."""
    logger = trt.Logger(trt.Logger.WARNING)
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(logger, "")
    for path in (str(Path(each).resolve()) for each in plugins):
        if path.endswith(".py"):
            PYTHON_PLUGINS.append(runpy.run_path(path))
        elif hasattr(ctypes.CDLL(path, ctypes.RTLD_GLOBAL), "setLoggerFinder"):
            trt.get_plugin_registry().load_library(path)
    return logger


def has_gpu() -> bool:
    try:
        call_driver("cuInit", 0)
        call_driver(
            "cuCtxSetCurrent",
            call_driver("cuDevicePrimaryCtxRetain", call_driver("cuDeviceGet", 0)),
        )
    except (OSError, RuntimeError) as error:
        print(f"No GPU can be used: {error}")
        return False
    return True


def has_flag(trt: Any, name: str) -> bool:
    """Some TensorRT-RTX releases list the precision flags but ignore them."""
    return trt.__name__ == "tensorrt" and hasattr(trt.BuilderFlag, name.upper())


def configure(trt: Any, network: Any, config: Any, settings: Dict[str, Any]) -> None:
    for name in FLAGS:
        if settings[name] and has_flag(trt, name):
            config.set_flag(getattr(trt.BuilderFlag, name.upper()))
    if not settings["tf32"] and hasattr(trt.BuilderFlag, "TF32"):
        config.clear_flag(trt.BuilderFlag.TF32)
    if settings.get("strict_nans") and hasattr(trt.BuilderFlag, "STRICT_NANS"):
        config.set_flag(trt.BuilderFlag.STRICT_NANS)
    set_workspace(trt, config, settings["workspace"])
    if settings["optimization_level"] is not None and hasattr(config, "builder_optimization_level"):
        config.builder_optimization_level = settings["optimization_level"]
    wanted = settings["tactic_sources"]
    if wanted is not None and hasattr(trt, "TacticSource"):
        sources = trt.TacticSource.__members__.items()
        config.set_tactic_sources(sum(1 << int(bit) for name, bit in sources if wanted.get(name)))
    if has_flag(trt, "fp16") or not any(settings[name] for name in FLAGS):
        set_precisions(trt, network, config, settings)
    refuse_tactics(trt, config, settings)
    for layer in network:
        if (
            layer.name in settings["fp32_nodes"]
            and hasattr(layer, "set_output_type")
            and layer.get_output(0).dtype in (trt.float32, trt.float16)
        ):
            layer.precision = trt.float32
            layer.set_output_type(0, trt.float32)
            if not settings.get("precision_constraints"):
                config.set_flag(constraint_flag(trt, "obey"))
    if has_flag(trt, "int8"):
        set_ranges(trt, network, config, settings)
    if settings["has_hook"]:
        print("The original build also had settings made by code. Add them to configure().")


def build(trt: Any, logger: Any, file: Path, case: Dict[str, Any], inputs: Dict[str, Any]) -> Any:
    """`case` has the settings and the profiles."""
    flags, wanted = trt.NetworkDefinitionCreationFlag.__members__, []
    is_legacy = trt.__name__ == "tensorrt" and int(trt.__version__.split(".")[0]) < 10
    if is_legacy:
        wanted.append("EXPLICIT_BATCH")
    elif case["settings"]["strongly_typed"] and "STRONGLY_TYPED" in flags:
        wanted.append("STRONGLY_TYPED")
    builder = trt.Builder(logger)
    network = builder.create_network(sum(1 << int(flags[name]) for name in wanted))
    parser = trt.OnnxParser(network, logger)
    # For external weights. TensorRT 7.1 takes no path.
    where = [] if is_legacy and trt.__version__.startswith("7.1") else [str(file)]
    if not parser.parse(file.read_bytes(), *where):
        fail("parse", parser.get_error(0) if parser.num_errors else "see the log")
    config = builder.create_builder_config()
    configure(trt, network, config, case["settings"])
    for ranges in case["profiles"] or [{}]:
        profile, is_needed = builder.create_optimization_profile(), False
        for tensor in map(network.get_input, range(network.num_inputs)):
            bounds = [
                ranges[tensor.name][k] for k in ("min", "opt", "max") if tensor.name in ranges
            ]
            if tensor.is_shape_tensor:
                values = inputs[tensor.name].ravel().tolist()
                profile.set_shape_input(tensor.name, *(bounds or [values] * 3))
            elif -1 in tuple(tensor.shape):
                profile.set_shape(tensor.name, *bounds)
            is_needed |= tensor.is_shape_tensor or -1 in tuple(tensor.shape)
        results = [layer.get_output(n) for layer in network for n in range(layer.num_outputs)]
        # TensorRT 8 wants a profile, even an empty one, for shapes that depend on the data.
        if is_needed or (is_legacy and any(x and "-1" in str(x.shape) for x in results)):
            config.add_optimization_profile(profile)
    return build_plan(builder, network, config) or fail("build", "see the log")


def load(trt: Any, logger: Any, plan: Any, settings: Dict[str, Any]) -> Tuple[Any, Any]:
    """The engine, and the runtime, which must outlive it."""
    runtime = trt.Runtime(logger)
    choose_dla(runtime, settings.get("dla_core"))
    return load_plan(runtime, plan) or fail("run", "the engine does not load"), runtime


class Context:
    def __init__(
        self,
        engine: Any,
        settings: Dict[str, Any],
        profile: int = 0,
        specialised: Optional[bool] = None,
    ) -> None:
        self.scales = io_scales(settings)
        self.own, self.config = make_context(engine, specialised)
        self.stream = int(call_driver("cuStreamCreate", 0))
        if self.own is None:
            fail("run", "no execution context can be made")
        if profile:
            self.own.set_optimization_profile_async(profile, self.stream)
        # After a run, TensorRT 8 gives such an output's last shape in place of -1.
        self.sized_by_data: Set[str] = set()


def run(trt: Any, engine: Any, state: Context, inputs: Dict[str, Any]) -> Dict[str, Any]:
    context, stream = state.own, state.stream
    addresses: Dict[str, int] = {}
    shapes: Dict[str, Any] = {}
    on_device: List[int] = []

    def allocate(size: int) -> int:
        address = int(call_driver("cuMemAlloc", size + 2**16))
        on_device.append(address)
        call_driver("cuMemsetD8", address, 0xFF, size + 2**16)  # NaN shows what is never written.
        return address

    class Allocator(getattr(trt, "IOutputAllocator", object)):  # type: ignore[misc]
        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            addresses[name] = allocate(size)
            return addresses[name]

        def notify_shape(self, name: str, shape: Any) -> None:
            shapes[name] = tuple(shape)

    names = [engine.get_tensor_name(n) for n in range(engine.num_io_tensors)]
    kinds = {name: engine.get_tensor_dtype(name).name for name in names}
    layouts = {name: engine.get_tensor_format(name).name for name in names}
    scales = {n: x for n, x in state.scales.items() if kinds.get(n) == "INT8"}
    allocator = Allocator()

    on_host = {
        name
        for name in names
        if engine.is_shape_inference_io(name)
        or engine.get_tensor_location(name) == trt.TensorLocation.HOST
    }

    def reserve(name: str, size: int) -> None:
        addresses[name] = (
            int(call_driver("cuMemAllocHost", size + 1)) if name in on_host else allocate(size)
        )

    def buffer(name: str) -> Any:
        dtype = DTYPES[kinds[name]]
        return np.empty(packed_shape(shapes[name], dtype, layouts[name]), dtype)

    def copy(name: str, direction: str, target: int, source: int, size: int) -> None:
        if name in on_host:
            ctypes.memmove(target, source, size)
        elif size:
            call_driver(f"cuMemcpy{direction}", target, source, size)

    for name in sorted(names, key=lambda each: each not in inputs):
        if name in inputs:
            array = inputs[name].view("u4") >> 16 if kinds[name] == "BF16" else inputs[name]
            array = quantised(array, scales[name]) if name in scales else array
            wanted = tuple(engine.get_tensor_shape(name))
            if wanted != array.shape and not (
                -1 in wanted and context.set_input_shape(name, array.shape)
            ):
                fail("run", f"{name!a} has the shape {array.shape}, and the engine takes {wanted}")
            array = packed(np.array(array, DTYPES[kinds[name]]), layouts[name])
            reserve(name, array.nbytes)
            copy(name, "HtoD", addresses[name], array.ctypes.data, array.nbytes)
        elif -1 in tuple(context.get_tensor_shape(name)) or name in state.sized_by_data:
            state.sized_by_data.add(name)
            context.set_output_allocator(name, allocator)
            continue
        else:
            shapes[name] = tuple(context.get_tensor_shape(name))
            reserve(name, buffer(name).nbytes)
        context.set_tensor_address(name, addresses[name])
    call_driver("cuCtxSynchronize")
    if not context.execute_async_v3(stream):
        fail("run", "see the log")
    call_driver("cuStreamSynchronize", stream)
    outputs = {}
    for name, shape in shapes.items():
        array = buffer(name)
        copy(name, "DtoH", array.ctypes.data, addresses[name], array.nbytes)
        array = unpacked(array, shape, layouts[name])
        array = array * np.float32(scales[name]) if name in scales else array
        outputs[name] = (array.astype("u4") << 16).view("f4") if kinds[name] == "BF16" else array
    for address in on_device:
        call_driver("cuMemFree", address)
    for name in on_host.intersection(addresses):
        call_driver("cuMemFreeHost", addresses[name])
    return outputs
