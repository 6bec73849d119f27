"""Apply the user's options to whichever TensorRT is installed, or say what it lacks."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from onnx import GraphProto

from trt_bisect.backends import trt_network
from trt_bisect.backends.base import Arithmetic, Options
from trt_bisect.backends.trt_settings import Settings, plugin_name, workspace_bytes
from trt_bisect.errors import BisectError
from trt_bisect.loading.calibration import Calibration

_PRECISION_ALTERNATIVES = {
    "fp16": "Convert the model to FP16 instead, for example with ModelOpt's AutoCast, "
    "or use TensorRT 10.",
    "bf16": "Convert the model to BF16 instead, or use TensorRT 10.",
    "int8": "Quantise the model with Q/DQ nodes instead; they need no flag here.",
}


def is_rtx(trt: Any) -> bool:
    return "rtx" in trt.__name__


def is_legacy(trt: Any) -> bool:
    return not is_rtx(trt) and _major(trt) < 10


def product(trt: Any) -> str:
    return f"{'TensorRT-RTX' if is_rtx(trt) else 'TensorRT'} {trt.__version__}"


def arithmetic(options: Settings) -> Arithmetic:
    """TF32 is allowed even with its flag cleared: TensorRT-RTX uses it regardless."""
    ends = {text.partition(":")[0] for text in options._formats().values()}
    bf16 = options.bf16 or "bf16" in ends
    if options.fp16 or "fp16" in ends:
        return "fp16+bf16" if bf16 else "fp16"
    return "bf16" if bf16 else "tf32"


def resolved(trt: Any, options: Settings, is_ampere_or_later: bool) -> Settings:
    """BF16 where both TensorRT and the GPU have it, as trtexec's --best does."""
    if options.bf16 != "auto":
        return options
    return replace(options, bf16=is_ampere_or_later and hasattr(trt.BuilderFlag, "BF16"))


def check_precisions(trt: Any, options: Settings, builder: Any) -> None:
    formats = [text.partition(":") for text in options._formats().values()]
    kinds = [kind for kind, _, _ in formats if kind]
    if (is_rtx(trt) or _major(trt) >= 11 or options.strongly_typed) and (
        options.precision_constraints or kinds
    ):
        raise BisectError(
            f"{product(trt)} takes every type from the model here. Drop the layer precisions and "
            "the types of inputs and outputs, or set them in the model."
        )
    for layers in filter(None, (options.layer_precisions, options.layer_output_types)):
        kinds += "+".join(layers.values()).split("+")
    for kind in kinds:
        if not hasattr(trt.DataType, trt_network.TYPE_NAMES.get(kind, kind.upper())):
            raise _lacks(trt, f"the type {kind}", "Choose another.")
    for word in (word for _, _, layouts in formats for word in layouts.split("+")):
        if not hasattr(trt.TensorFormat, trt_network.layout_name(word)):
            raise _lacks(trt, f"the format {word}", "Choose another.")
    if options.sparsity and not hasattr(trt.BuilderFlag, "SPARSE_WEIGHTS"):
        raise _lacks(trt, "sparse weights", "Drop the option.")
    if options.dla_core is not None and options.dla_core not in range(
        cores := getattr(builder, "num_DLA_cores", 0)
    ):
        raise BisectError(
            f"There is no DLA core {options.dla_core}: this machine has {cores}. "
            "Run it on the device that has one, or drop the option."
        )


def network_flags(trt: Any, options: Settings) -> int:
    flags = trt.NetworkDefinitionCreationFlag
    always_typed = is_rtx(trt) or _major(trt) >= 11
    if options.strongly_typed is False and always_typed:
        raise _lacks(trt, "weak typing", "Drop strongly_typed=False, or use TensorRT 10.")
    result = 0
    if is_legacy(trt):
        result |= 1 << int(flags.EXPLICIT_BATCH)
    if options.strongly_typed and not always_typed:
        if not hasattr(flags, "STRONGLY_TYPED"):
            raise _lacks(trt, "strong typing", "Use fp16=True, or TensorRT 10 or later.")
        result |= 1 << int(flags.STRONGLY_TYPED)
    return result


