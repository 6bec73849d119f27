"""Make other values for a model's input, for a call that must differ from another."""

from typing import Any

import numpy as np

# A last axis of fewer numbers most often holds sizes or coordinates, each with its own range.
_FEWEST = 6
FACTOR = 0.875


def other_values(array: Any) -> Any:
    """Shift an array along its longest axis, and make fractions a little smaller.

    The model must still take the result. So what is sorted along that axis stays in order, as
    masks, positions and offsets are, and whole numbers are only moved. Give it no shape tensor.
    """
    if not array.size or array.dtype.kind in "OSU":
        return array
    lengths = array.shape if array.shape[-1:] >= (_FEWEST,) else array.shape[:-1]
    if lengths:
        axis = len(lengths) - 1 - int(np.argmax(lengths[::-1]))
        rows = np.moveaxis(array, axis, 0)
        if not ((rows[1:] >= rows[:-1]).all() or (rows[1:] <= rows[:-1]).all()):
            array = np.roll(array, len(rows) // 3 + 1, axis)
    has_fractions = array.dtype.kind == "f" and (array != np.rint(array)).any()
    return np.asarray(array * array.dtype.type(FACTOR)) if has_fractions else array
