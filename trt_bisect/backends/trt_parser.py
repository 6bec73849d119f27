"""Gather all that TensorRT's ONNX parser refuses.

It lists every node whose op or attributes it lacks, but stops at the first that it cannot import.
"""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

from onnx import ModelProto, NodeProto

from trt_bisect.backends.base import Refusal, RuntimeFailure
from trt_bisect.graph import Graph, cut, walk

# What `portable.messages.as_data` makes of them.
Errors: TypeAlias = Sequence[Mapping[str, Any]]


def failure(errors: Errors, nodes: Sequence[NodeProto]) -> RuntimeFailure:
    first, refusals = errors[0], _refusals(errors, nodes)
    if not refusals or refusals[0].node != first["node"]:
        return RuntimeFailure(first["message"])
    return RuntimeFailure(refusals[0].message, refusals[0].node, refusals)


def survey(model: bytes, parse: Callable[[bytes], Errors]) -> None:
    """Parse again without the refused nodes and what follows them, until no more are named.

    Raises RuntimeFailure if the model does not parse.
    """
    graph = Graph(ModelProto.FromString(model))
    left, found = list(range(len(graph.nodes))), list[Refusal]()
    while left and (named := _refusals(errors := parse(model), [graph.nodes[i] for i in left])):
        found += (each._replace(node=left[each.node]) for each in named)
        gone = graph.descendants(each.node for each in found)
        left = [index for index in left if index not in gone]
        outputs = [x for name, x in graph.outputs.items() if graph.producer.get(name) not in gone]
        model = cut.extract(graph, left, list(graph.inputs.values()), outputs).SerializeToString()
    if found:
        raise RuntimeFailure(found[0].message, found[0].node, found)
    if left and errors:
        raise RuntimeFailure(errors[0]["message"])


def _refusals(errors: Errors, nodes: Sequence[NodeProto]) -> list[Refusal]:
    """The first error for each node. One inside a body or a function has its holder's position."""
    found: dict[int, Refusal] = {}
    for error in errors:
        if 0 <= (at := error["node"]) < len(nodes) and _is_about(error["name"], nodes[at]):
            checks = (f"check{nodes[at].op_type}", "checkFallbackPluginImporter")
            found.setdefault(at, Refusal(at, error["message"], error["function"] in checks))
    return list(found.values())


def _is_about(name: str | None, node: NodeProto) -> bool:
    """A position that counts within a body must not be taken for one in the main graph."""
    is_holder = any(walk.bodies(node)) or node.domain not in walk.STANDARD_DOMAINS
    return not name or not node.name or name == node.name or is_holder
