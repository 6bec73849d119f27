"""Say whether a guess could have hit the user's wrong values by chance.

Hundreds of guesses are made, and a fault of the engine can give the same few labels, the same one
number or the same saturated values as one of them.
"""

import math
from collections.abc import Iterable

import numpy as np

from trt_bisect.judge.difference import distance, norm, sample_of
from trt_bisect.tensors import Array, cast

_ENOUGH_BITS, _BITS_OF_A_FLOAT = 16, 23
# Smaller errors than this share of the largest may be rounding.
_PLAINLY_WRONG = 0.05
_NEARLY_WHOLE = 1e-3


class Chance:
    """Counts what there is to get right in the wrong elements of some outputs."""

    def __init__(self, outputs: Iterable[tuple[Array, Array]]) -> None:
        """Each output is a pair of the expected values and the user's."""
        self._fractions, self._whole_bits, self._error = 0, 0.0, 0.0
        for expected, actual in outputs:
            if expected.size and actual.size and expected.dtype.kind not in "OSU":
                self._count(cast(expected, np.float64).ravel(), cast(actual, np.float64).ravel())

    def _count(self, expected: Array, actual: Array) -> None:
        size = min(expected.size, actual.size)
        error = (
            distance(expected[:size], actual[:size])
            if expected.size <= actual.size
            else np.ones(size)
        )
        error[~np.isfinite(error)] = 0
        self._error = max(self._error, norm(error) / (norm(expected) or 1.0))
        wrong = sample_of(actual[:size][error > _PLAINLY_WRONG * error.max()])
        wrong, scale = wrong[np.isfinite(wrong)], min(1.0, norm(expected) or 1.0)
        is_whole = np.abs(wrong - np.rint(wrong)) <= _NEARLY_WHOLE * scale
        self._fractions += len(np.unique(wrong[~is_whole]))
        if kinds := len(np.unique(np.rint(wrong[is_whole]))):
            # There are more values to choose from than those that are seen, so each counts twice.
            self._whole_bits += 2 * np.count_nonzero(is_whole) * math.log2(kinds)

    def is_ruled_out(self, error: float) -> bool:
        """Say so for a guess that leaves this relative error. 0 asks whether any guess could do."""
        each = math.log2(max(self._error / error, 1)) if error else _BITS_OF_A_FLOAT
        return self._fractions * min(each, _BITS_OF_A_FLOAT) + self._whole_bits >= _ENOUGH_BITS
