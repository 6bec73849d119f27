"""Arrays as an engine's inputs and outputs hold them."""

from typing import Any, Tuple

import numpy as np

# For each TensorFormat: the channel axis, the vector's length, and whether channels come last.
LAYOUTS = {
    **{f"CHW{size}": (-3, size, False) for size in (2, 4, 16, 32)},
    **{f"HWC{size}": (-3, size, True) for size in (8, 16)},
    "HWC": (-3, 1, True),
    "DHWC": (-4, 1, True),
    "DHWC8": (-4, 8, True),
    "CDHW32": (-4, 32, False),
}
PLAIN_LAYOUTS = ("LINEAR", "DLA_LINEAR")
DLA_ROW_BYTES = 64


def packed(array: Any, layout: str) -> Any:
    """Padded with zeros."""
    if layout == "LINEAR":
        return np.asarray(array, order="C")
    axis, size, is_last = LAYOUTS.get(layout, (-1, DLA_ROW_BYTES // array.itemsize, True))
    array = np.moveaxis(array.reshape((1,) * (-axis - array.ndim) + array.shape), axis, -1)
    array = np.pad(array, [(0, 0)] * (array.ndim - 1) + [(0, -array.shape[-1] % size)], "constant")
    if not is_last:
        vectors = array.reshape((*array.shape[:-1], array.shape[-1] // size, size))
        array = np.moveaxis(vectors, -2, axis - 1)
    return np.ascontiguousarray(array)


def packed_shape(shape: Tuple[int, ...], dtype: Any, layout: str) -> Tuple[int, ...]:
    return shape if layout == "LINEAR" else tuple(packed(np.empty(shape, dtype), layout).shape)


def unpacked(array: Any, shape: Tuple[int, ...], layout: str) -> Any:
    if layout == "LINEAR":
        return array
    axis, size, is_last = LAYOUTS.get(layout, (-1, 0, True))
    if not is_last:
        array = np.moveaxis(array, axis - 1, -2)
        array = array.reshape((*array.shape[:-2], array.shape[-2] * size))
    channels = ((1,) * -axis + shape)[axis]
    return np.moveaxis(array[..., :channels], -1, axis).reshape(shape).copy()


def quantised(array: Any, scale: float) -> Any:
    return np.clip(np.rint(array / np.float32(scale)), -128, 127).astype("i1")
