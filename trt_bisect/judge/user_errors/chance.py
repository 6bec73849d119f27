"""Say whether a guess could have hit the user's wrong values by chance.

Hundreds of guesses are made, and a fault of the engine can give the same few labels, the same one
number or the same saturated values as one of them.
"""

import math

import numpy as np

from trt_bisect.judge.difference import distance, norm, sample_of
from trt_bisect.tensors import Array, Tensors, cast, is_float

# Each further mistake multiplies the number of guesses.
_ENOUGH_BITS, _BITS_OF_A_MISTAKE = 16, 8
_BITS_OF_A_FLOAT, _BITS_OF_A_MAGNITUDE, _SAME_MAGNITUDE = 23, 5, 4.0
# Smaller errors than this share of the largest may be rounding.
PLAINLY_WRONG = 0.05
_NEARLY_WHOLE = 1e-3
_MOST_ITEMS = 64
# There are more whole values to choose from than those that are seen, above all for labels.
_WEIGHT_OF_LABELS, _WEIGHT_OF_SATURATED = 2.0, 1.5


class Chance:
    """Counts what there is to get right in the wrong elements of some outputs."""

    def __init__(self, expected: Tensors, actual: Tensors) -> None:
        self._fractions, self._whole_bits, self._error = 0, 0.0, 0.0
        self._tiny: dict[str, tuple[Array, Array]] = {}
        """The places and values of what a saturated softmax or sigmoid has left above 0."""
        for name, array in actual.items():
            if array.size and expected[name].size and expected[name].dtype.kind not in "OSU":
                with np.errstate(all="ignore"):
                    self._count(name, expected[name], array)

    def is_ruled_out(self, error: float, mistakes: int = 1, results: Tensors | None = None) -> bool:
        """Say so for a guess that leaves this relative error, and gives these results.

        An error of 0, with no results, asks whether any guess could be good enough.
        """
        each = math.log2(max(self._error / error, 1)) if error else _BITS_OF_A_FLOAT
        bits = self._fractions * min(each, _BITS_OF_A_FLOAT) + self._whole_bits
        for name, (places, values) in self._tiny.items():
            if results is None:
                bits += _BITS_OF_A_MAGNITUDE * len(places) * (not error)
            elif results[name].size > places.max(initial=0):
                near = _is_same_magnitude(results[name].ravel()[places], values)
                bits += _BITS_OF_A_MAGNITUDE * int(np.count_nonzero(near))
        return bits >= _ENOUGH_BITS + _BITS_OF_A_MISTAKE * (mistakes - 1)

    def _count(self, name: str, expected: Array, actual: Array) -> None:
        weight = _WEIGHT_OF_SATURATED if is_float(expected.dtype) else _WEIGHT_OF_LABELS
        expected, actual = cast(expected, np.float64), cast(actual, np.float64)
        if actual.size >= expected.size:
            actual = actual.ravel()[: expected.size].reshape(expected.shape)
        else:  # No fault of the engine gives that, so every element counts.
            expected = actual + 1
        error = np.nan_to_num(distance(expected, actual), posinf=0.0)
        self._error = max(self._error, norm(error) / (norm(expected) or 1.0))
        is_wrong = error > PLAINLY_WRONG * error.max()
        slack = _NEARLY_WHOLE * min(1.0, norm(expected) or 1.0)
        is_whole = np.abs(actual - np.rint(actual)) <= slack
        self._fractions += len(np.unique(sample_of(actual[is_wrong & ~is_whole])))
        self._whole_bits += weight * _bits_of(np.where(is_whole, np.rint(actual), np.inf), is_wrong)
        is_tiny = (actual > 0) & (actual <= slack) & ~_is_same_magnitude(actual, expected)
        places = sample_of(np.flatnonzero(is_tiny))
        values, firsts = np.unique(actual.ravel()[places], return_index=True)
        self._tiny[name] = places[firsts], values


def _is_same_magnitude(first: Array, second: Array) -> Array:
    return np.asarray((first < _SAME_MAGNITUDE * second) & (second < _SAME_MAGNITUDE * first))


def _bits_of(whole: Array, is_wrong: Array) -> float:
    """Give the information in the wrong items of whole numbers. Other values are given as inf."""
    if whole.ndim > 1:  # A fault that gives each item the same pattern has one pattern to hit.
        rows = whole.reshape(len(whole), -1)[is_wrong.reshape(len(whole), -1).any(1)]
        distinct = {row.tobytes(): row for row in rows[:_MOST_ITEMS] + 0.0}
        values = np.concatenate([np.zeros(0), *distinct.values()])
    else:
        values = whole[is_wrong]
    counts = np.unique(sample_of(values[np.isfinite(values)]), return_counts=True)[1]
    entropy = float((counts * np.log2(counts.sum() / counts)).sum())
    return min(entropy, int(np.count_nonzero(is_wrong)) * math.log2(whole.size))
