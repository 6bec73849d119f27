"""Undo the usual mistakes in code that reads an engine's results."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trt_bisect.loading.outputs import Given
from trt_bisect.tensors import Array, DType, Shape, as_bytes, cast, format_shape, is_float

BUFFER_TYPES = tuple(map(np.dtype, ("float32", "float16", "float64", "int32", "int64", "uint8")))
BY_NAME = "Bind buffers by name, not by position."
NAMES = "\0"
"""Stands in a hint for the outputs that it is about, so that one hint can serve several."""
_MOST_AXES_PERMUTED, _MOST_NAMED = 4, 4


class Reading(NamedTuple):
    """Holds what the engine wrote, if the user's code has made these mistakes."""

    hints: tuple[str, ...]
    array: Array
    is_guess: bool = False
    """Whether a few wrong values could fit it by chance."""
    is_weak: bool = False
    """Whether it says so little that it counts only beside a mistake in another output."""

    def after(self, first: "Reading") -> "Reading":
        return self._replace(hints=(*first.hints, *self.hints))


def plain_reading(given: Given, expected: Array, dtype: DType) -> Array:
    """Give the output as the user's code takes it. `dtype` is the model's type for it."""
    array = given.array
    if given.is_raw:
        # TensorRT 8 narrows INT64, and every version narrows FP64.
        narrowed = {"int64": "int32", "float64": "float32"}.get(dtype.name, dtype)
        for each in (dtype, np.dtype(narrowed)):
            if array.size == expected.size * each.itemsize:
                return array.view(each).reshape(expected.shape)
        return reinterpret(array, dtype)
    if given.is_printed and array.size == expected.size == 1:
        array = array.reshape(expected.shape)  # trtexec has no agreed way to write a scalar.
    if given.is_printed and array.shape == expected.shape and is_float(expected.dtype):
        with np.errstate(all="ignore"):
            return np.where(np.isclose(array, expected, rtol=6e-6, atol=0), expected, array)
    return array


def reshaped(name: str, plain: Array, shape: Shape) -> Reading | None:
    """Give the reading of a buffer that has the right size and another shape."""
    if plain.shape == shape or plain.size != math.prod(shape):
        return None
    form = "is flat" if plain.ndim == 1 else f"has the shape {format_shape(plain.shape)}"
    hint = f"The buffer of '{name}' {form}. Reshape it to {format_shape(shape)}."
    return Reading((hint,), plain.reshape(shape))


def misreadings(name: str, given: Given, expected: Array, dtype: DType) -> Iterator[Reading]:
    """Yield other ways to read an output buffer, each with the mistake that it would undo."""
    shape, size = expected.shape, expected.size
    plain = plain_reading(given, expected, dtype)
    if reading := reshaped(name, plain, shape):
        yield reading
    if plain.size > size > 0:
        for remedy, array in _without_padding(plain, shape):
            yield Reading((f"The buffer of '{name}' is padded. {remedy}",), array)
    if plain.size == size:
        for hint, order in _layouts(name, len(shape)):
            stored = plain.reshape([shape[axis] for axis in order])
            yield Reading((f"{hint} Transpose it.",), stored.transpose(np.argsort(order)))
    if not given.is_printed:
        for actual in dict.fromkeys((dtype, *BUFFER_TYPES)):
            held = reinterpret(given.array, actual)
            if actual != plain.dtype and (
                held.size >= size or plain.size == size > 2 * actual.itemsize
            ):
                hint = (
                    f"The output '{name}' holds {actual} values but was read as {plain.dtype}. "
                    "Allocate each buffer with the engine's own dtype."
                )
                # A buffer of a narrower type has room for only the first values.
                lost = cast(expected.ravel()[held.size :], actual)
                array = np.concatenate([held, lost]) if lost.size else held[:size]
                yield Reading((hint,), array.reshape(shape), is_guess=bool(lost.size))


def _without_padding(plain: Array, shape: Shape) -> Iterator[tuple[str, Array]]:
    size, wanted = math.prod(shape), format_shape(shape)
    remedy = f"Take its first {size} elements and reshape them to {wanted}."
    yield remedy, plain.ravel()[:size].reshape(shape)
    if plain.ndim == len(shape) and all(np.greater_equal(plain.shape, shape)):
        yield f"Slice it to {wanted}.", plain[tuple(map(slice, shape))]
    for axis in range(1, len(shape)):
        rows = math.prod(shape[:axis])
        if rows > 1 and plain.size % rows == 0:
            pitch, width = plain.size // rows, size // rows
            remedy = f"Take the first {width} of every {pitch} elements, to get {wanted}."
            yield remedy, plain.reshape(rows, pitch)[:, :width].reshape(shape)


def _layouts(name: str, rank: int) -> Iterator[tuple[str, Shape]]:
    for layouts, order in channel_orders(rank):
        yield f"The output '{name}' is laid out as {layouts}.", order
    if rank > 1:
        yield f"The last two axes of '{name}' are swapped.", (*range(rank - 2), rank - 1, rank - 2)
    for order in axis_orders(rank):
        yield f"The axes of '{name}' are stored in the order {list(order)}.", order


def reinterpret(array: Array, dtype: DType) -> Array:
    data = as_bytes(array)
    return data[: data.size - data.size % dtype.itemsize].view(dtype)


def named(names: Sequence[str]) -> str:
    """Join the first few names for a hint."""
    *others, last = [f"'{name}'" for name in names[:_MOST_NAMED]] + (
        [f"{len(names) - _MOST_NAMED} more"] if names[_MOST_NAMED:] else []
    )
    return f"{', '.join(others)} and {last}" if others else last


def axis_orders(rank: int) -> list[Shape]:
    """List the other orders in which the axes could be stored, unless there are too many."""
    return list(itertools.permutations(range(rank)))[1:] if rank <= _MOST_AXES_PERMUTED else []


def channel_orders(rank: int) -> list[tuple[str, Shape]]:
    if rank < 3:
        return []
    first = 1 if rank > 3 else 0
    lead, rest = tuple(range(first)), tuple(range(first, rank))
    return [
        ("NHWC, where the model has NCHW", (*lead, *rest[1:], rest[0])),
        ("NCHW, where the model has NHWC", (*lead, rest[-1], *rest[:-1])),
    ]
