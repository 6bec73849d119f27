"""Check the user's inputs against the model."""

import difflib
import reprlib
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from trt_bisect.errors import BisectError
from trt_bisect.graph.index import Graph
from trt_bisect.graph.types import declared
from trt_bisect.loading.arrays import as_array
from trt_bisect.loading.raw import from_raw
from trt_bisect.loading.samples import is_path, named_samples, read_value
from trt_bisect.loading.stored import Stored, kept
from trt_bisect.tensors import (
    BFLOAT16,
    Array,
    Shape,
    Tensors,
    cast,
    format_shape,
    identical,
    is_float,
    is_narrow_float,
)

_LARGEST_RANK = 64  # NumPy's.
_SHORT = reprlib.Repr()
_SHORT.maxlist, _SHORT.maxstring = 20, 200


def load_samples(
    graph: Graph,
    source: Any,
    shapes: Mapping[str, Shape],
    notes: list[str],
    unrounded: Stored | None = None,
) -> Sequence[Tensors]:
    """`shapes` are for raw data, which has none of its own.

    `unrounded` gets, for each sample, the FP32 value of each input of a narrower type.
    """
    named = named_samples(_name_nested_lists(graph, source), graph.inputs)
    if not (samples := kept(_load_sample(graph, each, shapes, notes, unrounded) for each in named)):
        raise BisectError("The list of inputs is empty. Give a sample, or None to make one.")
    return samples


def require_known(name: str, known: Collection[str], kind: str) -> None:
    if name not in known:
        near = difflib.get_close_matches(str(name), known, n=1)
        remedy = f"Did you mean '{near[0]}'?" if near else f"It has {_SHORT.repr(list(known))}."
        raise BisectError(f"The model has no {kind} named '{name}'. {remedy}")


def _name_nested_lists(graph: Graph, source: Any) -> Any:
    """Lists that are as deep as their inputs' ranks are one sample's values, and not samples."""
    values = [source] if len(graph.inputs) == 1 else source
    if not isinstance(values, list | tuple) or len(values) != len(graph.inputs):
        return source
    named = dict(zip(graph.inputs, values, strict=True))
    fits = [
        _depth(value) == len(declared(graph.inputs[name]).dims or ())
        for name, value in named.items()
        if isinstance(value, list | tuple | Mapping)
    ]
    return named if fits and all(fits) else source


def _depth(value: Any) -> int | None:
    """How many lists lie around its first number. None if there is no such number."""
    depth = 0
    while isinstance(value, list | tuple) and value and depth <= _LARGEST_RANK:
        value, depth = value[0], depth + 1
    return depth if isinstance(value, int | float) else None


def _load_sample(
    graph: Graph,
    source: Mapping[str, Any],
    shapes: Mapping[str, Shape],
    notes: list[str],
    unrounded: Stored | None,
) -> Tensors:
    for name in source:
        if name in graph.weights:
            raise BisectError(f"'{name}' is a weight, which TensorRT holds fixed. Leave it out.")
        require_known(name, graph.inputs, "input")
    if missing := [name for name in graph.inputs if name not in source]:
        raise BisectError(f"No value was given for {missing}. Give every input, or none.")
    sample, wide = {}, {}
    for name, value in graph.inputs.items():
        given = source[name]
        if declared(value).dtype.kind != "O":  # Or else a string is the value itself.
            if is_path(given):
                given = read_value(Path(given), "input", name)
            if isinstance(given, bytes | bytearray):
                given = from_raw(value, bytes(given), shapes.get(name), notes)
        array = as_array(given, f"The input '{name}'")
        sample[name] = _convert(value, array, notes)
        _check_shape(value, array)
        if unrounded is not None and is_narrow_float(sample[name].dtype):
            wide[name] = cast(array, np.float32)
    if unrounded is not None:
        unrounded.append(wide)
    return sample


def _check_shape(value: ValueInfoProto, array: Array) -> None:
    dims = declared(value).dims
    if dims is not None and (
        len(dims) != array.ndim
        or any(want not in (None, got) for want, got in zip(dims, array.shape, strict=True))
    ):
        raise BisectError(
            f"The input '{value.name}' has the shape {format_shape(array.shape)}, but the model "
            f"takes {format_shape(dims)}. Reshape or transpose it."
        )


def _convert(value: ValueInfoProto, array: Array, notes: list[str]) -> Array:
    name, dtype = value.name, declared(value).dtype
    if array.dtype == dtype or dtype.kind == "O":
        return array.astype(dtype, copy=False)
    if array.dtype.kind not in "biuf" and array.dtype != BFLOAT16:
        held = {"O": "objects or nulls", "S": "text", "U": "text"}.get(
            array.dtype.kind, array.dtype
        )
        raise BisectError(f"The input '{name}' holds {held}. Give numbers, as {dtype}.")
    converted = cast(array, dtype)
    if array.dtype == np.uint8 and array.ndim > 2 and is_float(dtype) and array.max(initial=0) > 1:
        notes.append(f"The input '{name}' was converted from uint8 to {dtype}, with no scaling.")
    if identical({name: converted}, {name: array}) and _is_reversible(converted, array):
        return converted
    if not is_float(dtype) or np.isfinite(converted).sum() < np.isfinite(array).sum():
        raise BisectError(
            f"The input '{name}' has values that its type, {dtype}, cannot hold. "
            "Convert it as your application does."
        )
    notes.append(f"The input '{name}' was rounded from {array.dtype} to the model's {dtype}.")
    return converted


def _is_reversible(converted: Array, array: Array) -> bool:
    """NumPy compares a large integer with a float only after rounding it."""
    return array.dtype.kind not in "iu" or np.array_equal(cast(converted, array.dtype), array)
