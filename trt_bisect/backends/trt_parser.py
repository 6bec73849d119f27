"""Gather all that TensorRT's ONNX parser refuses.

It lists every node whose op or attributes it lacks, but stops at the first that it cannot import.
"""

from collections.abc import Callable
from typing import Any

from onnx import ModelProto

from trt_bisect.backends import trt_messages
from trt_bisect.backends.base import Refusal, RuntimeFailure
from trt_bisect.graph import Graph, cut


def failure(parser: Any) -> RuntimeFailure:
    """For a parser that has errors."""
    first = parser.get_error(0)
    node = first.node() if first.node() >= 0 else None
    return RuntimeFailure(trt_messages.from_parser(first), node, _refusals(parser))


def survey(model: bytes, parse: Callable[[bytes], Any]) -> None:
    """Parse again without the refused nodes and what follows them, until no more are named.

    `parse` returns its parser. Raises RuntimeFailure if the model does not parse.
    """
    graph = Graph(ModelProto.FromString(model))
    left, found = list(range(len(graph.nodes))), list[Refusal]()
    while left and (named := _refusals(parser := parse(model))):
        found += (each._replace(node=left[each.node]) for each in named)
        gone = graph.descendants(each.node for each in found)
        left = [index for index in left if index not in gone]
        outputs = [x for name, x in graph.outputs.items() if graph.producer.get(name) not in gone]
        model = cut.extract(graph, left, list(graph.inputs.values()), outputs).SerializeToString()
    if found:
        raise RuntimeFailure(found[0].message, found[0].node, found)
    if left and parser.num_errors:
        raise failure(parser)


def _refusals(parser: Any) -> list[Refusal]:
    """The first error for each node. One inside a body or a function has its holder's position."""
    found: dict[int, Refusal] = {}
    for error in map(parser.get_error, range(parser.num_errors)):
        if error.node() >= 0:
            message, is_static = trt_messages.from_parser(error), error.func().startswith("check")
            found.setdefault(error.node(), Refusal(error.node(), message, is_static))
    return list(found.values())
