"""Read what the user's own code produced, keeping its bytes as they are."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from trt_bisect.errors import BisectError
from trt_bisect.graph.index import Graph
from trt_bisect.loading.arrays import as_array
from trt_bisect.loading.inputs import require_known
from trt_bisect.loading.json_files import from_trtexec, is_from_trtexec, read_json
from trt_bisect.loading.samples import from_json, is_path, named, read_samples, read_value
from trt_bisect.tensors import Array


@dataclass(frozen=True)
class Given:
    array: Array
    is_raw: bool = False
    """Bytes, with no type or shape of their own."""
    is_printed: bool = False
    """Read from text with six significant digits."""


def load_outputs(graph: Graph, source: Any, samples: int) -> list[dict[str, Given]]:
    is_list = isinstance(source, list | tuple) and (samples > 1 or len(source) == 1)
    found = []
    for each in source if is_list else [source]:
        found += _read(graph, Path(each)) if is_path(each) else [each]
    if len(found) != samples:
        raise BisectError(
            f"There are inputs for {samples} samples and outputs for {len(found)}. "
            "Give a list of as many outputs."
        )
    return [_load_one(graph, each) for each in found]


def _read(graph: Graph, path: Path) -> list[Any]:
    if path.suffix.lower() != ".json":
        return read_samples(path, "output", graph.outputs)
    if is_from_trtexec(content := read_json(path, "outputs")):
        return [{n: Given(x, is_printed=True) for n, x in from_trtexec(content, path).items()}]
    return from_json(content, path)


def _load_one(graph: Graph, source: Any) -> dict[str, Given]:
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
    source = named(source, graph.outputs)
    for name in source:
        require_known(name, graph.outputs, "output")
    return {name: _given(name, value) for name, value in source.items()}


def _given(name: str, value: Any) -> Given:
    if isinstance(value, Given):
        return value
    if is_path(value):
        value = read_value(Path(value), "output", name)
    if isinstance(value, bytes | bytearray | memoryview):
        return Given(np.frombuffer(bytes(value), np.uint8), is_raw=True)
    array = as_array(value, f"The output '{name}'")
    if array.dtype.kind in "OSU":
        raise BisectError(f"The output '{name}' does not hold numbers. Give an array or bytes.")
    return Given(array)
