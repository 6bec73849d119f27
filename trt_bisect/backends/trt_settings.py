"""The settings that users give to `tb.TensorRT`, checked without TensorRT itself."""

import logging
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, fields
from pathlib import Path
from typing import Any, Literal

from trt_bisect.errors import BisectError

logger = logging.getLogger(__name__)

UNITS = {"B": 1, "K": 2**10, "M": 2**20, "G": 2**30}
_TERABYTE = 2**40


@dataclass(frozen=True, kw_only=True, repr=False)
class Settings:
    fp16: bool = False
    bf16: bool = False
    int8: bool = False
    fp32_nodes: Sequence[str] = ()
    tf32: bool | None = None
    strongly_typed: bool | None = None
    strict_nans: bool = False
    workspace: float | str | None = None
    optimization_level: int | None = None
    tactic_sources: Sequence[str] | None = None
    plugins: Sequence[str | os.PathLike[str] | Callable[[], object]] = ()
    device: int | Sequence[int] | Literal["all"] = 0
    configure: Callable[[Any, Any, Any], object] | None = None
    engine: str | os.PathLike[str] | None = None
    engine_host_code_allowed: bool = False
    verbose: bool = False

    def __post_init__(self) -> None:
        if isinstance(self.tactic_sources, str):
            object.__setattr__(self, "tactic_sources", self.tactic_sources.split(","))
        names = [self.fp32_nodes] if isinstance(self.fp32_nodes, str) else self.fp32_nodes
        object.__setattr__(self, "fp32_nodes", tuple(names))
        if self.fp32_nodes and not (self.fp16 or self.bf16 or self.int8):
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
        if self.configure is not None and not callable(self.configure):
            raise BisectError("configure must be a function of (builder, network, config).")
        if self.engine_host_code_allowed and self.engine is None:
            raise BisectError("engine_host_code_allowed is for a built engine. Give engine too.")
        if self.strongly_typed and (self.fp16 or self.bf16 or self.int8):
            raise BisectError(
                "A strongly typed network takes its types from the model. "
                "Drop strongly_typed, or drop fp16, bf16 and int8."
            )

    def _settings(self) -> list[str]:
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        if any(map(callable, self.plugins)):
            given["plugins"] = list(map(plugin_name, self.plugins))
        return [
            f"{each.name}={'...' if callable(given[each.name]) else repr(given[each.name])}"
            for each in fields(self)
            if given[each.name] != each.default
        ]


def plugin_name(plugin: str | os.PathLike[str] | Callable[[], object]) -> str:
    """With no folder."""
    return getattr(plugin, "__name__", "function") if callable(plugin) else Path(plugin).name


def workspace_bytes(size: float | str) -> int:
    found = re.fullmatch(r"(\d+(?:\.\d*)?)\s*(?:([KMG])(?:I?B)?|(B))?", str(size).strip().upper())
    if not found:
        raise BisectError(f"The workspace {size!r} is not a size. Give MiB, or text such as '20G'.")
    return int(float(found[1]) * UNITS[found[2] or found[3] or "M"])
