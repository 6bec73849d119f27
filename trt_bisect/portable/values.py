"""Make other values for a model's input, for a call that must differ from another."""

from typing import Any

import numpy as np

# A list of fewer numbers is most often sizes, scales or thresholds.
_FEWEST = 6
_FACTOR = 0.875


def other_values(array: Any) -> Any:
    """Shift an array along its longest axis, and make fractions a little smaller.

    The model must still take the result. So what is sorted along that axis stays as it is, as
    masks, positions and offsets are, and whole numbers are only moved.
    """
    may_be_sizes = array.size < _FEWEST and (array.ndim <= 1 or not array.size)
    if may_be_sizes or array.dtype.kind in "OSU":
        return array
    axis = array.ndim - 1 - int(np.argmax(array.shape[::-1]))
    rows = np.moveaxis(array, axis, 0)
    if not ((rows[1:] >= rows[:-1]).all() or (rows[1:] <= rows[:-1]).all()):
        array = np.roll(array, len(rows) // 3 + 1, axis)
    has_fractions = array.dtype.kind == "f" and (array != np.rint(array)).any()
    return array * array.dtype.type(_FACTOR) if has_fractions else array
