"""Parse a model and set the builder up. The library and its saved scripts both build through this.

`settings` are those of reproducer.json. One that this TensorRT lacks is passed over, so that a
script runs on other releases. The library has refused it by then.
"""

from pathlib import Path
from typing import Any, Callable, Dict, List, Optional, Sequence

from trt_bisect.errors import BisectError
from trt_bisect.portable.cuda import driver_major
from trt_bisect.portable.folders import working_in
from trt_bisect.portable.network import keep_in_fp32, set_precisions
from trt_bisect.portable.releases import has_constraints, is_legacy, is_rtx, set_workspace
from trt_bisect.portable.tactics import refuse_tactics

PRECISION_FLAGS = ("fp16", "bf16", "int8")


def has_flag(trt: Any, name: str) -> bool:
    """Say whether a precision flag works. Some TensorRT-RTX releases list one but ignore it."""
    return not is_rtx(trt) and hasattr(trt.BuilderFlag, name.upper())


def capabilities(trt: Any) -> Dict[str, Any]:
    """Give the GPUs that it can build for from any machine, by names such as "8.9"."""
    members = trt.ComputeCapability.__members__ if hasattr(trt, "ComputeCapability") else {}
    return {f"{name[2:-1]}.{name[-1]}": x for name, x in members.items() if name.startswith("SM")}


def wanted_capabilities(settings: Dict[str, Any]) -> List[str]:
    return [name for name in settings.get("compute_capability", "").split(",") if name]


def create_builder(trt: Any, logger: Any, cause: Callable[[], str]) -> Any:
    """Make a builder, or raise with the `cause` that TensorRT has logged by then."""
    try:
        return trt.Builder(logger)
    except TypeError as error:
        if "returned nullptr" not in str(error):
            raise
        raise BisectError(why_no_builder(trt, cause(), driver_major())) from None


def why_no_builder(trt: Any, cause: str, cuda: Optional[int]) -> str:
    """Word a builder's failure to start, on a driver for that major release of CUDA."""
    package = "tensorrt-rtx" if is_rtx(trt) else "tensorrt"
    fitting = (
        f" The driver runs only a TensorRT for CUDA {cuda} or earlier, such as the package "
        f"{package}-cu{cuda}. Plain {package} is for the newest CUDA."
    )
    return (
        f"TensorRT could not start: {cause.rstrip('.')}. Check that the GPU has free memory, and "
        f"that TensorRT's libraries, its bindings and the driver fit.{fitting if cuda else ''}"
    )


def create_network(trt: Any, builder: Any, settings: Dict[str, Any]) -> Any:
    flags, wanted = trt.NetworkDefinitionCreationFlag, 0
    if is_legacy(trt):
        wanted |= 1 << int(flags.EXPLICIT_BATCH)
    # Without precision flags, every network is strongly typed.
    if settings["strongly_typed"] and has_flag(trt, "fp16") and hasattr(flags, "STRONGLY_TYPED"):
        wanted |= 1 << int(flags.STRONGLY_TYPED)
    return builder.create_network(wanted)


def create_parser(trt: Any, network: Any, logger: Any, settings: Dict[str, Any]) -> Any:
    parser = trt.OnnxParser(network, logger)
    for name, is_on in settings.get("parser_flags", {}).items():
        if name in known_parser_flags(trt):
            (parser.set_flag if is_on else parser.clear_flag)(known_parser_flags(trt)[name])
    return parser


def known_parser_flags(trt: Any) -> Dict[str, Any]:
    """Give this TensorRT's parser flags by name. There are none before 8.6."""
    return dict(trt.OnnxParserFlag.__members__) if hasattr(trt, "OnnxParserFlag") else {}


def parse_model(trt: Any, parser: Any, model: bytes, path: Optional[str]) -> bool:
    """Parse a model whose external weights lie beside `path`. TensorRT 7.1 takes no path."""
    if not path or (is_legacy(trt) and trt.__version__.startswith("7.1")):
        return bool(parser.parse(model))
    # On Windows the parser finds no weights by a path with letters outside ASCII.
    with working_in(str(Path(path).parent)):
        return bool(parser.parse(model, Path(path).name))


def ranged_inputs(network: Any) -> Dict[str, bool]:
    """Name the inputs that a profile must give, and say of each whether it gives the values."""
    inputs = map(network.get_input, range(network.num_inputs))
    return {
        x.name: bool(x.is_shape_tensor) for x in inputs if x.is_shape_tensor or -1 in tuple(x.shape)
    }