def apply(trt: Any, options: Settings, config: Any) -> None:
    for name, alternative in _PRECISION_ALTERNATIVES.items():
        if getattr(options, name):
            # Some TensorRT-RTX releases list these flags but ignore them.
            if is_rtx(trt) or not hasattr(trt.BuilderFlag, name.upper()):
                raise _lacks(trt, f"the {name.upper()} flag", alternative)
            config.set_flag(getattr(trt.BuilderFlag, name.upper()))
    if options.tf32 is not None:
        (config.set_flag if options.tf32 else config.clear_flag)(trt.BuilderFlag.TF32)
    if options.strict_nans:
        if not hasattr(trt.BuilderFlag, "STRICT_NANS"):
            raise _lacks(trt, "the STRICT_NANS flag", "Drop the option, or use a later release.")
        config.set_flag(trt.BuilderFlag.STRICT_NANS)
    if options.workspace is not None:
        limit = workspace_bytes(options.workspace)
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, limit)
    if options.optimization_level is not None:
        if not hasattr(config, "builder_optimization_level"):
            raise _lacks(trt, "optimisation levels", "Drop the option, or use 8.6 or later.")
        config.builder_optimization_level = options.optimization_level
    if options.tactic_sources is not None:
        mask = _tactic_mask(trt, options.tactic_sources, config.get_tactic_sources())
        # The call also returns False when nothing changes, so read the setting back.
        config.set_tactic_sources(mask)
        if config.get_tactic_sources() != mask:
            raise _lacks(trt, f"the tactic sources {options.tactic_sources}", "Drop the option.")


def keep_in_fp32(
    trt: Any, graph: GraphProto, names: Sequence[str], network: Any, config: Any
) -> None:
    """The parser may make several layers of a node, and names only one of them after it."""
    nodes = [node for node in graph.node if node.name in names]
    written = {name for node in nodes for name in node.output}
    operands = {name for node in nodes for name in node.input}
    inside: set[str] = set()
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
            if not config.get_flag(trt.BuilderFlag.PREFER_PRECISION_CONSTRAINTS):
                config.set_flag(trt.BuilderFlag.OBEY_PRECISION_CONSTRAINTS)


def as_data(trt: Any, options: Settings, config: Any) -> dict[str, Any]:
    """What the options came to, once applied to `config`. Holds no path."""
    mask, sources = config.get_tactic_sources(), trt.TacticSource.__members__
    return {
        "product": "tensorrt_rtx" if is_rtx(trt) else "tensorrt",
        "narrows_int64": is_legacy(trt),
        **{name: bool(getattr(options, name)) for name in _PRECISION_ALTERNATIVES},
        "fp32_nodes": list(options.fp32_nodes),
        "tf32": options.tf32 is not False,
        "strongly_typed": bool(options.strongly_typed),
        "strict_nans": options.strict_nans,
        "workspace": None if options.workspace is None else workspace_bytes(options.workspace),
        "optimization_level": options.optimization_level,
        "tactic_sources": None
        if options.tactic_sources is None
        else {name: bool(mask >> int(bit) & 1) for name, bit in sources.items()},
        "plugins": list(map(plugin_name, options.plugins)),
        "has_hook": options.configure is not None,
        **only_if_given(options),
    }


def only_if_given(options: Settings) -> dict[str, Any]:
    scales = options._scales
    given: dict[str, Any] = {
        "precision_constraints": options.precision_constraints,
        "layer_precisions": dict(options.layer_precisions or {}),
        "layer_output_types": dict(options.layer_output_types or {}),
        "io_formats": options._formats(),
        "sparsity": bool(options.sparsity),
        "gpu_fallback": bool(options.gpu_fallback),
        "dummy_ranges": scales == "dummy",
    }
    given = {key: value for key, value in given.items() if value}
    if isinstance(scales, Calibration):
        given |= {"calibrator": scales.header, "scales": dict(scales.scales)}
    return given if options.dla_core is None else given | {"dla_core": options.dla_core}


def alternatives(trt: Any, options: Settings, config: Any) -> list[Options]:
    others: list[Options] = []
    if hasattr(trt.BuilderFlag, "STRICT_NANS") and not options.strict_nans:
        others.append({"strict_nans": True})
    if hasattr(config, "builder_optimization_level"):
        now = config.builder_optimization_level
        others += [{"optimization_level": level} for level in (2, 0) if level != now]
    if config.get_tactic_sources():
        others.append({"tactic_sources": ()})
    if options.tf32 is not False:
        others.append({"tf32": False})
    # The rest would not build without their flag.
    is_free = not options.precision_constraints and options.dla_core is None
    if (options.fp16 or options.bf16) and is_free:
        others.append({"fp16": False, "bf16": False, "fp32_nodes": ()})
    return others


def _tactic_mask(trt: Any, names: Sequence[str], default: int) -> int:
    known = trt.TacticSource.__members__
    relative = bool(names) and all(name.startswith(("+", "-")) for name in names)
    mask = default if relative else 0
    for name in names:
        plain = name.strip().lstrip("+-").upper().replace("CUBLASLT", "CUBLAS_LT")
        if plain not in known:
            raise _lacks(trt, f"the tactic source {name!r}", f"Choose from {list(known)}.")
        bit = 1 << int(known[plain])
        mask = mask & ~bit if name.startswith("-") else mask | bit
    return mask


def _major(trt: Any) -> int:
    return int(trt.__version__.split(".")[0])


def _lacks(trt: Any, feature: str, alternative: str) -> BisectError:
    return BisectError(f"{product(trt)} does not have {feature}. {alternative}")
