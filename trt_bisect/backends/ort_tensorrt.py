"""What ONNX Runtime's TensorRT and TensorRT-RTX providers need beyond the others."""

import functools
import importlib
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
RTX_PROVIDER = "NvTensorRTRTXExecutionProvider"
# What the names of each one's options begin with.
_PREFIXES = {PROVIDER: "trt", RTX_PROVIDER: "nv"}
# With a profile, it wants one for the inputs of each of its partitions too.
WANTS_MORE_PROFILES = "no associated shape profiles"
# These would write to the user's folders, or give an edited model another one's engine.
_LEFT_OUT = re.compile(
    r"trt_(engine_cache_enable|timing_cache_enable|dump_\w+|cuda_graph_enable)"
    r"|nv_(runtime_cache_path|dump_\w+|enable_profiling|profiling_output_file)|enable_cuda_graph"
)
_MOST_NAMED = 10


@functools.cache
def register_rtx() -> None:
    """Load the TensorRT-RTX provider, which is a library of its own, into ONNX Runtime."""
    import onnxruntime

    try:
        package = importlib.import_module("onnxruntime_ep_nv_tensorrt_rtx")
    except ImportError as error:
        raise BisectError(
            f"The TensorRT-RTX provider cannot be imported ({error}). "
            "Run `pip install onnxruntime-ep-nv-tensorrt-rtx`."
        ) from None
    try:
        onnxruntime.register_execution_provider_library(RTX_PROVIDER, package.get_library_path())
    except Exception as error:
        raise BisectError(
            f"ONNX Runtime cannot load the TensorRT-RTX provider: {error}. It needs ONNX Runtime "
            "1.24 or later and an NVIDIA driver. With no GPU, tb.TensorRT() can still build."
        ) from None


def add_by_device(session_options: Any, provider: str, options: Mapping[str, Any]) -> None:
    """Choose a registered provider through its device, which is how ONNX Runtime offers it."""
    import onnxruntime

    given = {key: str(value) for key, value in options.items()}
    number = int(given.pop("device_id"))
    devices = [each for each in onnxruntime.get_ep_devices() if each.ep_name == provider]
    if number not in range(len(devices)):
        raise BisectError(f"{provider} has no device {number}, since it finds {len(devices)}")
    session_options.add_provider_for_devices([devices[number]], given)


def is_on(options: Mapping[str, Any], kind: str) -> bool:
    return str(options.get(f"trt_{kind}_enable")).lower() in ("true", "1")


def arithmetic(options: Mapping[str, Any]) -> Arithmetic:
    if is_on(options, "fp16"):
        return "fp16+bf16" if is_on(options, "bf16") else "fp16"
    return "bf16" if is_on(options, "bf16") else "tf32"


def _shape_keys(provider: str) -> list[str]:
    return [f"{_PREFIXES[provider]}_profile_{end}_shapes" for end in ("min", "opt", "max")]


def profiles_in(options: Mapping[str, Any], provider: str = PROVIDER) -> list[Profile]:
    """An input that is named again starts a further profile."""
    ends: dict[str, list[list[tuple[int, ...]]]] = defaultdict(lambda: [[], [], []])
    keys = _shape_keys(provider)
    try:
        for end, key in enumerate(keys):
            for entry in filter(None, str(options.get(key, "")).split(",")):
                name, sizes = entry.strip().split(":")
                ends[name][end].append(tuple(map(int, sizes.split("x"))))
        by_name = [list(zip(*each, strict=True)) for each in ends.values()]
        return [dict(zip(ends, each, strict=True)) for each in zip(*by_name, strict=True)]
    except ValueError:
        raise BisectError(
            f"Give all of {', '.join(keys)}, each as 'x:1x3x8x8,y:1x4' for the same inputs."
        ) from None


def provider_options(
    options: Mapping[str, Any], profiles: Sequence[Profile], provider: str = PROVIDER
) -> dict[str, Any]:
    """The user's, with a subgraph's profiles in the place of the whole model's."""
    keys = _shape_keys(provider)
    result = {k: x for k, x in options.items() if k not in keys and not _LEFT_OUT.fullmatch(k)}
    entries = [(name, bounds) for profile in profiles for name, bounds in profile.items()]
    if entries and can_take(profiles, provider):
        for end, key in enumerate(keys):
            result[key] = ",".join(f"{n}:{'x'.join(map(str, x[end]))}" for n, x in entries)
    return result


def can_take(profiles: Sequence[Profile], provider: str) -> bool:
    """Say whether the provider can be given these profiles.

    The notation has no quotes, and no way to write a scalar. TensorRT-RTX's provider does not
    choose among several by itself.
    """
    if provider == RTX_PROVIDER and len(profiles) > 1:
        return False
    return all(x[0] and not {":", ","} & set(n) for each in profiles for n, x in each.items())


def given_to_others(trace: Path, own: str = PROVIDER) -> Iterator[str]:
    """A sentence for each other provider that ran a node, by a session's profiling trace."""
    nodes: dict[str, dict[str, None]] = defaultdict(dict)
    for event in json.loads(trace.read_bytes(), strict=False):
        facts = event.get("args") or {}
        if facts.get("provider") and not facts["op_name"].startswith("Memcpy"):
            name = event["name"].removesuffix("_kernel_time")
            nodes[facts["provider"]][f"'{name}' ({facts['op_name']})"] = None
    share = "part of the model" if nodes.pop(own, None) else "none of the model"
    for provider, names in nodes.items():
        more = f" and {len(names) - _MOST_NAMED} more" if len(names) > _MOST_NAMED else ""
        listed = ", ".join(list(names)[:_MOST_NAMED]) + more
        yield f"TensorRT ran {share}. ONNX Runtime gave {listed} to {provider}."
