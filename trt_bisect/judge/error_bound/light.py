"""Make a draw that costs about two runs of the model, and estimate the full bound from it.

Its noise is one multiplication of each tensor, by factors that repeat. That leaves out some of
what a full draw has, so by itself it can pass an output and never fail one.
"""

import math
from functools import lru_cache

import numpy as np
from onnx import NodeProto, TensorProto

from trt_bisect.graph.types import TensorType
from trt_bisect.judge.difference import sample_of
from trt_bisect.judge.error_bound.partial_sums import AT_ONCE, TYPICAL_ERROR
from trt_bisect.judge.error_bound.perturb import TABLE_SIZE, Perturber
from trt_bisect.judge.error_bound.rounding import Slack
from trt_bisect.judge.error_bound.weights import Channels
from trt_bisect.tensors import Array, cast

FIRST_OPSET = 10  # The first whose Slice takes its range as operands.
_LONGEST_PERIOD, _SHORTEST_PERIOD = TABLE_SIZE // 2, 256
# The furthest of all draws is 2 times their geometric mean for one node, and over 4 times for many.
_FURTHEST_OVER_MEAN = 2.5
# The mean of fewer moves than this is mostly chance.
_ENOUGH = 32
# Where an estimate fits, a tenth of one draw's moves are below 0.095 of it. Half that is no chance.
_LOW, _LOW_MOVE = 0.1, 0.05


class LightPerturber(Perturber):
    """Perturbs each FP32 tensor of a known shape with one multiplication."""

    def __init__(self, prefix: str, opset: int) -> None:
        super().__init__(prefix, opset, prefers_table=True)
        self._factors: dict[tuple[float, float], str] = {}

    def perturb(
        self, source: str, slack: Slack, kind: TensorType, may_be_huge: bool = False
    ) -> str:
        period = _period(kind.size or 0)
        if self.is_in_body or kind.element == TensorProto.DOUBLE or not period:
            return super().perturb(source, slack, kind, may_be_huge)
        if may_be_huge:
            return self.emit("Identity", source)
        start = self._start(TABLE_SIZE - period)
        ends = (self._constant(at, "int64", rank=1) for at in (start, start + period))
        factors = self.emit("Slice", self._factors_for(slack), *ends)
        rows = self.emit("Reshape", source, self._array(np.array([-1, period], np.int64)))
        shape = self._array(np.array(kind.dims, np.int64))
        return self.emit("Reshape", self.emit("Mul", rows, factors), shape)

    def weight_error(
        self, product: NodeProto, relative: float, channels: Channels, element: int
    ) -> None:
        """Scale the channels of the first operand, which saves a second product.

        Each result gets the same spread, but columns with like weights move together.
        """
        ones = np.ones(channels.summed, np.float64 if element == TensorProto.DOUBLE else np.float32)
        factors = self.perturb(self._array(ones), Slack(relative), TensorType(element, ones.shape))
        product.input[0] = self.emit("Mul", product.input[0], factors)

    def long_sum_error(self, product: NodeProto, kind: TensorType) -> str:
        """Add the usual error of a sum of so many terms, as a full draw's partial sums do."""
        emit, result = self.emit, product.output[0]
        each = self._scaled(TYPICAL_ERROR / math.sqrt(AT_ONCE), "sums")
        signs = self._signs(next(self._noises(result, kind.size)))
        sizes = emit("Mul", signs, emit("Mul", emit("Sqrt", self._terms(product)), each))
        usual = emit("Where", self._is_finite(result), result, self._constant(0))
        return emit("Add", super().long_sum_error(product, kind), emit("Mul", usual, sizes))

    def _factors_for(self, slack: Slack) -> str:
        if (key := (slack.relative, slack.truncation)) not in self._factors:
            spread = self.emit("Mul", self._table(), self._scaled(slack.relative))
            self._factors[key] = self.emit("Add", spread, self._centre(slack))
        return self._factors[key]


@lru_cache(maxsize=256)
def _period(size: int) -> int:
    """Give the longest run of factors that fills a tensor evenly, or 0 if all are too short."""
    if size <= _LONGEST_PERIOD:
        return size
    return next((n for n in range(_LONGEST_PERIOD, _SHORTEST_PERIOD, -1) if not size % n), 0)


def furthest_moves(moves: Array) -> Array:
    """Estimate how far all the draws would move each element, from how far one did.

    An element is taken to move as its row, its column and so on do. Their geometric means are
    used, so that a few large moves, as at a flipped tie, widen nothing else. Where moves differ
    in some other way, as those of probabilities do, the estimate is lowered to fit the small ones.
    """
    moves = cast(moves, np.float32)
    has_moved = (moves > 0) & (moves < np.inf)
    if (total := np.count_nonzero(has_moved)) < _ENOUGH:
        return moves
    counts, logs = has_moved.astype(np.float32), np.where(has_moved, moves, np.float32(1))
    mean = float(np.log(logs, out=logs).sum(dtype=np.float64)) / total
    pooled = np.full((1,) * moves.ndim, _FURTHEST_OVER_MEAN * math.exp(mean), np.float32)
    caps = []
    for axis in (n for n, size in enumerate(moves.shape) if size > 1):
        others = tuple(n for n in range(moves.ndim) if n != axis)
        moved = counts.sum(others, keepdims=True)
        own = logs.sum(others, keepdims=True) / np.maximum(moved, 1) - mean
        pooled = pooled * np.exp(np.where(moved >= _ENOUGH, own, 0))
        caps.append(np.where(moved >= _ENOUGH, moves.max(others, keepdims=True), np.inf))
    counts *= pooled
    for cap in caps:  # A large row and a large column need not multiply where they cross.
        np.minimum(counts, cap, out=counts)
    some, estimates = sample_of(moves), sample_of(counts)
    if (ratios := some[estimates > 0] / estimates[estimates > 0]).size:
        counts *= min(1.0, float(np.quantile(ratios, _LOW)) / _LOW_MOVE)
    return np.maximum(moves, counts, out=counts)
