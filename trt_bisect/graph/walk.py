"""Read a node's connections, including those made from inside If, Loop and Scan bodies."""

import heapq
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, ModelProto, NodeProto, defs, helper

STANDARD_DOMAINS = ("", "ai.onnx")


def op(node: NodeProto) -> str:
    """The op type, qualified outside the standard domain so that it matches no standard op."""
    return node.op_type if node.domain in STANDARD_DOMAINS else f"{node.domain}.{node.op_type}"


def opset(model: ModelProto) -> int:
    """The standard domain's version; a common one if the model uses none."""
    return next(
        (each.version for each in model.opset_import if each.domain in STANDARD_DOMAINS), 13
    )


def is_opaque(node: NodeProto) -> bool:
    """Say whether neither ONNX nor ONNX Runtime defines a node's op, as with a plugin."""
    domain = "" if node.domain in STANDARD_DOMAINS else node.domain
    return domain != "com.microsoft" and not defs.has(node.op_type, domain)


def is_newer(node: NodeProto, own_opset: int, known_opset: int) -> bool:
    """Whether the op was added or changed after `known_opset`."""
    if node.domain not in STANDARD_DOMAINS or not defs.has(node.op_type, own_opset):
        return False
    return bool(defs.get_schema(node.op_type, own_opset).since_version > known_opset)


def attribute(node: NodeProto, name: str, default: Any = None) -> Any:
    found = (helper.get_attribute_value(each) for each in node.attribute if each.name == name)
    return next(found, default)


def bodies(node: NodeProto) -> Iterator[GraphProto]:
    for each in node.attribute:
        if each.type == AttributeProto.GRAPH:
            yield each.g
        yield from each.graphs


def nested_nodes(nodes: Iterable[NodeProto]) -> Iterator[NodeProto]:
    for node in nodes:
        yield node
        for body in bodies(node):
            yield from nested_nodes(body.node)


def nested_graphs(graph: GraphProto) -> list[GraphProto]:
    return [graph, *(body for node in nested_nodes(graph.node) for body in bodies(node))]


def every_node(model: ModelProto) -> Iterator[NodeProto]:
    yield from nested_nodes(model.graph.node)
    for function in model.functions:
        yield from nested_nodes(function.node)


def called(model: ModelProto, node: NodeProto) -> FunctionProto | None:
    key = (node.domain, node.op_type, node.overload)
    return next((x for x in model.functions if (x.domain, x.name, x.overload) == key), None)


def holds_nodes(model: ModelProto, node: NodeProto) -> bool:
    """Say whether a node has bodies, or calls one of the model's functions."""
    return any(bodies(node)) or called(model, node) is not None


def every_graph(model: ModelProto) -> list[GraphProto]:
    """As `nested_graphs`, with the bodies in functions too."""
    return [model.graph, *(body for node in every_node(model) for body in bodies(node))]


def given_names(graph: GraphProto) -> set[str]:
    """The tensors that a graph has before any node runs."""
    return {
        *(value.name for value in graph.input),
        *(weight.name for weight in graph.initializer),
        *(weight.values.name for weight in graph.sparse_initializer),
    }


def local_names(graph: GraphProto) -> set[str]:
    return given_names(graph).union(*(node.output for node in graph.node))


def writes(node: NodeProto) -> list[str]:
    return [name for name in node.output if name]


def reads(node: NodeProto) -> list[str]:
    """A node's inputs and the outer tensors that its bodies capture, each once."""
    names = [name for name in node.input if name]
    for body in bodies(node):
        local = local_names(body)
        used = [name for inner in body.node for name in reads(inner)]
        used += [value.name for value in body.output]
        names += [name for name in used if name not in local]
    return list(dict.fromkeys(names))


def rename_reads(node: NodeProto, renames: Mapping[str, str]) -> None:
    """Make `node`, in place, read other tensors."""
    node.input[:] = [renames.get(name, name) for name in node.input]
    for body in bodies(node):
        local = local_names(body)
        outer = {old: new for old, new in renames.items() if old not in local}
        for inner in body.node:
            rename_reads(inner, outer)
        for value in body.output:
            value.name = outer.get(value.name, value.name)


def topological_order(nodes: Sequence[NodeProto]) -> list[int]:
    """Indices in running order, as near to the given order as possible. Omits cycles."""
    producer = {name: index for index, node in enumerate(nodes) for name in writes(node)}
    followers = defaultdict(list)
    waiting = []
    for index, node in enumerate(nodes):
        parents = {producer[name] for name in reads(node) if name in producer}
        waiting.append(len(parents))
        for parent in parents:
            followers[parent].append(index)
    ready = [index for index, count in enumerate(waiting) if not count]
    order = []
    while ready:
        order.append(heapq.heappop(ready))
        for follower in followers[order[-1]]:
            waiting[follower] -= 1
            if not waiting[follower]:
                heapq.heappush(ready, follower)
    return order
