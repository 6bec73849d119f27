"""Work out what INT8 by calibration does to each tensor, given its scale."""

from collections.abc import Container, Mapping
from typing import TypeAlias

import numpy as np

from trt_bisect.graph import Graph, walk
from trt_bisect.graph.pairing import stored_weight
from trt_bisect.judge.error_bound.rounding import is_product
from trt_bisect.tensors import Array, cast, is_float

Scales: TypeAlias = Mapping[str, float]
LEVELS = 127
_EPILOGUES = frozenset(("Add", "BatchNormalization", "Clip", "LeakyRelu", "Relu"))


def weight_scales(graph: Graph, scales: Scales) -> dict[str, Array]:
    """Give the INT8 scales of the weights of products.

    TensorRT takes them from the weights themselves, for a Conv by output channel.
    """
    found = {}
    for node in graph.nodes:
        if not is_product(node) or not any(name in scales for name in node.input):
            continue
        for name in node.input[:2]:
            weight = None if name in scales else stored_weight(graph, name)
            if weight is not None and is_float(weight.dtype) and weight.size:
                axes = tuple(range(walk.op(node) == "Conv", weight.ndim))
                largest = np.abs(cast(weight, np.float32)).max(axes, keepdims=True)
                found[name] = np.asarray(np.where(largest > 0, largest / LEVELS, 1e-30), "f4")
    return found


def fused(graph: Graph, wide: Container[str] = ()) -> set[str]:
    """Find the tensors that most likely stay inside a kernel, and so are never quantised."""
    found: set[str] = set()
    for index, node in enumerate(graph.nodes):
        readers = list(graph.children(index))
        is_alone = len(readers) == 1 and graph.op(readers[0]) in _EPILOGUES
        if not is_alone or (node.name in wide) != (graph.nodes[readers[0]].name in wide):
            continue
        # A kernel adds one product to a tensor that is stored.
        is_first = found.isdisjoint(graph.reads[readers[0]])
        if is_first and (is_product(node) or graph.op(index) in ("Add", "BatchNormalization")):
            found.update(node.output)
    return found
