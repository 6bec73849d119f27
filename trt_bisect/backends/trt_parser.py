"""Gather all that TensorRT's ONNX parser refuses.

It lists every node whose op or attributes it lacks, but stops at the first that it cannot import.
"""

from collections.abc import Callable, Sequence
from typing import Any

from onnx import ModelProto, NodeProto

from trt_bisect.backends import trt_messages
from trt_bisect.backends.base import Refusal, RuntimeFailure
from trt_bisect.graph import Graph, cut, walk


def failure(parser: Any, nodes: Sequence[NodeProto]) -> RuntimeFailure:
    """For a parser that has errors."""
    first, refusals = parser.get_error(0), _refusals(parser, nodes)
    if not refusals or refusals[0].node != first.node():
        return RuntimeFailure(trt_messages.from_parser(first))
    return RuntimeFailure(refusals[0].message, refusals[0].node, refusals)


def survey(model: bytes, parse: Callable[[bytes], Any]) -> None:
    """Parse again without the refused nodes and what follows them, until no more are named.

    `parse` returns its parser. Raises RuntimeFailure if the model does not parse.
    """
    graph = Graph(ModelProto.FromString(model))
    left, found = list(range(len(graph.nodes))), list[Refusal]()
    while left and (named := _refusals(parser := parse(model), [graph.nodes[i] for i in left])):
        found += (each._replace(node=left[each.node]) for each in named)
        gone = graph.descendants(each.node for each in found)
        left = [index for index in left if index not in gone]
        outputs = [x for name, x in graph.outputs.items() if graph.producer.get(name) not in gone]
        model = cut.extract(graph, left, list(graph.inputs.values()), outputs).SerializeToString()
    if found:
        raise RuntimeFailure(found[0].message, found[0].node, found)
    if left and parser.num_errors:
        raise RuntimeFailure(trt_messages.from_parser(parser.get_error(0)))


def _refusals(parser: Any, nodes: Sequence[NodeProto]) -> list[Refusal]:
    """The first error for each node. One inside a body or a function has its holder's position."""
    found: dict[int, Refusal] = {}
    for error in map(parser.get_error, range(parser.num_errors)):
        if 0 <= error.node() < len(nodes) and _is_about(error, nodes[error.node()]):
            message, op = trt_messages.from_parser(error), nodes[error.node()].op_type
            is_static = error.func() in (f"check{op}", "checkFallbackPluginImporter")
            found.setdefault(error.node(), Refusal(error.node(), message, is_static))
    return list(found.values())


def _is_about(error: Any, node: NodeProto) -> bool:
    """A position that counts within a body must not be taken for one in the main graph."""
    name = error.node_name() if hasattr(error, "node_name") else None
    is_holder = any(walk.bodies(node)) or node.domain not in walk.STANDARD_DOMAINS
    return not name or not node.name or name == node.name or is_holder
