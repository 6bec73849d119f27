"""Apply the user's options to whichever TensorRT is installed, or say what it lacks."""

from collections.abc import Sequence
from typing import Any

from onnx import GraphProto

from trt_bisect.backends.base import Arithmetic, Options
from trt_bisect.backends.trt_settings import Settings, plugin_name, workspace_bytes
from trt_bisect.errors import BisectError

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
    if options.fp16:
        return "fp16+bf16" if options.bf16 else "fp16"
    return "bf16" if options.bf16 else "tf32"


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
        if layer.type == trt.LayerType.CONSTANT or any(x is None for x in results):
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
    }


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
    if options.fp16 or options.bf16:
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
