"""Find the nodes that the reference cannot run, and get values for the rest."""

import bisect
import re
from dataclasses import dataclass

from onnx import defs

from trt_bisect.graph import Graph, cut, walk
from trt_bisect.judge import ModelValues, Reference, ReferenceFailed
from trt_bisect.judge.values import inner_values
from trt_bisect.tensors import Tensors, widened

_NOT_IMPLEMENTED = re.compile(
    r"not a registered function|No Op registered|NOT_IMPLEMENTED|NotImplemented|"
    r"RuntimeImplementationError|No implementation"
)
_MOST_GAPS = 4


@dataclass(frozen=True)
class ReferenceGap:
    node: int
    message: str
    lacks_op: bool
    """As opposed to finding fault with the model or its inputs."""
    alike: tuple[int, ...] = ()
    """Later nodes of the same op, if the reference lacks it."""


def lacks_op(message: str) -> bool:
    return bool(_NOT_IMPLEMENTED.search(message))


def _calls_unknown_op(graph: Graph, index: int) -> bool:
    """Say whether a node calls a local function that holds an unknown op.

    For a plugin in such a function, ONNX Runtime only says that a type cannot be inferred.
    """
    call = cut.extract(graph, [index], [], [])
    inner = (node for function in call.functions for node in walk.nested_nodes(function.node))
    return any(not defs.has(x.op_type, x.domain) and not walk.called(call, x) for x in inner)


def values_around_gaps(
    reference: Reference, graph: Graph, sample: Tensors
) -> tuple[ModelValues, list[ReferenceGap]]:
    computed = widened(sample)
    messages: dict[int, str] = {}

    def fails(nodes: list[int]) -> bool:
        if not nodes:
            return False
        try:
            model = cut.prune(graph, cut.leaving(graph, nodes))
            computed.update(inner_values(reference, model, sample))
        except ReferenceFailed as error:
            messages[nodes[-1]] = str(error)
            return True
        return False

    nodes = list(range(len(graph.nodes)))
    gaps: list[ReferenceGap] = []
    while len(gaps) < _MOST_GAPS and fails(nodes):
        ends = range(len(nodes) - 1)
        first = nodes[bisect.bisect_left(ends, True, key=lambda n: fails(nodes[: n + 1]))]
        is_lacking = lacks_op(messages[first]) or _calls_unknown_op(graph, first)
        alike = [i for i in nodes if is_lacking and i > first and graph.op(i) == graph.op(first)]
        gaps.append(ReferenceGap(first, messages[first], is_lacking, tuple(alike)))
        lost = graph.descendants([first, *alike])
        nodes = [index for index in nodes if index not in lost]
    return ModelValues(reference, graph, sample, computed), gaps
