"""Bound one node's own error by a formula, with no draw. It can pass a tensor, and never fail one.

It counts only some of the noise that the draws have, so what passes would pass those too.
"""

from dataclasses import dataclass

import numpy as np

from trt_bisect.judge.difference import Difference, norm, sample_of
from trt_bisect.judge.error_bound.draws import STRENGTH, STRENGTH_OF_SUMS
from trt_bisect.judge.error_bound.masks import HUGE
from trt_bisect.judge.error_bound.partial_sums import TIMES_TYPICAL
from trt_bisect.judge.error_bound.rounding import Slack
from trt_bisect.judge.error_bound.spread import MARGIN, modest
from trt_bisect.judge.error_bound.trend import Trend
from trt_bisect.tensors import Array, cast, is_float

# The furthest of all draws comes at least this near to the noise's amplitude.
_REACHED = 0.9 * STRENGTH
# Less for a partial sum, since other noise may work against it in the few draws near its largest.
_REACHED_BY_SUMS = 0.75 * STRENGTH_OF_SUMS
# Elements at a time, so that each step finds the last one's result in the processor's cache.
_BLOCK = 2**16
_NO_SLACK = Slack(0.0)
_UNDERFLOWS = 1e-25


@dataclass(frozen=True)
class Formula:
    """Holds the slack of one node."""

    storage: Slack | None
    """None if its result is no float, and so must be exact."""
    result: Slack = _NO_SLACK
    operands: Slack = _NO_SLACK

    def passing(
        self,
        name: str,
        actual: Array,
        expected: Array,
        sensitivity: Array | None = None,
        sums: Array | None = None,
        typical_of_sums: Array | None = None,
    ) -> Difference | None:
        """Give the difference of a tensor that passes, or None if the formula cannot tell.

        The terms after `expected` are those of `sensitivity.model_for`.
        """
        if expected.shape != actual.shape:
            return None
        if not self.storage or expected.dtype != np.float32 or not is_float(actual.dtype):
            is_same = np.array_equal(expected, actual)
            return Difference(name, actual.shape, actual.shape, is_wrong=False) if is_same else None
        if Trend.find(expected, actual, self.storage):
            return None
        passed = self._by_elements(name, self.storage, actual, expected, sensitivity, sums)
        if passed and typical_of_sums is not None:
            error = passed.relative_error * (norm(expected) or 1.0)
            return passed if error <= TIMES_TYPICAL * norm(typical_of_sums) else None
        return passed

    def _by_elements(
        self,
        name: str,
        storage: Slack,
        actual: Array,
        expected: Array,
        sensitivity: Array | None,
        sums: Array | None,
    ) -> Difference | None:
        flat = [x.reshape(-1) for x in (actual, expected, sensitivity, sums) if x is not None]
        used = largest = squares = total = 0.0
        unequal, least = 0, None
        with np.errstate(all="ignore"):
            for start in range(0, expected.size, _BLOCK):
                given, right, *more = (x[start : start + _BLOCK] for x in flat)
                given = cast(given, np.float32)
                error = np.abs(right - given)
                if np.isnan(worst := error.max()):
                    error[right == given] = 0  # The same infinity.
                    worst = error.max()
                total += _sum_of_squares(right)
                if not worst:
                    continue
                if least is None:
                    least = modest(self._reach(*map(sample_of, flat[1:])))
                allowance = MARGIN * (self._reach(right, *more) + least)
                allowance += storage.relative * _size(right) + storage.subnormal
                if not (share := np.fmax.reduce(error / allowance)) <= 1 or np.isnan(worst):
                    return None
                used, largest = max(used, float(share)), max(largest, float(worst))
                unequal += int(np.count_nonzero(error))
                squares += _sum_of_squares(error)
        return Difference(
            name,
            expected.shape,
            actual.shape,
            is_wrong=False,
            unequal_elements=unequal,
            largest_error=largest,
            relative_error=(squares / (total or 1.0)) ** 0.5,
            allowance_used=used,
        )

    def _reach(
        self, expected: Array, sensitivity: Array | None = None, sums: Array | None = None
    ) -> Array:
        """Give how far the draws would move each element, at the least."""
        size = _size(expected)
        reach = _REACHED * self.result.relative * size
        # As in `Perturber.perturb`. It is slow, so the first try does without.
        if sensitivity is not None and (step := self.result.subnormal):
            reach += _REACHED * step * size / (size + 2 * step**2 / size)
        if self.result.absolute:
            reach = np.maximum(reach, _REACHED * self.result.absolute)
        if sensitivity is not None:
            moved = _REACHED * self.operands.relative * _size(sensitivity)
            reach = np.maximum(reach, moved) + 2 * self.operands.truncation * size
        return reach if sums is None else np.maximum(reach, _REACHED_BY_SUMS * _size(sums))


def _size(values: Array) -> Array:
    """Give magnitudes, with 0 for NaN, infinity and a mask's huge values, which get no noise."""
    size: Array = np.abs(values)
    return size if size.max() < HUGE else np.where(size < HUGE, size, 0)


def _sum_of_squares(values: Array) -> float:
    quick = float(np.square(values).sum())
    return quick if _UNDERFLOWS < quick < np.inf else norm(values) ** 2
