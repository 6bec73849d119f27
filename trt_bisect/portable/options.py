"""Turn the user's options into settings for the installed TensorRT, or say what it lacks."""

from typing import Any, Dict, List, NamedTuple, Optional, Sequence, Union

from trt_bisect.errors import BisectError
from trt_bisect.portable import network as trt_network
from trt_bisect.portable.plugins import plugin_name
from trt_bisect.portable.releases import has_constraints, is_legacy, is_rtx, major
from trt_bisect.portable.setup import (
    capabilities,
    has_flag,
    known_parser_flags,
    wanted_capabilities,
)

_PRECISION_ALTERNATIVES = {
    "fp16": "Convert the model: tb.convert(model, inputs, 'fp16'), or `trt-bisect convert`.",
    "bf16": "Convert the model: tb.convert(model, inputs, 'bf16'), or `trt-bisect convert`.",
    "int8": "Quantise the model with Q/DQ nodes instead; they need no flag here.",
}


class Options(NamedTuple):
    """As `tb.TensorRT` takes them, but with the workspace in bytes."""

    fp16: Union[bool, str] = False
    bf16: Union[bool, str] = False
    int8: bool = False
    fp32_nodes: Sequence[str] = ()
    tf32: Optional[bool] = None
    strongly_typed: Optional[bool] = None
    strict_nans: bool = False
    workspace: Optional[int] = None
    optimization_level: Optional[int] = None
    tactic_sources: Optional[Sequence[str]] = None
    plugins: Sequence[Any] = ()
    device: Union[int, Sequence[int], str] = 0
    configure: Any = None
    engine: Optional[str] = None
    engine_host_code_allowed: bool = False
    verbose: bool = False
    timing_cache: Optional[str] = None
    given: Dict[str, Any] = {}  # noqa: RUF012 - never changed
    """The rest, where they are given, as reproducer.json has them."""


# 8.4 and 8.5 claim 17, and have none of the ops that it added.
_OPSET_BEFORE = (((7, 2), 11), ((8, 4), 13), ((8, 6), 16), ((9, 0), 17), ((10, 0), 19))


def product(trt: Any) -> str:
    return f"{'TensorRT-RTX' if is_rtx(trt) else 'TensorRT'} {trt.__version__}"


def newest_opset(version: str) -> Optional[int]:
    """That the parser of TensorRT before 10 knows. It reads a newer op as the older form."""
    release = tuple(map(int, version.split(".")[:2]))
    return next((opset for until, opset in _OPSET_BEFORE if release < until), None)


def resolved(trt: Any, options: Options, is_ampere_or_later: bool) -> Options:
    """Decide each precision flag that is "auto": it is set where TensorRT and the GPU have it."""
    if options.fp16 == "auto":
        options = options._replace(fp16=has_flag(trt, "fp16"))
    if options.bf16 != "auto":
        return options
    return options._replace(bf16=is_ampere_or_later and hasattr(trt.BuilderFlag, "BF16"))


def _check_precisions(trt: Any, options: Options, builder: Any) -> None:
    given = options.given
    formats = [text.partition(":") for text in given.get("io_formats", {}).values()]
    kinds = [kind for kind, _, _ in formats if kind]
    if (_is_always_typed(trt) or options.strongly_typed) and (
        "precision_constraints" in given or kinds
    ):
        raise BisectError(
            f"{product(trt)} takes every type from the model here. Drop the layer precisions and "
            "the types of inputs and outputs, or set them in the model."
        )
    for layers in filter(None, map(given.get, ("layer_precisions", "layer_output_types"))):
        kinds += "+".join(layers.values()).split("+")
    for kind in kinds:
        if not hasattr(trt.DataType, trt_network.TYPE_NAMES.get(kind, kind.upper())):
            raise _lacks(trt, f"the type {kind}", "Choose another.")
    for word in (word for _, _, layouts in formats for word in layouts.split("+")):
        if not hasattr(trt.TensorFormat, trt_network.layout_name(word)):
            raise _lacks(trt, f"the format {word}", "Choose another.")
    if "sparsity" in given and not hasattr(trt.BuilderFlag, "SPARSE_WEIGHTS"):
        raise _lacks(trt, "sparse weights", "Drop the option.")
    # TensorRT 7 does not say how many there are.
    is_silent = not is_rtx(trt) and major(trt) < 8
    if "dla_core" in given and not is_silent:
        _check_dla(given["dla_core"], getattr(builder, "num_DLA_cores", 0))


def _check_dla(core: int, cores: int) -> None:
    if core not in range(cores):
        raise BisectError(
            f"There is no DLA core {core}: this machine has {cores}. "
            "Run it on the device that has one, or drop the option."
        )


