"""Read what the user's own code produced, keeping its bytes as they are."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trt_bisect.errors import BisectError
from trt_bisect.graph.index import Graph
from trt_bisect.loading.arrays import as_array, read_arrays
from trt_bisect.loading.inputs import require_known
from trt_bisect.loading.model import read_file
from trt_bisect.tensors import Array

# C++ streams print these, which JSON does not allow. Strings are matched only to skip them.
_NON_FINITE = re.compile(r'"(?:[^"\\]|\\.)*"|(-?)(nan(?:\(ind\))?|inf(?:inity)?)', re.IGNORECASE)


@dataclass(frozen=True)
class Given:
    array: Array
    is_raw: bool = False
    """Bytes, with no type or shape of their own."""
    is_printed: bool = False
    """Read from text with six significant digits."""


def load_outputs(graph: Graph, source: Any, samples: int) -> list[dict[str, Given]]:
    if samples > 1:
        if not isinstance(source, list | tuple) or len(source) != samples:
            raise BisectError(f"There are {samples} samples. Give a list of as many outputs.")
        return [_load_one(graph, each) for each in source]
    if isinstance(source, list | tuple) and len(source) == 1:
        source = source[0]
    return [_load_one(graph, source)]


def _load_one(graph: Graph, source: Any) -> dict[str, Given]:
    if isinstance(source, str | os.PathLike):
        suffix = Path(source).suffix.lower()
        if suffix == ".json":
            source = _read_trtexec(Path(source))
        elif suffix == ".npz":
            source = read_arrays(Path(source), "outputs")
    if not isinstance(source, Mapping):
        listed = source if isinstance(source, list | tuple) else [source]
        if source is None or len(listed) != len(graph.outputs):
            raise BisectError(
                f"The model has the outputs {list(graph.outputs)}. "
                "Give a dict of arrays by name, or a list in that order."
            )
        source = dict(zip(graph.outputs, listed, strict=True))
    if not source:
        raise BisectError("No outputs were given. Give the arrays that your code produced.")
    for name in source:
        require_known(name, graph.outputs, "output")
    return {name: _given(name, value) for name, value in source.items()}


def _given(name: str, value: Any) -> Given:
    if isinstance(value, Given):
        return value
    if isinstance(value, str | os.PathLike):
        path = Path(value)
        is_numpy = path.suffix.lower() == ".npy"
        value = read_arrays(path, "output") if is_numpy else read_file(path, "output")
    if isinstance(value, bytes | bytearray | memoryview):
        return Given(np.frombuffer(bytes(value), np.uint8), is_raw=True)
    array = as_array(value, f"The output '{name}'")
    if array.dtype.kind in "OSU":
        raise BisectError(f"The output '{name}' does not hold numbers. Give an array or bytes.")
    return Given(array)


def _read_trtexec(path: Path) -> dict[str, Given]:
    data = read_file(path, "outputs")
    try:
        text = _NON_FINITE.sub(_as_json, data.decode(json.detect_encoding(data)))
        outputs = {}
        for entry in json.loads(text):
            shape = tuple(map(int, re.findall(r"\d+", str(entry["dimensions"]))))
            array = np.array(entry["values"])
            if array.dtype.kind not in "biuf":
                raise ValueError(f"the values of {entry['name']!r} are not numbers")
            if array.size != math.prod(shape):
                raise ValueError(f"{entry['name']!r} has {array.size} values for the shape {shape}")
            outputs[entry["name"]] = Given(array.reshape(shape), is_printed=True)
    except (ValueError, KeyError, TypeError, RecursionError) as error:
        raise BisectError(
            f"{path} is not a whole trtexec output file ({error}). "
            "Write it with `trtexec --exportOutput=FILE`, or give an .npz file."
        ) from None
    return outputs


def _as_json(found: re.Match[str]) -> str:
    if found[2] is None:
        return found[0]
    return "NaN" if found[2].lower().startswith("nan") else f"{found[1]}Infinity"
