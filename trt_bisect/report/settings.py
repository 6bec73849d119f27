"""A reproducer's settings, and the flags that give them to trtexec and Polygraphy."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnx import ModelProto, ValueInfoProto

from trt_bisect.backends.trt_client import fp32_tensors
from trt_bisect.backends.trt_settings import parser_flags_in
from trt_bisect.graph import Graph, types, walk
from trt_bisect.loading.calibration import tensor_names
from trt_bisect.portable.network import layout_name, matching

CACHE_FILE = "calibration.cache"
_PRECISIONS = ("fp16", "bf16", "int8")
_LAYERS = {"layer_precisions": "--layerPrecisions", "layer_output_types": "--layerOutputTypes"}
# The changes to parser flags for which trtexec has a flag.
TRTEXEC_PARSER_FLAGS = {
    "-NATIVE_INSTANCENORM": "--pluginInstanceNorm",
    "ENABLE_PLUGIN_OVERRIDE": "--enablePluginOverride",
    "ADJUST_FOR_DLA": "--adjustForDLA",
    "ENABLE_UINT8_AND_ASYMMETRIC_QUANTIZATION_DLA": "--uint8AsymmetricQuantizationDLA",
}
LONG_TYPES = {"fp32": "float32", "fp16": "float16", "bf16": "bfloat16"}


def only_for(model: ModelProto, given: Mapping[str, Any]) -> dict[str, Any]:
    """Without the names that it lacks, which may be private."""
    settings, graph = dict(given), Graph(model)
    nodes, tensors = [node.name for node in walk.every_node(model)], tensor_names(graph)
    settings["fp32_nodes"] = [name for name in settings["fp32_nodes"] if name in nodes]
    for key in settings.keys() & _LAYERS:
        patterns = settings[key].items()
        settings[key] = {p: x for p, x in patterns if any(matching({p: x}, n) for n in nodes)}
    for key, names in (("scales", tensors), ("io_formats", {*graph.inputs, *graph.outputs})):
        if key in settings:
            settings[key] = {name: x for name, x in settings[key].items() if name in names}
    reasons = (settings.get(key) for key in ("scales", "dummy_ranges", "has_hook"))
    settings["int8"] = settings["int8"] and (any(reasons) or bool(graph.quantising()))
    return settings


def for_script(model: ModelProto, settings: Mapping[str, Any] | None) -> dict[str, Any]:
    """Give the further keys that a saved script needs, since it cannot read the model's graph."""
    names = settings["fp32_nodes"] if settings else ()
    return {"fp32_tensors": fp32_tensors(model, names)} if names else {}


def names_in(settings: Mapping[str, Any]) -> list[str]:
    """Those that the flags hold."""
    keys = ("fp32_nodes", "io_formats", "parser_flags", *_LAYERS)
    return [name for key in keys for name in settings.get(key, ())]