def checked(trt: Any, options: Options, builder: Any) -> Dict[str, Any]:
    """Give the settings that the options come to, or raise for one that this TensorRT lacks."""
    _check_precisions(trt, options, builder)
    config, flags = builder.create_builder_config(), trt.NetworkDefinitionCreationFlag
    if options.strongly_typed is False and _is_always_typed(trt):
        raise _lacks(trt, "weak typing", "Drop strongly_typed=False, or use TensorRT 10.")
    if options.strongly_typed and not (_is_always_typed(trt) or hasattr(flags, "STRONGLY_TYPED")):
        raise _lacks(trt, "strong typing", "Use fp16=True, or TensorRT 10 or later.")
    for name, alternative in _PRECISION_ALTERNATIVES.items():
        if getattr(options, name) and not has_flag(trt, name):
            raise _lacks(trt, f"the {name.upper()} flag", alternative)
    if options.fp32_nodes and not has_constraints(trt):
        raise _lacks(trt, "layer precisions", "Drop fp32_nodes, and set the types in the model.")
    if options.strict_nans and not hasattr(trt.BuilderFlag, "STRICT_NANS"):
        raise _lacks(trt, "the STRICT_NANS flag", "Drop the option, or use a later release.")
    if options.optimization_level is not None and not hasattr(config, "builder_optimization_level"):
        raise _lacks(trt, "optimisation levels", "Drop the option, or use 8.6 or later.")
    if "refused_tactics" in options.given and not hasattr(config, "algorithm_selector"):
        raise _lacks(trt, "an algorithm selector", "Drop refused_tactics.")
    for name in options.given.get("parser_flags", ()):
        known = list(known_parser_flags(trt))
        if name not in known:
            remedy = f"Choose from {known}." if known else "Drop it, or use 8.6 or later."
            raise _lacks(trt, f"the parser flag {name!r}", remedy)
    if options.timing_cache and not hasattr(config, "create_timing_cache") and not is_rtx(trt):
        raise _lacks(trt, "timing caches", "Drop the option, or use 8.0 or later.")
    known = list(capabilities(trt))
    for wanted in (x for x in wanted_capabilities(options.given) if x not in known):
        others = f"Choose from {known}." if known else "Drop the option, or use TensorRT-RTX."
        raise _lacks(trt, f"a builder for the compute capability {wanted}", others)
    if "contexts" in options.given and not hasattr(trt.ICudaEngine, "num_io_tensors"):
        raise BisectError(f"Several contexts cannot be run on {product(trt)}. Use 8.5 or later.")
    names = options.tactic_sources
    return {
        "product": "tensorrt_rtx" if is_rtx(trt) else "tensorrt",
        "narrows_int64": is_legacy(trt),
        **{name: bool(getattr(options, name)) for name in _PRECISION_ALTERNATIVES},
        "fp32_nodes": list(options.fp32_nodes),
        "tf32": options.tf32 is not False,
        # So that what 11 has built is not built weakly typed again on 10.
        "strongly_typed": bool(options.strongly_typed) or (not is_rtx(trt) and major(trt) >= 11),
        "strict_nans": options.strict_nans,
        "workspace": options.workspace,
        "optimization_level": options.optimization_level,
        "tactic_sources": None if names is None else _tactic_sources(trt, names, config),
        "plugins": list(map(plugin_name, options.plugins)),
        "has_hook": options.configure is not None,
        **options.given,
    }


def alternatives(trt: Any, options: Options, config: Any) -> List[Dict[str, Any]]:
    others: List[Dict[str, Any]] = []
    if hasattr(trt.BuilderFlag, "STRICT_NANS") and not options.strict_nans:
        others.append({"strict_nans": True})
    if hasattr(config, "builder_optimization_level"):
        now = config.builder_optimization_level
        others += [{"optimization_level": level} for level in (2, 0) if level != now]
    if hasattr(config, "get_tactic_sources") and config.get_tactic_sources():
        others.append({"tactic_sources": ()})
    if options.tf32 is not False and hasattr(trt.BuilderFlag, "TF32"):
        others.append({"tf32": False})
    # The rest would not build without their flag.
    is_free = options.given.keys().isdisjoint(("precision_constraints", "dla_core"))
    if (options.fp16 or options.bf16) and is_free:
        others.append({"fp16": False, "bf16": False, "fp32_nodes": ()})
    return others


def _is_always_typed(trt: Any) -> bool:
    return is_rtx(trt) or major(trt) >= 11


def _tactic_sources(trt: Any, names: Sequence[str], config: Any) -> Dict[str, bool]:
    """Say of each source whether it is on. They are tried on `config`, which must be new."""
    if not hasattr(trt, "TacticSource"):
        raise _lacks(trt, "tactic sources", "Drop the option, or use 7.2 or later.")
    known = trt.TacticSource.__members__
    relative = bool(names) and all(name.startswith(("+", "-")) for name in names)
    mask = config.get_tactic_sources() if relative else 0
    for name in names:
        plain = name.strip().lstrip("+-").upper().replace("CUBLASLT", "CUBLAS_LT")
        if plain not in known:
            raise _lacks(trt, f"the tactic source {name!r}", f"Choose from {list(known)}.")
        bit = 1 << int(known[plain])
        mask = mask & ~bit if name.startswith("-") else mask | bit
    # The call also returns False when nothing changes, so read the setting back.
    config.set_tactic_sources(mask)
    if config.get_tactic_sources() != mask:
        raise _lacks(trt, f"the tactic sources {names}", "Drop the option.")
    return {name: bool(mask >> int(bit) & 1) for name, bit in known.items()}


def _lacks(trt: Any, feature: str, alternative: str) -> BisectError:
    return BisectError(f"{product(trt)} does not have {feature}. {alternative}")
