"""Pair the tensors of a model with those of one that was made from it.

Converters keep the names of nodes, or else those of tensors, and put Cast or Q/DQ nodes between.
"""

from trt_bisect.graph import external, walk
from trt_bisect.graph.index import Graph
from trt_bisect.tensors import Array


def paired_results(ours: Graph, theirs: Graph) -> dict[str, str]:
    """Their name for each of our computed tensors that has one, in running order."""
    pairs: dict[str, str] = {}
    for index, node in enumerate(ours.nodes):
        other = _counterpart(ours, index, theirs)
        if other is not None and ours.op(index) != "Constant":
            pairs |= dict(zip(node.output, theirs.nodes[other].output, strict=False))
        else:
            pairs |= {name: name for name in ours.writes[index] if name in theirs.producer}
    pairs.pop("", None)
    return pairs


def paired_weights(ours: Graph, theirs: Graph) -> dict[str, str]:
    """For each operand that we compute from weights alone, the weight that they have for it."""
    pairs, constant = {}, ours.data_free(shapes=False)
    for index, node in enumerate(ours.nodes):
        other = _counterpart(ours, index, theirs)
        operands = node.input if other is None else theirs.nodes[other].input
        for name, old in zip(node.input, operands, strict=False):
            if name in constant and _is_weight(theirs, old):
                pairs[name] = old
    return pairs


def stored_weight(graph: Graph, name: str) -> Array | None:
    """The value of an initializer or of a Constant node."""
    tensor = graph.weights.get(name)
    if tensor is None and _is_weight(graph, name):
        tensor = walk.attribute(graph.nodes[graph.producer[name]], "value")
    return None if tensor is None else external.to_array(tensor)


def _is_weight(graph: Graph, name: str) -> bool:
    return name in graph.weights or "Constant" in map(graph.op, graph.producers([name]))


def _counterpart(ours: Graph, index: int, theirs: Graph) -> int | None:
    """A node of the same op that writes the same tensor, or else has the same name."""
    node = ours.nodes[index]
    found = [*theirs.producers(node.output), *theirs.named(node.name)]
    return next((each for each in found if theirs.op(each) == ours.op(index)), None)
