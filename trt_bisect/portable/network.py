"""Set precisions, formats and ranges on a parsed network.

`settings` are those of reproducer.json. They go by name, so they fit any subgraph.
"""

import re
from typing import (
    Any,
    Dict,
    List,
    Optional,
    Sequence,
    Set,
)

from trt_bisect.portable.releases import constraint_flag, has_constraints, name_of

TYPE_NAMES = {"fp32": "FLOAT", "fp16": "HALF"}
# What trtexec gives a layer's input, and its output, for lack of a calibration.
DUMMY_RANGES = 2.0, 4.0


def set_precisions(trt: Any, network: Any, config: Any, settings: Dict[str, Any]) -> None:
    ends = [network.get_input(n) for n in range(network.num_inputs)]
    ends += [network.get_output(n) for n in range(network.num_outputs)]
    formats = settings.get("io_formats", {})
    for tensor in (each for each in ends if each.name in formats):
        kind, _, layouts = formats[tensor.name].partition(":")
        if kind and has_constraints(trt):
            tensor.dtype = data_type(trt, kind)
        bits = (1 << int(getattr(trt.TensorFormat, layout_name(x))) for x in layouts.split("+"))
        tensor.allowed_formats = sum(set(bits))
    if settings.get("precision_constraints") and has_constraints(trt):
        config.set_flag(constraint_flag(trt, settings["precision_constraints"]))
        for layer in network:
            set_layer_types(trt, layer, settings)
    if settings.get("sparsity"):
        config.set_flag(trt.BuilderFlag.SPARSE_WEIGHTS)
    if settings.get("dla_core") is not None:
        config.default_device_type, config.DLA_core = trt.DeviceType.DLA, settings["dla_core"]
        for flag in dla_flags(trt, settings, all(each.name in formats for each in ends)):
            config.set_flag(flag)


def dla_flags(trt: Any, settings: Dict[str, Any], has_all_formats: bool) -> List[Any]:
    """List the builder flags that trtexec sets for DLA, as far as this TensorRT has them."""
    flags, wanted = trt.BuilderFlag, []
    is_pinned = settings.get("precision_constraints") or settings["fp32_nodes"]
    if hasattr(flags, "PREFER_PRECISION_CONSTRAINTS") and not is_pinned:
        wanted.append(flags.PREFER_PRECISION_CONSTRAINTS)
    if settings.get("gpu_fallback"):
        wanted.append(flags.GPU_FALLBACK)
    elif hasattr(flags, "DIRECT_IO") and has_all_formats:  # A cut's own ends need reformatting.
        wanted.append(flags.DIRECT_IO)
    return wanted


def set_layer_types(trt: Any, layer: Any, settings: Dict[str, Any]) -> None:
    results = [layer.get_output(slot) for slot in range(layer.num_outputs)]
    first = layer.get_input(0) if layer.num_inputs else None
    is_whole = any(x is None or name_of(x.dtype) in ("INT32", "INT64", "BOOL") for x in results)
    # A wildcard passes over indices, masks and shape arithmetic.
    exactly = is_whole or (first is not None and first.is_shape_tensor)
    precision = matching(settings.get("layer_precisions", {}), layer.name, exactly)
    if precision:
        layer.precision = data_type(trt, precision)
    kinds = matching(settings.get("layer_output_types", {}), layer.name, exactly)
    if kinds:
        for slot, kind in zip(range(len(results)), kinds.split("+") * len(results)):
            layer.set_output_type(slot, data_type(trt, kind))


def keep_in_fp32(
    trt: Any, names: Sequence[str], tensors: Dict[str, List[str]], network: Any, config: Any
) -> None:
    """Pin every layer of the named nodes to FP32.

    The parser may make several layers of a node, and names only one of them after it. So `tensors`
    has those that the nodes have "written", and their "operands".
    """
    written, operands = set(tensors.get("written", ())), set(tensors.get("operands", ()))
    inside: Set[str] = set()
    for layer in reversed(list(network)):
        results = [layer.get_output(slot) for slot in range(layer.num_outputs)]
        if layer.type == trt.LayerType.CONSTANT or any(
            x is None or x.is_shape_tensor for x in results
        ):
            continue
        if layer.name not in names and not any(x.name in written | inside for x in results):
            continue
        sources = (layer.get_input(slot) for slot in range(layer.num_inputs))
        inside |= {x.name for x in sources if x is not None} - operands
        floats = [i for i, x in enumerate(results) if x.dtype in (trt.float32, trt.float16)]
        if len(floats) == len(results) or (floats and layer.type == trt.LayerType.TOPK):
            layer.precision = trt.float32
            for slot in floats:
                layer.set_output_type(slot, trt.float32)
            if not config.get_flag(constraint_flag(trt, "prefer")):
                config.set_flag(constraint_flag(trt, "obey"))


def set_ranges(trt: Any, network: Any, config: Any, settings: Dict[str, Any]) -> None:
    """INT8 with no scale at all does not build, so a subgraph that has none loses the flag."""
    if not settings["int8"] or not hasattr(config, "int8_calibrator") or config.int8_calibrator:
        return
    if any(name_of(layer.type) in ("QUANTIZE", "DEQUANTIZE") for layer in network):
        return
    scales, tensors = settings.get("scales", {}), []
    for layer in network:
        usual_in, usual_out = DUMMY_RANGES
        inputs = usual_out if name_of(layer.type) == "CONCATENATION" else usual_in
        outputs = usual_in if name_of(layer.type) == "POOLING" else usual_out
        tensors += [(layer.get_input(slot), inputs) for slot in range(layer.num_inputs)]
        tensors += [(layer.get_output(slot), outputs) for slot in range(layer.num_outputs)]
    tensors = [(tensor, dummy) for tensor, dummy in tensors if tensor is not None]
    is_dummy = settings.get("dummy_ranges") and not any(x.dynamic_range for x, _ in tensors)
    for tensor, dummy in tensors:
        limit = dummy if is_dummy else 127 * scales.get(tensor.name, 0)
        if limit and not tensor.dynamic_range:
            tensor.set_dynamic_range(-limit, limit)
    if not any(tensor.dynamic_range for tensor, _ in tensors):
        config.clear_flag(trt.BuilderFlag.INT8)
        for layer in network:
            if layer.precision_is_set and layer.precision == trt.int8:
                layer.reset_precision()
            for slot in range(layer.num_outputs):
                if layer.output_type_is_set(slot) and layer.get_output_type(slot) == trt.int8:
                    layer.reset_output_type(slot)


def matching(patterns: Dict[str, str], name: str, exactly: bool = False) -> Optional[str]:
    """The name itself, or else the longest pattern that fits it."""
    if name in patterns or exactly:
        return patterns.get(name)
    fitting = (x for x in patterns if re.fullmatch(re.escape(x).replace(r"\*", ".*"), name))
    return patterns.get(max(fitting, key=len, default=name))


def io_scales(settings: Dict[str, Any]) -> Dict[str, float]:
    """For the floats that enter or leave the engine as INT8."""
    names = (n for n, x in settings.get("io_formats", {}).items() if x.startswith("int8"))
    dummies = dict.fromkeys(names if settings.get("dummy_ranges") else (), DUMMY_RANGES[0] / 127)
    return {**dummies, **settings.get("scales", {})}


def data_type(trt: Any, name: str) -> Any:
    return getattr(trt.DataType, TYPE_NAMES.get(name, name.upper()))


def layout_name(word: str) -> str:
    return "LINEAR" if word in ("chw", "") else word.upper()
