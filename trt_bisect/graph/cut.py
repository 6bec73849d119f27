"""Make a model of some of a graph's nodes."""

import copy
from collections.abc import Collection, Container, Iterable, Iterator, Mapping, Sequence
from itertools import count

from onnx import FunctionProto, ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from trt_bisect.graph import walk
from trt_bisect.graph.index import SHAPE_OPS, Graph, reachable
from trt_bisect.tensors import Array


def entering(graph: Graph, nodes: Collection[int]) -> list[str]:
    """The tensors that the nodes need from outside, weights aside."""
    inside = {name for index in nodes for name in graph.writes[index]}
    needed = dict.fromkeys(name for index in sorted(nodes) for name in graph.reads[index])
    return [
        name
        for name in needed
        if name not in inside and name not in graph.weights and name not in graph.sparse_weights
    ]


def leaving(graph: Graph, nodes: Collection[int]) -> list[str]:
    """The outputs of a cut: the model's own, and loose ends.

    A tensor that is read inside the cut is no output, even if it is read outside too.
    That would be marking it, which can both hide faults and cause them.
    """
    inside = set(nodes)
    names = []
    for index in sorted(inside):
        written = graph.writes[index]
        used = [name for name in written if name in graph.consumers or name in graph.outputs]
        for name in used or written:
            readers = graph.consumers.get(name, [])
            # A Shape node inside would not show that the values are wrong.
            by_value = [reader for reader in readers if graph.op(reader) not in SHAPE_OPS]
            if name in graph.outputs or inside.isdisjoint(by_value or readers):
                names.append(name)
    return names


def extract(
    graph: Graph,
    nodes: Collection[int],
    inputs: Sequence[ValueInfoProto],
    outputs: Sequence[ValueInfoProto],
    constants: Mapping[str, Array] | None = None,
) -> ModelProto:
    """A model of `nodes`, holding only the weights and functions that they use."""
    source = graph.model
    order = sorted(nodes)
    model = ModelProto(ir_version=source.ir_version, producer_name="trt_bisect")
    model.opset_import.extend(source.opset_import)
    model.graph.name = source.graph.name or "graph"
    model.graph.node.extend(graph.nodes[index] for index in order)
    model.graph.input.extend(inputs)
    model.graph.output.extend(outputs)
    used = [name for index in order for name in graph.reads[index]]
    for name in dict.fromkeys([*used, *(value.name for value in outputs)]):
        if name in graph.weights:
            model.graph.initializer.append(graph.weights[name])
        elif name in graph.sparse_weights:
            model.graph.sparse_initializer.append(graph.sparse_weights[name])
    for name, array in (constants or {}).items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    # Only a declaration tells the type of what a plugin writes.
    written = {name for index in order for name in graph.writes[index]} - {x.name for x in outputs}
    model.graph.value_info.extend(x for x in graph.opaque_types if x.name in written)
    model.functions.extend(_functions_called(source, model.graph.node))
    return model


def prune(
    graph: Graph, outputs: Sequence[str], declared: Mapping[str, ValueInfoProto] | None = None
) -> ModelProto:
    """The part of a model that computes `outputs`. Unless `declared`, they get no types."""
    nodes = graph.ancestors(graph.producers(outputs))
    needed = dict.fromkeys([*entering(graph, nodes), *outputs])
    inputs = [graph.inputs[name] for name in needed if name in graph.inputs]
    results = [declared[name] if declared else ValueInfoProto(name=name) for name in outputs]
    return extract(graph, nodes, inputs, results)


def continuing(graph: Graph, outputs: Sequence[str], known: Mapping[str, Array]) -> ModelProto:
    """As `prune`, but the `known` tensors are inputs."""

    def needed(index: int) -> list[int]:
        return graph.producers(name for name in graph.reads[index] if name not in known)

    nodes = reachable(graph.producers(outputs), needed)
    inputs = [declare(name, known[name], known[name].shape) for name in entering(graph, nodes)]
    return extract(graph, nodes, inputs, [ValueInfoProto(name=name) for name in outputs])


def declare(name: str, array: Array, dims: Sequence[int | str | None] | None) -> ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(array.dtype), dims)


def dimension_names(taken: Container[str]) -> Iterator[str]:
    """Yield new names for dimensions. One that is taken would claim that two sizes are equal."""
    return (name for number in count() if (name := f"cut_dim_{number}") not in taken)


def named_alike(inputs: Sequence[ValueInfoProto]) -> list[ValueInfoProto]:
    """Copy inputs, and give each dynamic dimension a name of its own if it has none but others do.

    TensorRT-RTX can fail where a named dimension meets an unnamed one, and a sound node would be
    blamed for a mixture of our making. A name of its own claims nothing about a size.
    """
    copies = [copy.deepcopy(value) for value in inputs]
    dims = [dim for value in copies for dim in value.type.tensor_type.shape.dim]
    if taken := {dim.dim_param for dim in dims if dim.dim_param}:
        fresh = dimension_names(taken)
        for dim in dims:
            if not dim.dim_param and (not dim.HasField("dim_value") or dim.dim_value < 0):
                dim.dim_param = next(fresh)
    return copies


def _functions_called(model: ModelProto, nodes: Iterable[NodeProto]) -> list[FunctionProto]:
    if not model.functions:
        return []
    defined = {(each.domain, each.name, each.overload): each for each in model.functions}
    called = set()
    stack = list(nodes)
    while stack:
        for node in walk.nested_nodes([stack.pop()]):
            key = (node.domain, node.op_type, node.overload)
            if key in defined and key not in called:
                called.add(key)
                stack.extend(defined[key].node)
    return [function for key, function in defined.items() if key in called]
