"""Make up values behind the ops that the reference lacks, so that what follows can be built.

They are good for finding failures, and never for judging values.
"""

import math

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trt_bisect.graph import Graph, edit, types
from trt_bisect.judge import ModelValues
from trt_bisect.search.subgraph.gaps import ReferenceGap, values_around_gaps
from trt_bisect.tensors import Shape, is_float

_MOST_ROUNDS = 8


def made_up(values: ModelValues, gaps: list[ReferenceGap]) -> tuple[ModelValues, set[str]]:
    """Make up a value for each tensor that has none, and name those of guessed type or shape."""
    graph, declared, lacking = values.graph, _declared(values), set[int]()
    narrow = any(kind.element in edit.NARROW_FLOATS for kind in values.types.values())
    # The reference has every float as FP32, so only inference can tell a narrower one.
    floats = (name for name, array in values.found.items() if is_float(array.dtype))
    untyped = {name for name in floats if narrow and name not in values.types}
    for _ in range(_MOST_ROUNDS):
        if not (ops := {graph.op(gap.node) for gap in gaps if gap.lacks_op}):
            break
        lacking.update(index for index in range(len(graph.nodes)) if graph.op(index) in ops)
        model = _with_stand_ins(graph, lacking, declared)
        values, gaps = values_around_gaps(values.reference, Graph(model), values.inputs)
    missing = {name: np.zeros(1, np.float32) for name in graph.producer if name not in values}
    missing = {n: x for n, x in missing.items() if n not in values.types or _is_plain(values, n)}
    if missing:
        values = ModelValues(values.reference, values.graph, values.inputs, values.found | missing)
    guessed = untyped.union(missing)
    for index, (reads, writes) in enumerate(zip(graph.reads, graph.writes, strict=True)):
        if index in lacking or not guessed.isdisjoint(set(reads) - untyped):
            guessed.update(
                n for n in writes if n not in values or declared.get(n) != _of(values, n)
            )
    return values, guessed


def _is_plain(values: ModelValues, name: str) -> bool:
    return values.types[name].element in types.PORTABLE_TYPES


def _of(values: ModelValues, name: str) -> tuple[int, Shape]:
    return helper.np_dtype_to_tensor_dtype(values.dtype(name)), values.outline(name).shape


def _declared(values: ModelValues) -> dict[str, tuple[int, Shape]]:
    """Read the types and shapes that the model itself gives in full, at the sample's sizes."""
    graph, found = values.graph, {}
    sizes = {
        dim.dim_param: size
        for name, value in graph.inputs.items()
        for dim, size in zip(value.type.tensor_type.shape.dim, values[name].shape, strict=False)
        if dim.dim_param
    }
    for value in (*graph.model.graph.value_info, *graph.model.graph.output):
        tensor = value.type.tensor_type
        shape = tuple(sizes.get(dim.dim_param, dim.dim_value) for dim in tensor.shape.dim)
        if tensor.elem_type in types.PORTABLE_TYPES and tensor.HasField("shape"):
            found[value.name] = (tensor.elem_type, shape)
    return {name: each for name, each in found.items() if min(each[1], default=1) > 0}


def _with_stand_ins(
    graph: Graph, lacking: set[int], declared: dict[str, tuple[int, Shape]]
) -> ModelProto:
    """Copy the model, with an Identity in place of each node whose op the reference lacks.

    It keeps the node's position, and gives a copy of its first operand or nothing of use.
    """
    model = edit.copy(graph.model)
    prefix = edit.unused_prefix(model, "made_up")
    for index in lacking:
        first, *others = graph.writes[index]
        for name in (*others, first):
            element, shape = declared.get(name, (TensorProto.FLOAT, (1,)))
            zeros = np.zeros(math.prod(shape), helper.tensor_dtype_to_np_dtype(element))
            stored = prefix + name if name == first else name
            model.graph.initializer.append(numpy_helper.from_array(zeros.reshape(shape), stored))
        source = prefix + first if first in declared else (*graph.reads[index], prefix + first)[0]
        node: NodeProto = model.graph.node[index]
        node.CopyFrom(helper.make_node("Identity", [source], [first], node.name))
    return model
