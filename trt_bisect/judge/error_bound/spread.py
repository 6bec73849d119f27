"""Sum up how far the noisy draws have moved one tensor, and turn that into an allowance."""

import numpy as np

from trt_bisect.judge.difference import distance, norm, sample_of
from trt_bisect.judge.error_bound.rounding import Slack
from trt_bisect.judge.error_bound.trend import points_of
from trt_bisect.tensors import Array, is_float

MARGIN = 2.0
# An element is near a pole if it moves this much, for its tensor and for its own value.
_POLE_OVER_MODEST, _POLE_OF_VALUE, _FEW = 30.0, 0.05, 4
# An ordinary element is at this quantile, and not the median, since half may be 0 after a Relu.
_MANY, _ORDINARY, _ALIKE = 2**12, 0.8, 1.5
_FP32_TINY = float(np.finfo(np.float32).tiny)


class Spread:
    """Records what the draws so far did to one tensor."""

    def __init__(self, expected: Array) -> None:
        self._expected, self._squares = expected, 0.0
        self.draws = 0
        self.largest: Array = np.broadcast_to(0.0, expected.shape)
        """The largest move of each element."""
        self.shape_moves: Array | None = None
        """How far each dimension moved, if a near tie decides the shape."""
        self.points: list[Array] = []
        """Those of each draw on which a trend is measured."""

    @property
    def usual(self) -> float:
        """Give the norm of one draw's moves."""
        return float((self._squares / self.draws) ** 0.5) if self.draws else 0.0

    def add(self, drawn: Array, gain: float) -> None:
        """Count one draw, whose moves are scaled up by `gain`."""
        expected = self._expected
        self.draws += 1
        if drawn.shape != expected.shape:
            if drawn.ndim == expected.ndim:
                moves = np.abs(np.subtract(drawn.shape, expected.shape)) * gain
                so_far = 0 if self.shape_moves is None else self.shape_moves
                self.shape_moves = np.maximum(so_far, moves)
            return
        moved = distance(expected, drawn)
        moved *= gain
        self._squares += norm(moved) ** 2
        moved = self._furthest(moved)
        self.largest = np.maximum(self.largest, moved, out=moved)
        if is_float(expected.dtype):
            right = points_of(expected)
            with np.errstate(all="ignore"):
                self.points.append(right + (points_of(drawn) - right) * gain)

    def _furthest(self, moves: Array) -> Array:
        return moves

    def typical_excess(self, actual: Array) -> float:
        """Give how many times as far as the draws an ordinary element is off. 0 if they cannot say.

        They can if the tensor is large and they are alike, which shows that many roundings add up.
        """
        if self._expected.size < _MANY or len(self.points) < self.draws:
            return 0.0
        right = points_of(self._expected)
        error, *moves = (
            float(np.quantile(distance(right, each), _ORDINARY, method="lower"))
            for each in (points_of(actual), *self.points)
        )
        return error / max(moves) if 0 < max(moves) <= _ALIKE * min(moves) < np.inf else 0.0

    def allowance(self, floor: Array, *, has_poles: bool) -> Array:
        """Give how far each element may be off. It is added to `floor`, in place."""
        expected, largest = self._expected, self.largest
        if not is_float(expected.dtype):
            return np.asarray(MARGIN * largest)
        # The modest move covers elements that the draws happened to move very little.
        usual = modest(largest)
        floor += MARGIN * (largest + usual)
        if not has_poles:
            return np.asarray(floor)
        # No number of draws bounds an element that is near a pole.
        stands_out = largest > _POLE_OVER_MODEST * usual * (expected.size > _FEW)
        return np.where(stands_out & (largest > _POLE_OF_VALUE * np.abs(expected)), np.inf, floor)


def storage_floor(slack: Slack | None, expected: Array) -> Array:
    """Give what storing each element may cost, by itself."""
    if slack is None:
        return np.zeros(expected.shape)
    size = np.array(expected, np.float64)
    if not np.isfinite(np.abs(size, out=size).max(initial=0)):
        size[~np.isfinite(size)] = 0
    size *= slack.relative
    size += slack.subnormal + _FP32_TINY
    return size


def modest(moves: Array) -> float:
    """Give a typical small move. A mask of -1e38 or one flipped tie would set the mean."""
    sample = sample_of(moves)
    moved = sample[np.isfinite(sample) & (sample > 0)]
    return (
        float(np.quantile(moved, 0.25, method="lower") * moved.size / sample.size)
        if moved.size
        else 0.0
    )
