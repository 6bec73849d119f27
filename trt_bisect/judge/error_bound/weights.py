"""Find the weights that are too large to perturb, and where their noise can go instead.

Noise on a billion weights costs many runs of the model. So a product gets the error of its weight
from noise on its channels. Like a weight's rounding, that is the same in every row.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from onnx import NodeProto, TensorProto

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import Graph, external, walk
from trt_bisect.graph.types import TensorType
from trt_bisect.judge.error_bound.rounding import may_be_fp16
from trt_bisect.tensors import FP16_SMALLEST_NORMAL, Shape, cast

LARGE = 2**20
"""From so many elements, a weight is too large to perturb."""
_SAMPLED = 16
# What exporters put between a weight and its product.
_PREPARING = ("Cast", "DequantizeLinear", "Identity", "Reshape", "Transpose")


class Channels(NamedTuple):
    """Holds the shapes of a product's channels, each of which broadcasts over its tensor."""

    summed: Shape
    """Those of its first operand."""
    written: Shape
    """Those of its result."""


class LargeWeights:
    """Holds a graph's large weights, under their own names and as nodes pass them on."""

    def __init__(
        self, graph: Graph, known: Mapping[str, TensorType], precision: Arithmetic
    ) -> None:
        self._known = known
        sources = {n: n for n, x in graph.weights.items() if math.prod(x.dims) >= LARGE}
        fixed = graph.data_free(shapes=False) - graph.outputs.keys()
        for node in graph.nodes:
            is_passed_on = walk.op(node) in _PREPARING and node.output[0] in fixed
            if is_passed_on and node.input[0] in sources:
                sources[node.output[0]] = sources[node.input[0]]
        narrowed = {
            source
            for name, source in sources.items()
            if name in known and may_be_fp16(known[name].element, precision)
        }
        tiny = {name for name in narrowed if _has_tiny_channels(graph.weights[name])}
        self._names = {name for name, source in sources.items() if source not in tiny}

    def __contains__(self, name: str) -> bool:
        return name in self._names

    def channels(self, node: NodeProto) -> Channels | None:
        """Give the channels of a product, if its second operand is a large weight."""
        op, weight = walk.op(node), "".join(node.input[1:2])
        dims = self._known[weight].dims if weight in self and weight in self._known else None
        sizes = [size for size in dims or () if size]
        if len(sizes) < max(2, len(dims or ())):
            return None
        if op == "MatMul":
            return Channels((sizes[-2],), (sizes[-1],))
        if op == "Gemm":
            terms, columns = sizes[::-1] if walk.attribute(node, "transB") else sizes
            return Channels((terms, 1) if walk.attribute(node, "transA") else (terms,), (columns,))
        if op in ("Conv", "ConvTranspose"):
            counts = sizes[0], sizes[1] * walk.attribute(node, "group", 1)
            written, summed = counts if op == "Conv" else counts[::-1]
            ones = (1,) * (len(sizes) - 2)
            return Channels((summed, *ones), (written, *ones))
        return None


def _has_tiny_channels(weight: TensorProto) -> bool:
    """Say whether FP16 would round a whole row or column of a weight as subnormal numbers.

    That error is not in proportion to the values, so only noise on the weight itself has it.
    """
    if weight.data_type not in (TensorProto.FLOAT, TensorProto.DOUBLE, TensorProto.BFLOAT16):
        return False
    values = external.to_array(weight)
    for axis in range(values.ndim):
        others = values.shape[:axis] + values.shape[axis + 1 :]
        if (length := math.prod(others)) < _SAMPLED:
            continue
        places = np.random.default_rng(0).integers(length, size=_SAMPLED)
        some = np.moveaxis(values, axis, -1)[np.unravel_index(places, others)]
        largest = np.abs(cast(some, np.float64)).max(0)
        if ((largest > 0) & (largest < FP16_SMALLEST_NORMAL)).any():
            return True
    return False
