"""Undo the usual mistakes in code that reads an engine's results."""

import math
from collections.abc import Iterator

import numpy as np

from trt_bisect.loading.outputs import Given
from trt_bisect.tensors import Array, DType, Shape, cast, format_shape, is_float

BUFFER_TYPES = tuple(map(np.dtype, ("float32", "float16", "float64", "int32", "int64", "uint8")))
_TELLING_ZEROS = 8


def plain_reading(given: Given, expected: Array, dtype: DType) -> Array:
    """Give the output as the user's code takes it. `dtype` is the model's type for it."""
    array = given.array
    if given.is_raw:
        # TensorRT 8 narrows INT64, and every version narrows FP64.
        narrowed = {"int64": "int32", "float64": "float32"}.get(dtype.name, dtype)
        for each in (dtype, np.dtype(narrowed)):
            if array.size == expected.size * each.itemsize:
                return array.view(each).reshape(expected.shape)
        return _reinterpret(array, dtype)
    if given.is_printed and array.size == expected.size == 1:
        array = array.reshape(expected.shape)  # trtexec has no agreed way to write a scalar.
    if given.is_printed and array.shape == expected.shape and is_float(expected.dtype):
        with np.errstate(all="ignore"):
            return np.where(np.isclose(array, expected, rtol=6e-6, atol=0), expected, array)
    return array


def misreadings(
    name: str, given: Given, expected: Array, dtype: DType
) -> Iterator[tuple[tuple[str, ...], Array]]:
    """Yield other ways to read an output buffer, each with the mistakes that it would undo."""
    shape, size = expected.shape, expected.size
    plain = plain_reading(given, expected, dtype)
    wanted = format_shape(shape)
    if plain.shape != shape and plain.size == size:
        form = "is flat" if plain.ndim == 1 else f"has the shape {format_shape(plain.shape)}"
        yield (f"The buffer of '{name}' {form}. Reshape it to {wanted}.",), plain.reshape(shape)
    if plain.size > size > 0:
        padded = f"The buffer of '{name}' is padded."
        hint = f"{padded} Take its first {size} elements and reshape them to {wanted}."
        yield (hint,), plain.ravel()[:size].reshape(shape)
        if plain.ndim == len(shape) and all(np.greater_equal(plain.shape, shape)):
            yield (f"{padded} Slice it to {wanted}.",), plain[tuple(map(slice, shape))]
    if plain.size == size:
        for layouts, order in channel_orders(len(shape)):
            stored = plain.reshape([shape[axis] for axis in order])
            hint = f"The output '{name}' is laid out as {layouts}. Transpose it."
            yield (hint,), stored.transpose(np.argsort(order))
        if len(shape) > 1:
            stored = plain.reshape(*shape[:-2], shape[-1], shape[-2])
            hint = f"The last two axes of '{name}' are swapped. Transpose it."
            yield (hint,), stored.swapaxes(-1, -2)
    if not given.is_printed:
        for actual in dict.fromkeys((dtype, *BUFFER_TYPES)):
            held = _reinterpret(given.array, actual)
            if actual != plain.dtype and held.size >= size:
                hint = (
                    f"The output '{name}' holds {actual} values but was read as {plain.dtype}. "
                    "Allocate each buffer with the engine's own dtype."
                )
                yield (hint,), held[:size].reshape(shape)


def omissions(
    name: str, given: Given, expected: Array, dtype: DType
) -> Iterator[tuple[tuple[str, ...], Array]]:
    """Yield readings as `misreadings` does, for values that are missing.

    The expected ones stand in for those.
    """
    plain = plain_reading(given, expected, dtype)
    if _looks_untouched(plain, expected):
        hint = (
            f"The buffer of '{name}' looks untouched: every element is {float(plain.flat[0]):g}. "
            "Check that the run succeeded, and that you copy the result back and synchronise "
            "the stream."
        )
        yield (hint,), expected
    elif expected.ndim > 1 and expected.size and plain.size <= expected.size:
        values, row = plain.ravel(), expected[0].size
        is_whole = values.size == expected.size
        written = np.flatnonzero(values).max(initial=-1) + 1 if is_whole else values.size
        rows = math.ceil(written / row)
        # A few integers can be 0 for any reason.
        least = _TELLING_ZEROS if is_whole and not is_float(expected.dtype) else 1
        if 0 < rows * row <= values.size and np.count_nonzero(expected[rows:]) >= least:
            hint = (
                f"The buffer of '{name}' holds only the first {rows} of {len(expected)} results of "
                "the batch. Size each buffer and copy by the real shape, batch included."
            )
            held = cast(values[: rows * row], expected.dtype).reshape(expected[:rows].shape)
            yield (hint,), np.concatenate([held, expected[rows:]])


def _looks_untouched(array: Array, expected: Array) -> bool:
    """Say whether a buffer is all zeros, or one fill value, where the result is not."""
    is_truncated = is_float(expected.dtype) and not is_float(array.dtype)
    if is_truncated or array.size < min(expected.size, _TELLING_ZEROS):
        return False
    values = np.unique(cast(array, np.float64))
    if len(values) != 1 or not np.isfinite(values[0]):  # NaN everywhere is overflow at work.
        return False
    if values[0] == 0:
        return bool(expected.any())
    # A fill is a marker such as -1, or one byte over and over. Many ops saturate at 1.
    is_fill = (values[0] != 1 and values[0] % 1 == 0) or len(set(array.flat[0].tobytes())) == 1
    return is_fill and array.size >= expected.size and len(np.unique(expected)) > 1


def _reinterpret(array: Array, dtype: DType) -> Array:
    data = array.tobytes()
    return np.frombuffer(data, dtype, len(data) // dtype.itemsize)


def channel_orders(rank: int) -> list[tuple[str, Shape]]:
    if rank < 3:
        return []
    first = 1 if rank > 3 else 0
    lead, rest = tuple(range(first)), tuple(range(first, rank))
    return [
        ("NHWC, where the model has NCHW", (*lead, *rest[1:], rest[0])),
        ("NCHW, where the model has NHWC", (*lead, rest[-1], *rest[:-1])),
    ]
