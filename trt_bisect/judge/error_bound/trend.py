"""Find an error that is mostly one factor, or one offset, for the whole tensor.

Rounding scatters, so such an error is a fault even where each element is within its bound. What
can round a whole tensor one way, such as a rounded scalar or truncation, is allowed for.
"""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from trt_bisect.judge.difference import MASKED
from trt_bisect.judge.error_bound.rounding import Slack
from trt_bisect.tensors import Array, cast, is_float

_SAMPLED, _FEWEST = 2**12, 64
# A few outliers, each rounded by itself, would decide the fit.
_TRIMMED = 0.01
# A smaller trend may come of a few roundings in a row. In half units of the last place, of FP16
# or of a coarser type.
_SMALLEST, _FP16_UNIT = 8, 2.0**-11
# The scatter around the trend, as a share of it.
_MOST_SCATTER = 0.75
# Values that are nearly equal round alike, so a trend must hold for many different ones.
_BINS, _FEWEST_BINS = 64, 16
# A draw's own trend is taken for chance up to so many standard errors.
_CHANCE = 4.0
# In a deep model, noise that scatters also tilts the whole tensor, by up to this share of its
# scatter. That tilt does not come alone, so it explains no error that lacks the scatter.
_TILT_OF_SCATTER = 0.25


def points_of(array: Array) -> Array:
    """Take the elements on which a trend is measured."""
    return cast(array.flat[:: array.size // _SAMPLED | 1], np.float64)


@dataclass(frozen=True, eq=False)
class Trend:
    """Says that a tensor is about `expected * factor + offset`."""

    factor: float
    offset: float
    _counts: Array
    """Which of the points were fitted."""
    _expected: Array
    _sizes: Array
    """The norms of the error's two parts: the same for all, and in step with the values."""
    _scatter: float
    """The norm of the rest of the error."""
    _least: float

    @classmethod
    def find(cls, expected: Array, actual: Array, storage: Slack | None) -> "Trend | None":
        """Give the trend that makes up most of an error, if there is one. Both have one shape."""
        if not storage or expected.size < _FEWEST or not is_float(actual.dtype):
            return None
        right, given = points_of(expected), points_of(actual)
        counts = np.isfinite(right) & np.isfinite(given) & (right > MASKED)
        if np.count_nonzero(counts) < _FEWEST:
            return None
        low, high = np.quantile(right[counts], (_TRIMMED, 1 - _TRIMMED))
        counts &= (low <= right) & (right <= high)
        right, given = right[counts], given[counts]
        least = _SMALLEST * max(storage.relative, _FP16_UNIT) * float(np.linalg.norm(right))
        if low == high or not np.linalg.norm(error := given - right) > least:
            return None
        axes = _axes(right)
        sizes = axes @ error
        scatter = float(np.linalg.norm(error - sizes @ axes))
        if scatter > _MOST_SCATTER * np.linalg.norm(sizes):
            return None
        if min(map(_bins_filled, (right, given))) < _FEWEST_BINS or not abs(sizes).max() > least:
            return None
        slope = float(sizes[1] / np.linalg.norm(right - right.mean()))
        offset = float(error.mean() - slope * right.mean())
        return cls(1 + slope, offset, counts, right, abs(sizes), scatter, least)

    def excess(self, drawn: Iterable[Array], one_sided: Iterable[Array], margin: float) -> float:
        """Give its ratio to the largest trend that rounding explains.

        `drawn` has the points of each noisy draw, and `one_sided` those of each run whose only
        errors are the ones that keep their sign.
        """
        axes, allowed = _axes(self._expected), np.zeros(2)
        for moves in map(self._moves, drawn):
            sizes = axes @ moves
            rest = moves - sizes @ axes
            chance = _CHANCE * np.linalg.norm(axes * rest, axis=1)
            allowed = np.maximum(allowed, abs(sizes) - np.maximum(chance, self._tilt(rest)))
        for moves in map(self._moves, one_sided):
            sizes = axes @ moves
            allowed = np.maximum(allowed, np.linalg.norm(sizes) - self._tilt(moves - sizes @ axes))
        return float((self._sizes / np.maximum(self._least, margin * allowed)).max())

    def limit(self, expected: Array, actual: Array, error: Array) -> float:
        """Give an error that some elements exceed, and that as few as can be would without it."""
        is_finite = np.isfinite(error) & (expected > MASKED)
        right, largest = cast(expected[is_finite], np.float64), float(error[is_finite].max())
        scatter = np.abs(actual[is_finite] - right * self.factor - self.offset).max()
        return float(np.clip(1.5 * scatter, 0.5 * largest, 0.9 * largest))

    def _tilt(self, scatter: Array) -> float:
        """Give how much of a run's trend may come of scatter that this error does not have."""
        return _TILT_OF_SCATTER * max(0.0, float(np.linalg.norm(scatter)) - self._scatter)

    def _moves(self, points: Array) -> Array:
        moves = points[self._counts] - self._expected
        return np.where(np.isfinite(moves), moves, 0)


def _axes(values: Array) -> Array:
    """Give the unit vectors of an offset, and of a factor around the mean."""
    both = np.stack([np.ones(values.size), values - values.mean()])
    return np.asarray(both / np.linalg.norm(both, axis=1, keepdims=True))


def _bins_filled(values: Array) -> int:
    span = np.ptp(values) or 1.0
    return len(np.unique(((values - values.min()) / span * _BINS).astype(int)))
