"""Find where the ops of a subgraph recur, wired in the same way."""

from collections import deque
from collections.abc import Collection, Iterator

from trt_bisect.graph.index import Graph


def counterparts(graph: Graph, start: int, other: int, within: Collection[int]) -> dict[int, int]:
    """If `other` stands for `start`, the node that stands for each of `within`, where one does.

    Attributes and shapes may differ, as they do between the stages of a model.
    """
    found, taken, waiting = {start: other}, {other}, deque([start])
    while waiting:
        node = waiting.popleft()
        for ours, theirs in _adjacent(graph, node, found[node], within):
            is_new = ours in within and ours not in found and theirs not in taken
            if is_new and graph.op(ours) == graph.op(theirs):
                found[ours] = theirs
                taken.add(theirs)
                waiting.append(ours)
    return found


def _adjacent(
    graph: Graph, ours: int, theirs: int, within: Collection[int]
) -> Iterator[tuple[int, int]]:
    """The writers of each pair of their tensors, and the readers of one op in their order."""
    for tensors in (graph.reads, graph.writes):
        for first, second in zip(tensors[ours], tensors[theirs], strict=False):
            yield from zip(graph.producers([first]), graph.producers([second]), strict=False)
            if first in graph.weights or "Constant" in map(graph.op, graph.producers([first])):
                continue  # Nodes that share a weight need not be near each other.
            readers, others = (graph.consumers.get(name, []) for name in (first, second))
            for op in dict.fromkeys(graph.op(index) for index in readers if index in within):
                alike = ([i for i in each if graph.op(i) == op] for each in (readers, others))
                yield from zip(*alike, strict=False)
