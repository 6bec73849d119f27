"""The settings that users give to `tb.TensorRT`, checked without TensorRT itself."""

import logging
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal, TypeAlias

import oslex

from trt_bisect.backends.base import Arithmetic
from trt_bisect.errors import BisectError
from trt_bisect.loading.calibration import Calibration
from trt_bisect.portable.layouts import LAYOUTS, PLAIN_LAYOUTS
from trt_bisect.portable.network import layout_name
from trt_bisect.portable.options import Options
from trt_bisect.portable.plugins import plugin_name
from trt_bisect.portable.setup import PRECISION_FLAGS

logger = logging.getLogger(__name__)

UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_TERABYTE = 2**40
_TACTIC = re.compile(r"0[xX][0-9a-fA-F]{1,16}")
_PARSER_FLAG = re.compile(r"[+-]?[A-Za-z]\w*", re.ASCII)
TYPES = ("fp32", "fp16", "bf16", "int8", "int32", "int64", "uint8", "bool")
Command: TypeAlias = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]
Formats: TypeAlias = Sequence[str] | Mapping[str, str] | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Settings:
    fp16: bool = False
    bf16: bool | Literal["auto"] = False
    int8: bool = False
    fp32_nodes: Sequence[str] = ()
    tf32: bool | None = None
    strongly_typed: bool | None = None
    strict_nans: bool = False
    workspace: float | str | None = None
    optimization_level: int | None = None
    tactic_sources: Sequence[str] | None = None
    refused_tactics: Sequence[str] = ()
    parser_flags: Sequence[str] = ()
    plugins: Sequence[str | os.PathLike[str] | Callable[[], object]] = ()
    device: int | Sequence[int] | Literal["all"] = 0
    configure: Callable[[Any, Any, Any], object] | None = None
    engine: str | os.PathLike[str] | None = None
    engine_host_code_allowed: bool = False
    verbose: bool = False
    calibration_cache: str | os.PathLike[str] | None = None
    calibration_data: Any = None
    precision_constraints: Literal["prefer", "obey"] | None = None
    layer_precisions: Mapping[str, str] | None = None
    layer_output_types: Mapping[str, str] | None = None
    input_formats: Formats = None
    output_formats: Formats = None
    sparsity: bool = False
    dla_core: int | None = None
    gpu_fallback: bool = False
    timing_cache: str | os.PathLike[str] | None = None
    specialize: bool = True
    cuda_graph: bool = False
    contexts: int = 1
    compute_capability: str | float | Sequence[str | float] | None = None
    python: Command | None = None
    _scales: Calibration | Literal["dummy", "wanted"] | None = None
    """For INT8 with no Q/DQ nodes. It is settled once, for the whole model."""
    _only_builds: bool = False
    """Whether to run nothing, as if there were no GPU."""

    def __post_init__(self) -> None:
        if isinstance(self.tactic_sources, str):
            object.__setattr__(self, "tactic_sources", self.tactic_sources.split(","))
        names = [self.fp32_nodes] if isinstance(self.fp32_nodes, str) else self.fp32_nodes
        object.__setattr__(self, "fp32_nodes", tuple(names))
        object.__setattr__(self, "refused_tactics", _as_tactics(self.refused_tactics))
        object.__setattr__(self, "parser_flags", _as_parser_flags(self.parser_flags))
        if self.fp32_nodes and not any(map(self._may_use, PRECISION_FLAGS)):
            raise BisectError("fp32_nodes has no effect without fp16, bf16 or int8. Drop it.")
        if isinstance(self.plugins, str | os.PathLike) or callable(self.plugins):
            object.__setattr__(self, "plugins", [self.plugins])
        if self.workspace is not None and workspace_bytes(self.workspace) >= _TERABYTE:
            logger.warning(
                "The workspace is 1 TiB or more. A bare number is MiB; for bytes, add B."
            )
        if self.optimization_level not in (None, *range(6)):
            raise BisectError(f"optimization_level is {self.optimization_level!r}. Use 0 to 5.")
        numbers = self.device if isinstance(self.device, list | tuple | range) else [self.device]
        if self.device != "all" and not (
            numbers and all(isinstance(each, int) and each >= 0 for each in numbers)
        ):
            raise BisectError(
                f"device is {self.device!r}. Give a GPU's number, from 0, a list of them, or 'all'."
            )
        for name in ("specialize", "cuda_graph"):
            if getattr(self, name) not in (True, False):
                raise BisectError(f"{name} is {getattr(self, name)!r}. Give True or False.")
        if self.compute_capability is not None:
            object.__setattr__(self, "compute_capability", _as_capability(self.compute_capability))
        if self.compute_capability and self.engine:
            raise BisectError("A built engine has its compute capability already. Drop the option.")
        if type(self.contexts) is not int or self.contexts < 1:
            raise BisectError(f"contexts is {self.contexts!r}. Give a whole number, from 1.")
        if not isinstance(self.timing_cache, str | os.PathLike | None) or self.timing_cache == "":
            raise BisectError(
                f"timing_cache is {self.timing_cache!r}. Give a file's path, or None."
            )
        if self.configure is not None and not callable(self.configure):
            raise BisectError("configure must be a function of (builder, network, config).")
        if self.engine_host_code_allowed and self.engine is None:
            raise BisectError("engine_host_code_allowed is for a built engine. Give engine too.")
        if self.strongly_typed and (self.fp16 or self.bf16 or self.int8):
            raise BisectError(
                "A strongly typed network takes its types from the model. "
                "Drop strongly_typed, or drop fp16, bf16 and int8."
            )
        for name in ("input_formats", "output_formats"):
            if isinstance(text := getattr(self, name), str):
                object.__setattr__(self, name, text.split(","))
        self._check_precisions()
        if self.python is not None:
            as_command(self.python)
            if self.configure or any(map(callable, self.plugins)):
                raise BisectError(
                    "A function cannot be sent to another Python. Drop configure, and give each "
                    "plugin as the path of a library or a .py file on that machine."
                )

    def _check_precisions(self) -> None:
        calibration = (self.calibration_cache, self.calibration_data)
        if not self.int8 and any(each is not None for each in calibration):
            raise BisectError("A calibration has no effect without int8. Give int8 too.")
        if self.precision_constraints not in (None, "prefer", "obey"):
            raise BisectError("precision_constraints must be 'prefer', 'obey' or None.")
        for layers in filter(None, (self.layer_precisions, self.layer_output_types)):
            if not isinstance(layers, Mapping):
                raise BisectError("Give layer precisions and types as a dict: {'name': 'fp32'}.")
            if not self.precision_constraints:
                raise BisectError(
                    "Layer precisions and types have no effect without precision constraints. "
                    "Give those as 'prefer' or 'obey', or drop the layers."
                )
            for kind in (kind for each in layers.values() for kind in str(each).split("+")):
                _check_word("type", kind, TYPES)
                if kind in PRECISION_FLAGS and not self._may_use(kind):
                    raise BisectError(f"A layer is to be {kind}, so give {kind} too.")
        for formats in filter(None, (self.input_formats, self.output_formats)):
            for text in formats.values() if isinstance(formats, Mapping) else formats:
                kind, _, layouts = str(text).partition(":")
                _check_word("type", kind or "fp32", TYPES)
                for word in layouts.split("+"):
                    known = [each.lower() for each in (*PLAIN_LAYOUTS, *LAYOUTS)]
                    _check_word("format", layout_name(word).lower(), known)

    def _may_use(self, precision: str) -> bool:
        """Say whether that precision's flag is given, or comes with DLA, which has no FP32."""
        needs_fp16 = self.dla_core is not None and not (self.int8 or self.strongly_typed)
        return bool(getattr(self, precision) or (precision == "fp16" and needs_fp16))

    def _needs_model(self) -> bool:
        formats = (self.input_formats, self.output_formats)
        layers = (self.fp32_nodes, self.layer_precisions, self.layer_output_types)
        return any((self.int8, *layers, *formats))

    def _formats(self) -> dict[str, str]:
        """Those that have been given their tensors' names."""
        named = (x for x in (self.input_formats, self.output_formats) if isinstance(x, Mapping))
        return {name: text for each in named for name, text in each.items()}

    def _settings(self) -> list[str]:
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        given |= {"_scales": None, "_only_builds": False}
        if self.calibration_data is not None:
            given["calibration_data"] = "..."
        if any(map(callable, self.plugins)):
            given["plugins"] = list(map(plugin_name, self.plugins))
        return [
            f"{each.name}={'...' if callable(given[each.name]) else repr(given[each.name])}"
            for each in fields(self)
            if given[each.name] != each.default
        ]


