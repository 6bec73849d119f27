"""Make seeded inputs that are valid for the way the model uses them."""

import math
import re
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto

from trt_bisect.errors import BisectError
from trt_bisect.graph import types, walk
from trt_bisect.graph.dimensions import Dimensions
from trt_bisect.graph.index import Graph
from trt_bisect.graph.profiles import ranged_by_value
from trt_bisect.loading.limits import check_array, check_bytes, within_memory
from trt_bisect.loading.profile import share_named_dims
from trt_bisect.tensors import Array, DType, Profile, Shape, Tensors, format_shape, is_float

_REARRANGING = frozenset(
    {"Concat", "Expand", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split"}
    | {"Squeeze", "Tile", "Transpose", "Unsqueeze"}
)
_BY_AXIS = frozenset({"Gather", "GatherElements", "Scatter", "ScatterElements"})
_BY_TUPLE = frozenset({"GatherND", "ScatterND"})
_POSITIVE_ONLY = frozenset({"Log", "Pow", "Reciprocal", "Sqrt"})
_ARITHMETIC = frozenset({"Abs", "Add", "Div", "MatMul", "Max", "Min", "Mod", "Mul", "Neg", "Sub"})
_LENGTHS = re.compile(r"(?<![a-z])(lengths?|lens?)$", re.IGNORECASE)
# NumPy draws FP64 or INT64, so this many at a time. The values are those of a single draw.
_DRAWN_AT_ONCE = 2**20


@within_memory()
def generate(graph: Graph, profile: Profile) -> Tensors:
    """Inputs at the profile's opt shapes. A dynamic dimension with no profile is 1."""
    profile, dimensions = share_named_dims(graph, profile), Dimensions(graph)
    shapes = {name: _shape(graph, name) for name in graph.inputs if name not in profile}
    given = {name: bounds[1] for name, bounds in profile.items()}
    shapes = dimensions.consistent(shapes | given) | given
    past = dimensions.sizes_in(shapes).get(dimensions.past or "", 0)
    blank: Tensors = {}
    fixed: Tensors = {}
    for name, value in graph.inputs.items():
        kind = types.declared(value)
        if name in profile and ranged_by_value(value):
            fixed[name] = np.array(profile[name][1], kind.dtype).reshape(_shape(graph, name))
        else:
            check_array(f"The input '{name}'", shapes[name], kind.dtype.itemsize)
            blank[name] = np.broadcast_to(np.zeros((), kind.dtype), shapes[name])
    # A run holds them at least twice: here, and in the worker that they are sent to.
    sizes = ", ".join(f"'{name}' ({format_shape(x.shape)})" for name, x in blank.items())
    check_bytes(f"Running the model on {sizes}", 2 * sum(x.nbytes for x in blank.values()))
    known = types.infer(graph.model, blank | fixed)
    rng = np.random.default_rng(0)
    for name, array in blank.items():
        uses = list(_uses(graph, name, known))
        values = _by_convention(name, array, uses, known, past)
        values = _lengths(graph, name, blank, uses) if values is None else values
        values = _values(array, uses, known, rng) if values is None else values
        fixed[name] = np.require(values, array.dtype, ["C_CONTIGUOUS", "OWNDATA", "WRITEABLE"])
    return {name: fixed[name] for name in graph.inputs}


def _shape(graph: Graph, name: str) -> Shape:
    dims = types.declared(graph.inputs[name]).dims
    if dims is None:
        raise BisectError(f"The model gives no shape for '{name}'. Give inputs or a profile.")
    return tuple(1 if size is None else size for size in dims)


def _by_convention(
    name: str,
    blank: Array,
    uses: list[tuple[NodeProto, int]],
    known: dict[str, types.TensorType],
    past: int,
) -> Array | None:
    """Nothing in a graph tells positions from tokens, or a mask of numbers from data."""
    if blank.ndim not in (1, 2):
        return None
    tables = _as_index(uses, _BY_AXIS)
    if "position" in name.lower() and blank.dtype.kind == "i" and blank.itemsize > 1:
        rows = min((_limits(x, blank.shape, known)[0] for x in tables), default=2**31)
        return np.broadcast_to((past + np.arange(blank.shape[-1])) % rows, blank.shape)
    is_number = is_float(blank.dtype) or (blank.dtype.kind == "i" and not tables)
    return np.ones(blank.shape, blank.dtype) if "mask" in name.lower() and is_number else None


def _lengths(
    graph: Graph, name: str, blank: Tensors, uses: list[tuple[NodeProto, int]]
) -> Array | None:
    """One for each item of a batch. At 1, they would mask out all but the start of a sequence."""
    own = blank[name]
    if own.ndim != 1 or own.dtype.kind != "i" or own.itemsize < 4 or not _LENGTHS.search(name):
        return None
    if _as_index(uses, _BY_AXIS):
        return None
    sizes = [
        size
        for key, array in blank.items()
        if array.shape[:1] == own.shape and (dims := types.declared(graph.inputs[key]).dims)
        for size, fixed in zip(array.shape[1:], dims[1:], strict=True)
        if fixed is None
    ]
    return np.full(own.shape, max(1, min(sizes))) if sizes else None


def _as_index(uses: list[tuple[NodeProto, int]], ops: frozenset[str]) -> list[NodeProto]:
    return [node for node, slot in uses if slot == 1 and walk.op(node) in ops]


def _uses(
    graph: Graph, name: str, known: dict[str, types.TensorType]
) -> Iterator[tuple[NodeProto, int]]:
    """The nodes and input positions that the values reach unchanged."""
    stack, seen = [name], {name}
    while stack:
        tensor = stack.pop()
        for index in graph.consumers.get(tensor, ()):
            for node in walk.nested_nodes([graph.nodes[index]]):
                for slot in (i for i, each in enumerate(node.input) if each == tensor):
                    result = known.get(node.output[0])
                    recast = walk.op(node) == "Cast" and result and result.dtype.kind in "iu"
                    moved = walk.op(node) in _REARRANGING and (not slot or node.op_type == "Concat")
                    if recast or moved:
                        stack += set(node.output) - seen
                        seen.update(node.output)
                    else:
                        yield node, slot


def _values(
    blank: Array,
    uses: list[tuple[NodeProto, int]],
    known: dict[str, types.TensorType],
    rng: np.random.Generator,
) -> Array:
    shape, dtype = blank.shape, blank.dtype
    indexed = _as_index(uses, _BY_AXIS | _BY_TUPLE)
    ops = {walk.op(node) for node, _ in uses}
    if indexed:
        return _indices(blank, indexed, known, rng)
    if is_float(dtype) and dtype.itemsize > 1:
        positive = partial(rng.uniform, 0.1, 2)
        return _drawn(shape, dtype, positive if ops & _POSITIVE_ONLY else rng.standard_normal)
    if dtype.kind in "Vf":  # FP8 and 4-bit types all hold 0 and 1.
        return _drawn(shape, dtype, lambda size: rng.integers(0, 2, size).astype(np.float32))
    if dtype.kind == "O":
        return np.full(shape, "text", object)
    if dtype.kind == "b":
        # Mostly true, and always at the start of a row: an all-masked row makes Softmax NaN.
        mask = _drawn(shape, dtype, lambda size: rng.random(size) < 0.8)
        mask[(..., slice(1)) if shape else ...] = True
        return mask
    if dtype.itemsize == 1:
        limits = np.iinfo(dtype)
        return _drawn(shape, dtype, partial(rng.integers, limits.min, limits.max, endpoint=True))
    if ops and ops <= _ARITHMETIC:
        return _drawn(shape, dtype, partial(rng.integers, 1, 10))
    return np.ones(shape, dtype)  # Valid as a mask, a length, a count and a divisor.


def _drawn(shape: Shape, dtype: DType, draw: Callable[[Shape], Any], width: int = 1) -> Array:
    """Fill a new array piece by piece, in rows of `width`, so that no wide copy of it is made."""
    result = np.empty(shape, dtype)
    rows, step = result.reshape(-1, width), max(1, _DRAWN_AT_ONCE // width)
    for piece in (rows[start : start + step] for start in range(0, len(rows), step)):
        piece[...] = draw(piece.shape).astype(dtype)
    return result


def _indices(
    blank: Array,
    nodes: list[NodeProto],
    known: dict[str, types.TensorType],
    rng: np.random.Generator,
) -> Array:
    """Indices within every table that they address, with no repeats where they scatter."""
    shape = blank.shape
    limits = [_limits(node, shape, known) for node in nodes]
    scatter = next((node for node in nodes if node.op_type.startswith("Scatter")), None)
    if scatter is not None and shape:
        limit = limits[nodes.index(scatter)]
        if math.prod(limit) == 1:  # So it is too if the last axis is not yet that of the tuples.
            return np.zeros(shape, blank.dtype)
        if scatter.op_type == "ScatterND":
            flat = np.resize(rng.permutation(math.prod(limit)), math.prod(shape[:-1]))
            return np.stack(np.unravel_index(flat, limit), -1).reshape(shape)
        axis = walk.attribute(scatter, "axis", 0) % len(shape)
        along = np.resize(rng.permutation(min(map(min, limits))), shape[axis])
        return np.broadcast_to(along.reshape(-1, *[1] * (len(shape) - axis - 1)), shape)
    high = limits[0] if len(limits) == 1 and len(limits[0]) > 1 else min(map(min, limits))
    return _drawn(shape, blank.dtype, partial(rng.integers, 0, high), np.size(high))


def _limits(node: NodeProto, shape: Shape, known: dict[str, types.TensorType]) -> Shape:
    table = known.get(node.input[0])
    dims = table.dims if table else None
    if node.op_type in _BY_TUPLE:
        first, count = walk.attribute(node, "batch_dims", 0), shape[-1] if shape else 1
        sizes = (dims or ())[first : first + count]
        return tuple(size or 1 for size in sizes) if len(sizes) == count else (1,) * count
    return (dims[walk.attribute(node, "axis", 0) % len(dims)] or 1,) if dims else (1,)
