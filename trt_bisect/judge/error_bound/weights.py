"""Find the weights that are too large to perturb, and where their noise can go instead.

Noise on a billion weights costs many runs of the model. A product gets the same spread from noise
on the channels of its other operand. Like a weight's rounding, that is the same in every row.
"""

import math
from collections.abc import Mapping
from dataclasses import replace

import numpy as np
from onnx import NodeProto

from trt_bisect.graph import Graph, external, walk
from trt_bisect.graph.types import PORTABLE_TYPES, TensorType
from trt_bisect.judge.error_bound.rounding import Slack
from trt_bisect.tensors import Shape, cast, is_float

_LARGE, _SAMPLED = 2**20, 2**10
# What exporters put between a weight and its product.
_PREPARING = ("Cast", "DequantizeLinear", "Identity", "Reshape", "Transpose")


class LargeWeights:
    """Holds a graph's large weights, under their own names and as nodes pass them on."""

    def __init__(self, graph: Graph, known: Mapping[str, TensorType]) -> None:
        self._known = known
        self._sources = {n: x for n, x in graph.weights.items() if math.prod(x.dims) >= _LARGE}
        fixed = graph.data_free(shapes=False)
        for node in graph.nodes:
            is_passed_on = walk.op(node) in _PREPARING and node.output[0] in fixed
            if is_passed_on and node.input[0] in self._sources:
                self._sources[node.output[0]] = self._sources[node.input[0]]

    def __contains__(self, name: str) -> bool:
        return name in self._sources

    def channels(self, node: NodeProto) -> Shape | None:
        """Give the shape of the channels over which a product sums a large weight, if it does.

        That shape broadcasts over the product's first operand.
        """
        op, weight = walk.op(node), "".join(node.input[1:2])
        dims = self._known[weight].dims if weight in self and weight in self._known else None
        sizes = [size for size in dims or () if size]
        if len(sizes) < max(2, len(dims or ())):
            return None
        if op == "MatMul":
            return (sizes[-2],)
        if op == "Gemm":
            terms = sizes[walk.attribute(node, "transB", 0)]
            return (terms, 1) if walk.attribute(node, "transA") else (terms,)
        if op in ("Conv", "ConvTranspose"):
            count = sizes[1] * walk.attribute(node, "group", 1) if op == "Conv" else sizes[0]
            return (count, *[1] * (len(sizes) - 2))
        return None

    def as_relative(self, name: str, slack: Slack) -> Slack:
        """Turn the slack of a weight's subnormal numbers into a share of its typical value."""
        source = self._sources[name]
        if not slack.subnormal or source.data_type not in PORTABLE_TYPES:
            return replace(slack, subnormal=0.0)
        values = external.to_array(source).reshape(-1)
        some = np.abs(cast(values[:: values.size // _SAMPLED | 1], np.float64))
        size = float(some[some > 0].mean()) if is_float(values.dtype) and some.any() else math.inf
        share = slack.subnormal / max(size, 4 * slack.subnormal)
        return replace(slack, relative=slack.relative + share, subnormal=0.0)
