"""Check the user's inputs against the model."""

import difflib
import os
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from trt_bisect.errors import BisectError
from trt_bisect.graph.index import Graph
from trt_bisect.graph.types import declared
from trt_bisect.loading.arrays import as_array, read_arrays
from trt_bisect.tensors import BFLOAT16, Array, Tensors, cast, format_shape, identical, is_float


def load_samples(graph: Graph, source: Any, notes: list[str]) -> list[Tensors]:
    """One sample or a list of them, each a mapping, a lone array or a NumPy file."""
    if isinstance(source, list | tuple):
        if not source:
            raise BisectError("The list of inputs is empty. Give a sample, or None to make one.")
        return [_load_sample(graph, each, notes) for each in source]
    return [_load_sample(graph, source, notes)]


def require_known(name: str, known: Collection[str], kind: str) -> None:
    if name not in known:
        near = difflib.get_close_matches(str(name), known, n=1)
        remedy = f"Did you mean '{near[0]}'?" if near else f"Its {kind}s are {list(known)}."
        raise BisectError(f"The model has no {kind} named '{name}'. {remedy}")


def _load_sample(graph: Graph, source: Any, notes: list[str]) -> Tensors:
    if isinstance(source, str | os.PathLike):
        source = read_arrays(Path(source), "inputs")
    if not isinstance(source, Mapping):
        if len(graph.inputs) != 1:
            raise BisectError(
                f"The model has the inputs {list(graph.inputs)}. Give a dict of arrays by name."
            )
        source = {next(iter(graph.inputs)): source}
    for name in source:
        if name in graph.weights:
            raise BisectError(f"'{name}' is a weight, which TensorRT holds fixed. Leave it out.")
        require_known(name, graph.inputs, "input")
    if missing := [name for name in graph.inputs if name not in source]:
        raise BisectError(f"No value was given for {missing}. Give every input, or none.")
    sample = {}
    for name, value in graph.inputs.items():
        array = as_array(source[name], f"The input '{name}'")
        _check_shape(value, array)
        sample[name] = _convert(value, array, notes)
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
        raise BisectError(f"The input '{name}' holds {array.dtype}. Give numbers, as {dtype}.")
    converted = cast(array, dtype)
    if identical({name: converted}, {name: array}):
        return converted
    if not is_float(dtype) or np.isfinite(converted).sum() < np.isfinite(array).sum():
        raise BisectError(
            f"The input '{name}' has values that its type, {dtype}, cannot hold. "
            "Convert it as your application does."
        )
    note = f"The input '{name}' was rounded from {array.dtype} to the model's {dtype}."
    if note not in notes:
        notes.append(note)
    return converted
