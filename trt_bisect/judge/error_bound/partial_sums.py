"""Model the error of a product whose kernel keeps its running sum in FP16.

Each rounding is relative to the sum so far, which can be far larger than the result: an edge
filter on a smooth image adds up much that it later takes away. So the error is drawn as a
multiple of a partial sum: the same product, with one operand scaled down and 0 from some term on.

Below 6e-5, FP16 has steps of one size, 6e-8. A tiny sum is rounded to those, however small it is.
"""

import math
from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from trt_bisect.graph import walk
from trt_bisect.graph.types import TensorType
from trt_bisect.tensors import Array, Shape

# Tensor cores add up at least this many channels before they round.
AT_ONCE = 8
_FEWEST_ROUNDINGS = 4
# The root mean square of FP16's relative rounding error.
TYPICAL_ERROR = 0.42 * 2.0**-11
SUBNORMAL_STEP = 2.0**-24
_GOLDEN = (math.sqrt(5) - 1) / 2
ORDERS = 2
"""Successive draws sum with the channels innermost, and outermost."""
PLACES = 8
"""How many partial sums give the typical error well enough to pass a tensor."""
TIMES_TYPICAL = 1.5
"""They excuse a tensor only if its whole error is at most this many times that."""


@dataclass(frozen=True)
class PartialSum:
    """Describes the terms of one product's sum, and the error of adding them up in FP16."""

    slot: int
    """The operand to scale."""
    shape: Shape
    """Of the terms, channels first, so that it broadcasts over that operand."""

    @property
    def roundings(self) -> int:
        return math.ceil(self.shape[0] / AT_ONCE) * math.prod(self.shape[1:])

    @property
    def relative_error(self) -> float:
        """Give what all the roundings typically add up to, as a part of the running sum."""
        return TYPICAL_ERROR * math.sqrt(self.roundings)

    @property
    def tiny_error(self) -> float:
        """Give what the roundings typically add up to, for a sum that stays subnormal."""
        return SUBNORMAL_STEP * math.sqrt(self.roundings / 12)

    @property
    def depends_on_order(self) -> bool:
        return math.prod(self.shape[1:]) > 1

    def shares(self, draw: int, size: float) -> Array:
        """Give a factor for each term, which turns the product into one draw's error.

        At a `size` of 1, the draws of one order average out at the real error.
        """
        terms = math.prod(self.shape)
        place = np.arange(terms).reshape(self.shape)
        if not draw % ORDERS:
            place = np.moveaxis(place.reshape(*self.shape[1:], self.shape[0]), -1, 0)
        end = terms * ((0.5 + draw // ORDERS * _GOLDEN) % 1)
        return np.asarray((place < end) * size * self.relative_error)


def partial_sum(node: NodeProto, known: Mapping[str, TensorType]) -> PartialSum | None:
    """Describe a product's sum.

    Gives None for any other op, or if the node adds up few terms, or their number is not known.
    """
    op = walk.op(node)
    if op not in ("Conv", "ConvTranspose", "Gemm", "MatMul"):
        return None
    left, right = ((known[n].dims if n in known else None) or (None,) for n in node.input[:2])
    slot, dims = 1, right[1:]
    if op == "ConvTranspose":
        dims = (right[0], 1, *right[2:])
    elif op == "MatMul":
        slot, dims = 0, (left[-1] or right[-2:][0],)
    elif op == "Gemm":
        terms = right[-1 if walk.attribute(node, "transB") else 0]
        slot, dims = 0, (terms, 1) if walk.attribute(node, "transA") else (terms,)
    found = PartialSum(slot, tuple(size or 0 for size in dims))
    return found if dims and found.roundings >= _FEWEST_ROUNDINGS else None