def polygraphy_flags(settings: Mapping[str, Any], model: ModelProto) -> Iterator[list[str]]:
    # Unlike TensorRT, Polygraphy has TF32 off unless asked.
    yield from ([f"--{name}"] for name in ("tf32", *_PRECISIONS) if settings[name])
    if settings["strongly_typed"]:
        yield ["--strongly-typed"]
    if settings["workspace"] is not None:
        yield ["--pool-limit", f"workspace:{settings['workspace']}"]
    if settings["optimization_level"] is not None:
        yield ["--builder-optimization-level", str(settings["optimization_level"])]
    if (sources := settings["tactic_sources"]) is not None:
        yield ["--tactic-sources", *(name for name, is_on in sources.items() if is_on)]
    changes = parser_flags_in(settings)
    if to_set := [name for name in changes if not name.startswith("-")]:
        yield ["--onnx-flags", *to_set]
    if "-NATIVE_INSTANCENORM" in changes:  # No other is on by default.
        yield ["--plugin-instancenorm"]
    if settings.get("scales"):
        yield ["--calibration-cache", CACHE_FILE]
        if not settings["calibrator"].endswith("2"):
            kind = settings["calibrator"].rpartition("-")[2].removesuffix("Calibration")
            yield ["--calib-base-cls", f"IInt8{kind}Calibrator"]
    patterns = _layers(settings, "layer_precisions")  # It takes no wildcards.
    layers = {x.name: kind for x in model.graph.node if (kind := matching(patterns, x.name))}
    if layers:
        pairs = (f"{name}:{LONG_TYPES.get(kind, kind)}" for name, kind in layers.items())
        yield ["--precision-constraints", _constraints(settings), "--layer-precisions", *pairs]
    formats = {name: text.partition(":") for name, text in settings.get("io_formats", {}).items()}
    if kinds := [
        f"{n}:{LONG_TYPES.get(kind, kind)}" for n, (kind, _, _) in formats.items() if kind
    ]:
        yield ["--tensor-dtypes", *kinds]
    if formats:
        layouts = {n: ",".join(map(layout_name, x[2].split("+"))) for n, x in formats.items()}
        yield ["--tensor-formats", *(f"{name}:[{x.lower()}]" for name, x in layouts.items())]
    if settings.get("sparsity"):
        yield ["--sparse-weights"]
    if settings.get("dla_core") is not None:
        yield ["--use-dla", *["--allow-gpu-fallback"] * bool(settings.get("gpu_fallback"))]
    if settings["plugins"]:
        yield ["--plugins", *(f"./{name}" for name in settings["plugins"])]


def trtexec_flags(settings: Mapping[str, Any], model: ModelProto) -> Iterator[str]:
    yield from (f"--{name}" for name in _PRECISIONS if settings[name])
    if not settings["tf32"]:
        yield "--noTF32"
    if settings["strongly_typed"]:
        yield "--stronglyTyped"
    if settings["workspace"] is not None:
        yield f"--memPoolSize=workspace:{settings['workspace'] / 2**20:.12g}"
    if settings["optimization_level"] is not None:
        yield f"--builderOptimizationLevel={settings['optimization_level']}"
    if (sources := settings["tactic_sources"]) is not None:
        yield "--tacticSources=" + ",".join(f"{'+' if on else '-'}{n}" for n, on in sources.items())
    yield from filter(None, map(TRTEXEC_PARSER_FLAGS.get, parser_flags_in(settings)))
    if settings.get("scales"):
        yield f"--calib={CACHE_FILE}"
    if layers := {flag: x for key, flag in _LAYERS.items() if (x := _layers(settings, key))}:
        yield f"--precisionConstraints={_constraints(settings)}"
        yield from (f"{flag}={pairs(each)}" for flag, each in layers.items())
    graph = Graph(model)
    for side, values in (("input", graph.inputs), ("output", graph.outputs)):
        if values.keys() & settings.get("io_formats", {}).keys():
            yield f"--{side}IOFormats={','.join(_formats(settings, list(values.values())))}"
    if settings.get("sparsity"):
        yield "--sparsity=enable"
    if settings.get("dla_core") is not None:
        yield f"--useDLACore={settings['dla_core']}"
        yield from ["--allowGPUFallback"] * bool(settings.get("gpu_fallback"))
    yield from (f"--plugins=./{name}" for name in settings["plugins"])


def pairs(values: Mapping[str, str]) -> str:
    return ",".join(f"{name}:{value}" for name, value in values.items())


def _layers(settings: Mapping[str, Any], key: str) -> dict[str, str]:
    return {**settings.get(key, {}), **dict.fromkeys(settings["fp32_nodes"], "fp32")}


def _constraints(settings: Mapping[str, Any]) -> str:
    return settings.get("precision_constraints") or "obey"


def _formats(settings: Mapping[str, Any], values: Sequence[ValueInfoProto]) -> Iterator[str]:
    """trtexec wants a type and a format for each."""
    short = {long: word for word, long in LONG_TYPES.items()}
    short |= {"int64": "int32"} if settings["narrows_int64"] else {}
    for value in values:
        kind, _, layouts = settings["io_formats"].get(value.name, "").partition(":")
        own = types.declared(value).dtype.name
        words = ("chw" if layout_name(x) == "LINEAR" else x for x in layouts.split("+"))
        yield f"{kind or short.get(own, own)}:{'+'.join(words)}"