def as_command(python: Command) -> list[str]:
    """Give a command's words. Text that names no file is split as this system's shell would."""
    try:
        if isinstance(python, str) and not os.path.isfile(os.path.expanduser(python)):  # noqa: PTH111, PTH113
            python = oslex.split(python)
        first, *rest = map(str, [python] if isinstance(python, str | os.PathLike) else python)
    except (TypeError, ValueError):
        raise BisectError(
            f"python is {python!r}. Give the path of a Python, or a command that starts one, "
            "such as ['ssh', 'jetson', 'python3']."
        ) from None
    if Path(first).stem == "conda" and rest[:1] == ["run"]:
        rest.insert(1, "--no-capture-output")  # Or it passes no input on.
    return [os.path.expanduser(first), *rest]  # noqa: PTH111 - Path would drop a leading "./"


def as_options(settings: Settings) -> dict[str, Any]:
    """The fields of `Options`."""
    plain = {name: getattr(settings, name) for name in Options._fields if name != "given"}
    return plain | {
        "fp16": settings.fp16 or (settings._may_use("fp16") and "auto"),
        "workspace": None if settings.workspace is None else workspace_bytes(settings.workspace),
        "plugins": [x if callable(x) else os.fspath(x) for x in settings.plugins],
        "engine": settings.engine and os.fspath(settings.engine),
        "timing_cache": settings.timing_cache and os.fspath(settings.timing_cache),
        "given": only_if_given(settings),
    }


