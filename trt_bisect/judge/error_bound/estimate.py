"""Pass a tensor by what light draws did to it, or say what else might pass it."""

import enum
from dataclasses import replace

import numpy as np

from trt_bisect.judge.difference import Difference, describe, norm
from trt_bisect.judge.error_bound.light import furthest_moves
from trt_bisect.judge.error_bound.spread import MARGIN, Spread
from trt_bisect.judge.error_bound.trend import Trend
from trt_bisect.tensors import Array

# Another light draw is made while at most this share of the elements is beyond the estimate. They
# may be ill-conditioned rows, which move little in some draws.
_OUTLIERS = 0.01
# The most that an error's norm may be, in norms of a light draw's moves. The elements' own bounds
# would allow far more where the moves are all of one size, as for sums in FP16.
_MOST_OVER_USUAL = 1.5


class Unpassed(enum.Enum):
    """Says what might still pass a tensor."""

    NEEDS_A_LIGHT_DRAW = enum.auto()
    NEEDS_FULL_DRAWS = enum.auto()


class Estimate(Spread):
    """Estimates from light draws what all the full ones would do to one tensor."""

    @property
    def has_kept_shape(self) -> bool:
        """Say whether every draw gave the tensor its expected shape."""
        return len(self.points) == self.draws

    def _furthest(self, moves: Array) -> Array:
        return furthest_moves(moves)

    def likely_allowance(self, floor: Array) -> Array:
        """Give about what the full draws would allow. An estimate is mostly over half of that."""
        return 2 * self.allowance(floor, has_poles=False)

    def judge(
        self,
        name: str,
        actual: Array,
        error: Array,
        floor: Array,
        trend: Trend | None,
        size: float = 0.0,
    ) -> Difference | Unpassed:
        """Give the difference of a tensor that passes, or else what to try next.

        `size` counts as the error's norm, if it is larger.
        """
        is_large = max(size, norm(error)) > _MOST_OVER_USUAL * self.usual + norm(floor)
        allowance = self.allowance(floor, has_poles=False)
        beyond = np.count_nonzero(error > allowance)
        has_trend = trend and trend.excess(self.points, (), MARGIN) > 1
        if beyond > _OUTLIERS * error.size or has_trend or not np.isfinite(error.max(initial=0)):
            return Unpassed.NEEDS_FULL_DRAWS
        if beyond or is_large:
            return Unpassed.NEEDS_A_LIGHT_DRAW
        found = describe(name, self._expected, actual, error, allowance, self.usual)
        return replace(found, trend=(trend.factor, trend.offset) if trend else None)
