"""Pass the outputs for one sample by the error bound of another, which has passed.

Draws cost many runs of the model, and similar values round alike at any shape. So outputs that are
no further off than that sample's need none. This can pass outputs, and never fail them.
"""

from collections.abc import Mapping
from functools import partial

import numpy as np

from trt_bisect.judge.difference import Difference, distance, norm, relative
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.shipping import shortfall
from trt_bisect.tensors import Array, Tensors, in_common, is_float

_TIMES_AS_FAR = 2.0
# A slice with fewer elements says little of its neighbours at another shape.
_ENOUGH = 8


class BorrowedBound:
    def __init__(self, bound: ErrorBound, differences: Mapping[str, Difference]) -> None:
        """Borrow the bound of a sample that has passed it with these `differences`."""
        self._bound, self._differences = bound, differences

    def passes(self, expected: Tensors, actual: Tensors) -> bool:
        given = in_common(expected, actual)
        return all(self._passes(name, expected[name], array) for name, array in given.items())

    def _passes(self, name: str, expected: Array, actual: Array) -> bool:
        if expected.shape != actual.shape:
            return False
        if not (error := distance(expected, actual)).any():
            return True
        before = self._differences.get(name)
        if not before or not is_float(expected.dtype) or len(before.expected_shape) != error.ndim:
            return False
        if self._bound.has_lost_terms(name):  # Other values, or a shorter sum, may lose nothing.
            return False
        return (
            relative(error, expected) <= _TIMES_AS_FAR * before.relative_error
            and bool((error <= self._allowance(name, expected)).all())
            and bool(before.trend or not self._bound.trend(name, expected, actual))
            and not shortfall(expected, actual, partial(self._bound.columns.groups, name))
        )

    def _allowance(self, name: str, expected: Array) -> Array:
        """Give each element the least of the largest allowances in its row, column and so on."""
        own = self._bound.allowance_so_far(name)
        own = np.where(np.isfinite(own), own, 0)
        allowance = own.max(initial=0, keepdims=True)
        for axis, size in enumerate(own.shape):
            if size == expected.shape[axis] > 1 and own.size >= _ENOUGH * size:
                others = tuple(each for each in range(own.ndim) if each != axis)
                allowance = np.minimum(allowance, own.max(others, keepdims=True))
        # Smaller values round less, so the bound of a far larger sample would hide a fault.
        scale = min(1.0, _TIMES_AS_FAR * _size(expected) / (_size(self._bound.expected[name]) or 1))
        return np.asarray(scale * allowance + self._bound.floor(name, expected))


def _size(array: Array) -> float:
    """Give the root mean square of an array's elements."""
    return float(norm(array) / max(1, array.size) ** 0.5)
