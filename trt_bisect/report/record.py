"""What a saved reproducer says of itself, besides its model and arrays."""

import platform
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from trt_bisect.backends.earlier import Step
from trt_bisect.tensors import Shape

# For a fault that was found on another kind of target.
DEFAULT_SETTINGS: Mapping[str, Any] = {
    "product": "tensorrt",
    "tf32": True,
    **dict.fromkeys(("narrows_int64", "fp16", "bf16", "int8", "strongly_typed", "has_hook"), False),
    **dict.fromkeys(("workspace", "optimization_level", "tactic_sources")),
    **dict.fromkeys(("fp32_nodes", "plugins"), ()),
}


@dataclass(frozen=True)
class Record:
    """Its fields are keys of reproducer.json."""

    verdict: str
    summary: str
    details: Sequence[Sequence[str]]
    """Labels and paragraphs."""
    culprit: Mapping[str, str] | None
    phase: str | None
    """For a failure, whether it comes while parsing, building or running."""
    timeout: float | None
    """For a time-out, the limit in seconds."""
    target: str
    reference: str
    environment: Mapping[str, str]
    settings: Mapping[str, Any]
    active_profile: int
    extents: Mapping[str, Shape]
    """For each input in the profile, the shape or the values that it has."""
    kept: Sequence[str] | None
    """For a neutral reproducer, what is still original."""
    versions: Sequence[Sequence[str]] = ()
    """The rows of the table that `versions` made. It is saved only if there is one."""
    earlier_calls: int = 0
    """How many calls must come first. They are in earlier_0.npz and so on."""
    earlier_steps: Sequence[Step] = ()
    """How those were made from the inputs, if they were."""


def this_system() -> dict[str, str]:
    try:
        name = platform.freedesktop_os_release()["PRETTY_NAME"]
    except OSError:
        name = f"{platform.system()} {platform.release()}"
    return {"os": f"{name} ({platform.machine()})", "python": platform.python_version()}
