"""Edits that take nodes out of use. Each changes a private copy, which `tidy` then prunes.

An edit whose tensors are gone does nothing, so a list of edits outlives the ones before it.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeAlias

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from trt_bisect.graph import cut, edit, walk
from trt_bisect.graph.index import Graph
from trt_bisect.tensors import Array

Edit: TypeAlias = Callable[[ModelProto], None]


def applied(model: ModelProto, edits: Sequence[Edit]) -> ModelProto:
    result = edit.copy(model)
    for each in edits:
        each(result)
    return tidy(result)


def tidy(model: ModelProto) -> ModelProto:
    """Only what the outputs need, with no annotations. An output that no node writes goes too."""
    graph = Graph(model)
    outputs = [value for name, value in graph.outputs.items() if name in graph.producer]
    nodes = graph.ancestors(graph.producers(value.name for value in outputs))
    needed = set(cut.entering(graph, nodes))
    inputs = [value for name, value in graph.inputs.items() if name in needed]
    return cut.extract(graph, nodes, inputs, outputs)


def drop_unused(graph: GraphProto) -> set[str]:
    """Remove, in place, the nodes and weights that no output needs. Returns the tensors in use."""
    needed, nodes = {value.name for value in graph.output}, []
    for node in reversed(graph.node):
        if needed.intersection(node.output):
            needed.update(walk.reads(node))
            nodes.append(node)
    weights = [weight for weight in graph.initializer if weight.name in needed]
    del graph.node[:], graph.initializer[:]
    graph.node.extend(reversed(nodes))
    graph.initializer.extend(weights)
    return needed


def redirect(old: str, new: str, model: ModelProto) -> None:
    """Let every reader of `old` read `new`, which must come before it."""
    if new in walk.local_names(model.graph):
        replace_uses(model.graph, old, new)


def redirect_each(sources: Mapping[str, str], model: ModelProto) -> None:
    for old, new in sources.items():
        redirect(old, new, model)


def replace_uses(graph: GraphProto, old: str, new: str) -> None:
    for node in graph.node:
        walk.rename_reads(node, {old: new})
    for value in graph.output:
        if value.name == old:
            value.name = new


def freeze(name: str, value: Array, model: ModelProto) -> None:
    """Turn a tensor that a node writes into a weight."""
    if node := writer(model.graph, name):
        node.output[list(node.output).index(name)] = edit.unused_prefix(model, name) + "unused"
        model.graph.initializer.append(numpy_helper.from_array(value, name))


def drop_output(name: str, model: ModelProto) -> None:
    kept = [value for value in model.graph.output if value.name != name]
    del model.graph.output[:]
    model.graph.output.extend(kept)


def fix_operand(result: str, slot: int, value: Array, model: ModelProto) -> None:
    """Give the node that writes `result` a weight of its own as one operand."""
    if node := writer(model.graph, result):
        name = edit.unused_prefix(model, f"{node.input[slot]}/fixed") + "0"
        model.graph.initializer.append(numpy_helper.from_array(value, name))
        node.input[slot] = name


def take_from_shape(name: str, source: str, axes: Sequence[int], model: ModelProto) -> None:
    """Compute a vector as those axes of `source`'s shape, in two nodes."""
    graph = model.graph
    node = writer(graph, name)
    if node is None or source not in walk.local_names(graph):
        return
    prefix = edit.unused_prefix(model, name)
    shape = helper.make_node("Shape", [source], [prefix + "shape"], f"{node.name}/Shape")
    graph.initializer.append(numpy_helper.from_array(np.array(axes, np.int64), prefix + "axes"))
    operands = [prefix + "shape", prefix + "axes"]
    position = list(graph.node).index(node)
    node.CopyFrom(helper.make_node("Gather", operands, [name], f"{node.name}/Gather"))
    graph.node.insert(position, shape)


def writer(graph: GraphProto, name: str) -> NodeProto | None:
    return next((node for node in graph.node if name in node.output), None)