def create_config(
    trt: Any,
    builder: Any,
    network: Any,
    settings: Dict[str, Any],
    fp32_tensors: Dict[str, List[str]],
) -> Any:
    """Apply all the settings but the INT8 ranges, which must come last."""
    config = builder.create_builder_config()
    set_flags(trt, config, settings)
    # A script may run on a release that lacks the flags for which the types were chosen.
    if has_flag(trt, "fp16") or not any(settings[name] for name in PRECISION_FLAGS):
        set_precisions(trt, network, config, settings)
        if settings["fp32_nodes"] and has_constraints(trt):
            keep_in_fp32(trt, settings["fp32_nodes"], fp32_tensors, network, config)
    refuse_tactics(trt, config, settings)
    return config


def set_flags(trt: Any, config: Any, settings: Dict[str, Any]) -> None:
    """Apply the settings that need no network."""
    for name in PRECISION_FLAGS:
        if settings[name] and has_flag(trt, name):
            config.set_flag(getattr(trt.BuilderFlag, name.upper()))
    if not settings["tf32"] and hasattr(trt.BuilderFlag, "TF32"):  # It is set by default.
        config.clear_flag(trt.BuilderFlag.TF32)
    if settings.get("strict_nans") and hasattr(trt.BuilderFlag, "STRICT_NANS"):
        config.set_flag(trt.BuilderFlag.STRICT_NANS)
    set_workspace(trt, config, settings["workspace"])
    if settings["optimization_level"] is not None and hasattr(config, "builder_optimization_level"):
        config.builder_optimization_level = settings["optimization_level"]
    known = capabilities(trt)
    chosen = [known[name] for name in wanted_capabilities(settings) if name in known]
    if chosen:
        config.num_compute_capabilities = len(chosen)
        for index, each in enumerate(chosen):
            config.set_compute_capability(each, index)
    wanted = settings["tactic_sources"]
    if wanted is not None and hasattr(trt, "TacticSource"):
        sources = trt.TacticSource.__members__.items()
        config.set_tactic_sources(sum(1 << int(bit) for name, bit in sources if wanted.get(name)))


def start_timings(trt: Any, config: Any, settings: Dict[str, Any], given: bytes) -> Any:
    """Give the build a timing cache that starts from those bytes, and return it.

    None where there is no such thing, or its entries would get past the refusal of a tactic.
    """
    if is_rtx(trt) or not hasattr(config, "create_timing_cache") or "refused_tactics" in settings:
        return None
    cache = config.create_timing_cache(given)
    is_read = cache is not None and not (given and _is_lost(config, cache, given))
    if not is_read or not config.set_timing_cache(cache, False):
        raise BisectError(
            "The timing cache is damaged, or is from another GPU or another TensorRT. "
            "Give the one that your build uses on this machine, or drop the option."
        )
    return cache


def _is_lost(config: Any, cache: Any, given: bytes) -> bool:
    """Say whether TensorRT has made an empty cache of those bytes.

    Its log does not tell: 8.5 says that it will not use even a cache of its own, but keeps it.
    """
    empty = len(bytes(config.create_timing_cache(b"").serialize()))
    return len(bytes(cache.serialize())) == empty != len(given)


def add_profiles(
    trt: Any,
    builder: Any,
    network: Any,
    config: Any,
    profiles: Sequence[Dict[str, Any]],
    settings: Dict[str, Any],
) -> List[Any]:
    """Add each profile, given as the min, opt and max of every ranged input, and return them."""
    ranged, added = ranged_inputs(network), []
    if is_legacy(trt):  # There, no two contexts may use one profile at once.
        profiles = list(profiles) * settings.get("contexts", 1)
    # TensorRT 8 wants a profile, even an empty one, for shapes that depend on the data.
    for bounds in profiles if ranged or (is_legacy(trt) and _has_runtime_shapes(network)) else ():
        profile = builder.create_optimization_profile()
        for name, by_value in ranged.items():
            if by_value:
                _set_values(profile, name, bounds[name])
            else:
                profile.set_shape(name, *map(tuple, bounds[name]))
        config.add_optimization_profile(profile)
        added.append(profile)
    return added


def _set_values(profile: Any, name: str, bounds: Sequence[Sequence[int]]) -> None:
    try:
        profile.set_shape_input(name, *map(list, bounds))
    except TypeError:  # That is no failure of the builder, and no node's fault.
        raise BisectError(
            f"The values of '{name}' set a shape, and are too large for this TensorRT's profiles, "
            "which hold INT32 up to 10.10. Give smaller values, or make them a constant."
        ) from None


def _has_runtime_shapes(network: Any) -> bool:
    tensors = (layer.get_output(slot) for layer in network for slot in range(layer.num_outputs))
    return any("-1" in str(tensor.shape) for tensor in tensors if tensor is not None)
