"""TensorRT 8.5 to 11 and TensorRT-RTX: the options that users give."""

import logging
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, fields
from typing import TYPE_CHECKING, Any, Literal

from trt_bisect.backends.base import Backend, Capabilities, EnterPhase, Job, Run
from trt_bisect.errors import BisectError

if TYPE_CHECKING:
    from trt_bisect.backends.trt_library import Library

logger = logging.getLogger(__name__)

_TERABYTE = 2**40
# A worker serves one backend, and TensorRT keeps one logger for the life of the process.
_library: "Library"


@dataclass(frozen=True, kw_only=True, repr=False)
class TensorRT(Backend):
    """The installed TensorRT, with its own defaults for every option that is not given.

    An option that the installed version lacks raises BisectError.

    Args:
        fp16, bf16, int8: Set the builder flag of that name.
        fp32_nodes: Names of nodes to keep in FP32 in spite of those flags.
        tf32: False clears the TF32 flag.
        strongly_typed: Take every type from the model.
        workspace: The workspace limit in MiB, or text with a unit such as "20G".
        optimization_level: The builder optimisation level, 0 to 5.
        tactic_sources: Names such as "CUBLAS". With "+" or "-" they change the default set.
        plugins: Paths of plugin libraries to load.
        device: The GPU's number. With a list of them, or "all", builds are spread over them.
        configure: Called as `configure(builder, network, config)` just before each build.
        engine: The path of a built engine to check. It is compared, but cannot be bisected.
        verbose: Keep TensorRT's verbose messages in the log too.
    """

    fp16: bool = False
    bf16: bool = False
    int8: bool = False
    fp32_nodes: Sequence[str] = ()
    tf32: bool | None = None
    strongly_typed: bool | None = None
    workspace: float | str | None = None
    optimization_level: int | None = None
    tactic_sources: Sequence[str] | None = None
    plugins: Sequence[str | os.PathLike[str]] = ()
    device: int | Sequence[int] | Literal["all"] = 0
    configure: Callable[[Any, Any, Any], object] | None = None
    engine: str | os.PathLike[str] | None = None
    verbose: bool = False

    def __post_init__(self) -> None:
        from trt_bisect.backends.trt_options import workspace_bytes

        if isinstance(self.tactic_sources, str):
            object.__setattr__(self, "tactic_sources", self.tactic_sources.split(","))
        names = [self.fp32_nodes] if isinstance(self.fp32_nodes, str) else self.fp32_nodes
        object.__setattr__(self, "fp32_nodes", tuple(names))
        if self.fp32_nodes and not (self.fp16 or self.bf16 or self.int8):
            raise BisectError("fp32_nodes has no effect without fp16, bf16 or int8. Drop it.")
        if isinstance(self.plugins, str | os.PathLike):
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
        if self.strongly_typed and (self.fp16 or self.bf16 or self.int8):
            raise BisectError(
                "A strongly typed network takes its types from the model. "
                "Drop strongly_typed, or drop fp16, bf16 and int8."
            )

    def __repr__(self) -> str:
        return f"TensorRT({', '.join(self._settings())})"

    def _settings(self) -> list[str]:
        given = {each.name: getattr(self, each.name) for each in fields(self)}
        return [
            f"{each.name}={'...' if callable(given[each.name]) else repr(given[each.name])}"
            for each in fields(self)
            if given[each.name] != each.default
        ]

    def _functions(self) -> list[object]:
        return [self.configure] if self.configure else []

    def _start(self, worker: int) -> Capabilities:
        from trt_bisect.backends.trt_library import Library

        global _library
        _library = Library(self, worker)
        return _library.capabilities()

    def _build(self, job: Job, enter: EnterPhase) -> Run | None:
        return _library.build(self, job, enter)


def from_settings(settings: Mapping[str, Any]) -> TensorRT:
    """The target of a saved reproducer. A folder may come from anyone, so it loads no code."""
    try:
        if settings["plugins"] or settings["has_hook"]:
            raise BisectError(
                "This reproducer was built with plugins or a configure hook, which are not saved. "
                "Give the target yourself."
            )
        sources, workspace = settings["tactic_sources"], settings["workspace"]
        return TensorRT(
            **{name: settings[name] for name in ("fp16", "bf16", "int8", "fp32_nodes")},
            tf32=None if settings["tf32"] else False,
            strongly_typed=settings["strongly_typed"] or None,
            workspace=None if workspace is None else f"{workspace}B",
            optimization_level=settings["optimization_level"],
            tactic_sources=None
            if sources is None
            else [n for n, is_on in sources.items() if is_on],
        )
    except (KeyError, TypeError, AttributeError):
        raise BisectError("The saved settings are damaged. Give the target yourself.") from None
