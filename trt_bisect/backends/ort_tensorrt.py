"""What ONNX Runtime's TensorRT provider needs beyond the others."""

import json
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from trt_bisect.backends.base import Arithmetic
from trt_bisect.errors import BisectError
from trt_bisect.tensors import Profile

PROVIDER = "TensorrtExecutionProvider"
# With a profile, it wants one for the inputs of each of its partitions too.
WANTS_MORE_PROFILES = "no associated shape profiles"
_SHAPES = tuple(f"trt_profile_{end}_shapes" for end in ("min", "opt", "max"))
# These would write to the user's folders, or give an edited model another one's engine.
_LEFT_OUT = re.compile(r"trt_(engine_cache_enable|timing_cache_enable|dump_\w+|cuda_graph_enable)")
_MOST_NAMED = 10


def is_on(options: Mapping[str, Any], kind: str) -> bool:
    return str(options.get(f"trt_{kind}_enable")).lower() in ("true", "1")


def arithmetic(options: Mapping[str, Any]) -> Arithmetic:
    if is_on(options, "fp16"):
        return "fp16+bf16" if is_on(options, "bf16") else "fp16"
    return "bf16" if is_on(options, "bf16") else "tf32"


def profiles_in(options: Mapping[str, Any]) -> list[Profile]:
    """An input that is named again starts a further profile."""
    ends: dict[str, list[list[tuple[int, ...]]]] = defaultdict(lambda: [[], [], []])
    try:
        for end, key in enumerate(_SHAPES):
            for entry in filter(None, str(options.get(key, "")).split(",")):
                name, sizes = entry.strip().split(":")
                ends[name][end].append(tuple(map(int, sizes.split("x"))))
        by_name = [list(zip(*each, strict=True)) for each in ends.values()]
        return [dict(zip(ends, each, strict=True)) for each in zip(*by_name, strict=True)]
    except ValueError:
        raise BisectError(
            f"Give all of {', '.join(_SHAPES)}, each as 'x:1x3x8x8,y:1x4' for the same inputs."
        ) from None


def provider_options(options: Mapping[str, Any], profiles: Sequence[Profile]) -> dict[str, Any]:
    """The user's, with a subgraph's profiles in the place of the whole model's."""
    result = {k: x for k, x in options.items() if k not in _SHAPES and not _LEFT_OUT.fullmatch(k)}
    entries = [(name, bounds) for profile in profiles for name, bounds in profile.items()]
    if entries and can_take(profiles):
        for end, key in enumerate(_SHAPES):
            result[key] = ",".join(f"{n}:{'x'.join(map(str, x[end]))}" for n, x in entries)
    return result


def can_take(profiles: Sequence[Profile]) -> bool:
    """Its notation has no quotes, and no way to write a scalar."""
    return all(x[0] and not {":", ","} & set(n) for each in profiles for n, x in each.items())


def given_to_others(trace: Path) -> Iterator[str]:
    """A sentence for each other provider that ran a node, by a session's profiling trace."""
    nodes: dict[str, dict[str, None]] = defaultdict(dict)
    for event in json.loads(trace.read_bytes(), strict=False):
        facts = event.get("args") or {}
        if facts.get("provider") and not facts["op_name"].startswith("Memcpy"):
            name = event["name"].removesuffix("_kernel_time")
            nodes[facts["provider"]][f"'{name}' ({facts['op_name']})"] = None
    share = "part of the model" if nodes.pop(PROVIDER, None) else "none of the model"
    for provider, names in nodes.items():
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        listed = ", ".join(list(names)[:_MOST_NAMED]) + more
        yield f"TensorRT ran {share}. ONNX Runtime gave {listed} to {provider}."
