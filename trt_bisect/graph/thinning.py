"""Choose which inner tensors to look at, in a model that has too many.

The graph is divided at places where little data passes, and all that passes there is kept. So each
stretch between two such places can be run, and judged, from kept tensors alone.
"""

import heapq
from collections.abc import Mapping

import numpy as np

from trt_bisect.graph.index import Graph


def thinned(graph: Graph, sizes: Mapping[str, int], most: float) -> set[str]:
    """Choose those of the tensors in `sizes` that divide the graph best, and come to `most`."""
    names = [name for name in sizes if name in graph.consumers]
    written = np.array([graph.producer[name] for name in names], int)
    last_read = np.array([graph.consumers[name][-1] for name in names], int)
    weights = np.array([sizes[name] for name in names], float)
    count = len(graph.nodes)
    # Place p lies after node p. A tensor passes it from its writer up to its last reader.
    passing = (
        np.bincount(written, weights, count) - np.bincount(last_read, weights, count)
    ).cumsum()
    # A stretch counts by the tensors in it, and not by its arithmetic on shapes.
    before = np.bincount([*written, *graph.producers(graph.outputs)], minlength=count).cumsum()
    is_kept, stretches = np.zeros(len(names), bool), list[tuple[float, int, int, int]]()

    def offer(first: int, end: int) -> None:
        places = np.arange(first, end)
        start = before[first - 1] if first else 0
        smaller_half = np.minimum(before[places] - start, before[end] - before[places])
        if (splits := smaller_half > 0).any():
            costs = passing[places[splits]] / smaller_half[splits]
            heapq.heappush(stretches, (costs.min(), places[splits][costs.argmin()], first, end))

    offer(0, count - 1)
    while stretches:
        _, place, first, end = heapq.heappop(stretches)
        is_new = (written <= place) & (place < last_read) & ~is_kept
        if (cost := weights[is_new].sum()) <= most:
            most -= cost
            is_kept |= is_new
            offer(first, place)
            offer(place + 1, end)
    return {name for name, kept in zip(names, is_kept, strict=True) if kept}
