"""Make the dimensions of a model's inputs and weights smaller."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import ModelProto, TensorProto, numpy_helper

from trt_bisect.graph import bodies, edit, external, types, walk
from trt_bisect.graph.index import Graph
from trt_bisect.graph.profiles import Place, needs_entry, ranged_by_value, set_bounds
from trt_bisect.tensors import Array, Profile, Shape, Tensors

# The operand in which each op takes sizes.
_SIZES = {"ConstantOfShape": 0, "Expand": 1, "Reshape": 1, "Resize": 3, "Split": 1, "TopK": 1}
_GATHERS = ("Gather", "GatherElements")


@dataclass(frozen=True)
class Slot:
    """An axis of an input or weight, or one entry of a weight that lists sizes."""

    tensor: str
    index: int
    size: int
    is_entry: bool = False


def slots(graph: Graph, profiles: Collection[Profile] = ()) -> Iterator[Slot]:
    """Those above 1."""
    for name, value in graph.inputs.items():
        if ranged_by_value(value) and any(name in profile for profile in profiles):
            continue  # Its length is the rank of a shape.
        dims = types.declared(value).dims or ()
        yield from (Slot(name, axis, size) for axis, size in enumerate(dims) if size and size > 1)
    for name, weight in graph.weights.items():
        uses = [graph.nodes[index] for index in graph.consumers.get(name, ())]
        if any(
            node.input[_SIZES[op] :][:1] == [name]
            for node in uses
            if (op := walk.op(node)) in _SIZES
        ):
            entries = enumerate(numpy_helper.to_array(weight).ravel().tolist())
            yield from (Slot(name, i, size, is_entry=True) for i, size in entries if size > 1)
        elif weight.data_type != TensorProto.INT64 or any(walk.op(n) in _GATHERS for n in uses):
            yield from (Slot(name, axis, size) for axis, size in enumerate(weight.dims) if size > 1)


def resized(
    graph: Graph,
    inputs: Tensors,
    profiles: Collection[Profile],
    sizes: dict[Slot, int],
    keep: int = 0,
) -> tuple[ModelProto, Tensors, list[Profile]]:
    """Give each slot its new size. An axis is cut to a window that holds the position `keep`."""
    arrays: Tensors = {}

    def current(name: str) -> Array:
        if name not in arrays:
            arrays[name] = (
                inputs[name] if name in inputs else external.to_array(graph.weights[name])
            )
        return arrays[name]

    for slot, size in sizes.items():
        array = current(slot.tensor)
        if slot.is_entry:
            arrays[slot.tensor] = array.copy()
            arrays[slot.tensor].flat[slot.index] = size
            continue
        start = max(0, min(keep, slot.size - 1) - size + 1)
        arrays[slot.tensor] = array.take(range(start, start + size), slot.index)
        for node in (graph.nodes[index] for index in graph.consumers.get(slot.tensor, ())):
            if walk.op(node) in _GATHERS and node.input[0] == slot.tensor:
                indices, axis = node.input[1], walk.attribute(node, "axis", 0) % array.ndim
                if axis == slot.index and (indices in inputs or indices in graph.weights):
                    arrays[indices] = np.asarray(current(indices) % size)
    model = edit.copy(graph.model)
    bodies.forget_sizes(model)
    for weight in model.graph.initializer:
        if weight.name in arrays:
            weight.CopyFrom(numpy_helper.from_array(arrays[weight.name], weight.name))
    declarations = {value.name: value for value in model.graph.input}
    narrower = [dict(profile) for profile in profiles]
    for slot, size in sizes.items():
        if slot.tensor in declarations:
            declarations[slot.tensor].type.tensor_type.shape.dim[slot.index].dim_value = size
            for profile in narrower:
                set_bounds(profile, (slot.tensor, slot.index), (size, size, size))
    return model, {name: arrays.get(name, array) for name, array in inputs.items()}, narrower


def with_range(
    model: ModelProto, inputs: Tensors, profile: Profile, group: Sequence[Place], sizes: Shape
) -> tuple[ModelProto, Tensors, list[Profile]]:
    """Give one dynamic dimension this min, opt, max and actual size. If all are equal, fix it."""
    model, inputs, profile = edit.copy(model), dict(inputs), dict(profile)
    declarations = {value.name: value for value in model.graph.input}
    bodies.forget_sizes(model)
    for name, axis in group:
        set_bounds(profile, (name, axis), sizes[:3])
        inputs[name] = inputs[name].take(range(sizes[3]), axis, mode="wrap")
        dims = declarations[name].type.tensor_type.shape.dim
        if dims and len(set(sizes)) == 1:
            dims[axis].dim_value = sizes[0]
    profile = {name: bounds for name, bounds in profile.items() if needs_entry(declarations[name])}
    return model, inputs, [profile] if profile else []