def only_if_given(options: Settings) -> dict[str, Any]:
    scales = options._scales
    given: dict[str, Any] = {
        "precision_constraints": options.precision_constraints,
        "layer_precisions": dict(options.layer_precisions or {}),
        "layer_output_types": dict(options.layer_output_types or {}),
        "io_formats": options._formats(),
        "refused_tactics": list(options.refused_tactics),
        "parser_flags": {x.lstrip("-"): not x.startswith("-") for x in options.parser_flags},
        "sparsity": bool(options.sparsity),
        "gpu_fallback": bool(options.gpu_fallback),
        "has_timing_cache": options.timing_cache is not None,
        "unspecialised": not options.specialize,
        "cuda_graph": bool(options.cuda_graph),
        "contexts": options.contexts > 1 and options.contexts,
        "compute_capability": options.compute_capability,
        "dummy_ranges": scales == "dummy",
    }
    given = {key: value for key, value in given.items() if value}
    if isinstance(scales, Calibration):
        given |= {"calibrator": scales.header, "scales": dict(scales.scales)}
    return given if options.dla_core is None else given | {"dla_core": options.dla_core}


def parser_flags_in(saved: Mapping[str, Any]) -> list[str]:
    """Give a reproducer's parser flags as the option takes them."""
    return [name if is_on else f"-{name}" for name, is_on in saved.get("parser_flags", {}).items()]


def arithmetic(options: Settings) -> Arithmetic:
    """TF32 is allowed even with its flag cleared: TensorRT-RTX uses it regardless."""
    ends = {text.partition(":")[0] for text in options._formats().values()}
    bf16 = options.bf16 or "bf16" in ends
    if options.fp16 or "fp16" in ends:
        return "fp16+bf16" if bf16 else "fp16"
    return "bf16" if bf16 else "tf32"


def _as_capability(given: object) -> str:
    """Read 7.5, "7.5", "75" or "sm_75" as "7.5", and several as "7.5,8.9"."""
    each = given if isinstance(given, list | tuple) else str(given).split(",")
    found = [re.fullmatch(r"(?:sm_?)?(\d{1,2}?)\.?(\d)", str(x).strip().lower()) for x in each]
    if not found or not all(found):
        raise BisectError(f"compute_capability is {given!r}. Give text such as '8.9'.")
    return ",".join(dict.fromkeys(f"{x[1]}.{x[2]}" for x in found if x))


def _as_tactics(given: Sequence[str] | None) -> tuple[str, ...]:
    tactics = (given,) if isinstance(given, str | int) else tuple(given or ())
    for each in tactics:
        if not (isinstance(each, str) and _TACTIC.fullmatch(each)):
            raise BisectError(
                f"The tactic {each!r} is not a TacticValue of the engine inspector. "
                "Give text such as '0x9f3c1a2b'."
            )
    return tactics


def _as_parser_flags(given: Sequence[str] | None) -> tuple[str, ...]:
    """Give each name in capitals, with "-" before one that is to be cleared."""
    names = given.split(",") if isinstance(given, str) else given or ()
    if not isinstance(names, list | tuple) or not all(
        isinstance(each, str) and _PARSER_FLAG.fullmatch(each.strip()) for each in names
    ):
        raise BisectError(
            f"parser_flags is {given!r}. Give a list of names from OnnxParserFlag, with '-' before "
            "one to clear, such as ['-NATIVE_INSTANCENORM']."
        )
    return tuple(each.strip().lstrip("+").upper() for each in names)


def _check_word(role: str, word: str, known: Sequence[str]) -> None:
    if word not in known:
        raise BisectError(f"The {role} {word!r} is not supported. Use one of {', '.join(known)}.")


def workspace_bytes(size: float | str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d*)?)\s*(?:([KMG])(?:I?B)?|(B))?", str(size).strip().upper())
    if not found:
        raise BisectError(f"The workspace {size!r} is not a size. Give MiB, or text such as '20G'.")
    return int(float(found[1]) * UNITS[found[2] or found[3] or "M"])
