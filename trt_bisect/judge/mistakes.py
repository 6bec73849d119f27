"""The usual mistakes in code that feeds an engine and reads its results."""

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from trt_bisect.loading.outputs import Given
from trt_bisect.tensors import Array, DType, Shape, Tensors, cast, format_shape, is_float

_BUFFER_TYPES = tuple(map(np.dtype, ("float32", "float16", "float64", "int32", "int64", "uint8")))
_NORMALISATIONS = {
    "ImageNet's mean and std": ((0.485, 0.456, 0.406), (0.229, 0.224, 0.225)),
    "a mean and std of 0.5": ((0.5,), (0.5,)),
    "CLIP's mean and std": (
        (0.48145466, 0.4578275, 0.40821073),
        (0.26862954, 0.26130258, 0.27577711),
    ),
}
_MOST_AXES_PERMUTED = 4
_MOST_SWAPS = 30
_COPY_IN = "Check the copy to the GPU, and the address that you bind."


@dataclass(frozen=True)
class Misfeed:
    """What the engine would have been given in place of the right inputs."""

    hints: tuple[str, ...]
    changed: Callable[[], Tensors]


def misfeeds(inputs: Tensors) -> list[Misfeed]:
    """Single mistakes and, for images, their combinations."""
    found = []
    pairs = (
        (a, b)
        for a, b in itertools.combinations(inputs, 2)
        if inputs[a].size == inputs[b].size and inputs[a].dtype == inputs[b].dtype
    )
    for a, b in itertools.islice(pairs, _MOST_SWAPS):
        hint = f"The inputs '{a}' and '{b}' are swapped. Bind buffers by name, not by position."
        found.append(Misfeed((hint,), partial(_swapped, inputs, a, b)))
    numeric = {name: x for name, x in inputs.items() if x.dtype.kind != "O" and x.size}
    for name, array in numeric.items():
        for kind in (_buffer_mistakes, _image_mistakes, _lost_values):
            for hints, change in kind(name, array):
                found.append(Misfeed(hints, partial(_changed, name, array, change)))
    if len(numeric) > 1:
        hint = f"The inputs reached the engine as zeros. {_COPY_IN}"
        found.append(Misfeed((hint,), lambda: {n: np.zeros_like(x) for n, x in numeric.items()}))
    return found


def plain_reading(given: Given, expected: Array, dtype: DType) -> Array:
    """The output as the user's code takes it. `dtype` is the model's type for it."""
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
    """Other ways to read an output buffer, each with the mistakes that it would undo."""
    shape, size = expected.shape, expected.size
    plain = plain_reading(given, expected, dtype)
    wanted = format_shape(shape)
    if plain.shape != shape and plain.size == size:
        form = "is flat" if plain.ndim == 1 else f"has the shape {format_shape(plain.shape)}"
        yield (f"The buffer of '{name}' {form}. Reshape it to {wanted}.",), plain.reshape(shape)
    if plain.size > size:
        padded = f"The buffer of '{name}' is padded."
        hint = f"{padded} Take its first {size} elements and reshape them to {wanted}."
        yield (hint,), plain.ravel()[:size].reshape(shape)
        if plain.ndim == len(shape) and all(np.greater_equal(plain.shape, shape)):
            yield (f"{padded} Slice it to {wanted}.",), plain[tuple(map(slice, shape))]
    if plain.size == size:
        for layouts, order in _channel_orders(len(shape)):
            stored = plain.reshape([shape[axis] for axis in order])
            hint = f"The output '{name}' is laid out as {layouts}. Transpose it."
            yield (hint,), stored.transpose(np.argsort(order))
    if not given.is_printed:
        for actual in dict.fromkeys((dtype, *_BUFFER_TYPES)):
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
    """As `misreadings`, for values that are missing. The expected ones stand in for those."""
    plain = plain_reading(given, expected, dtype)
    if _looks_untouched(plain, expected):
        hint = (
            f"The buffer of '{name}' is untouched: every element is {float(plain.flat[0]):g}. "
            "Check that the run succeeded, and that you copy the result back and synchronise "
            "the stream."
        )
        yield (hint,), expected
    elif expected.ndim > 1 and expected.size and plain.size <= expected.size:
        values, row = plain.ravel(), expected[0].size
        # Zeros at the end were never written, unless they are integers, which are often 0.
        is_padded = values.size == expected.size and is_float(expected.dtype)
        written = np.flatnonzero(values).max(initial=-1) + 1 if is_padded else values.size
        rows = math.ceil(written / row)
        if 0 < rows < len(expected) and rows * row <= values.size and expected[rows:].any():
            hint = (
                f"The buffer of '{name}' holds only the first {rows} of {len(expected)} results of "
                "the batch. Size each buffer and copy by the real shape, batch included."
            )
            held = cast(values[: rows * row], expected.dtype).reshape(expected[:rows].shape)
            yield (hint,), np.concatenate([held, expected[rows:]])


def _looks_untouched(array: Array, expected: Array) -> bool:
    """Whether it is all zeros, or one fill value, where the result is not."""
    values = np.unique(cast(array, np.float64))
    if len(values) != 1 or not np.isfinite(values[0]):  # NaN everywhere is overflow at work.
        return False
    return bool(expected.any() if values[0] == 0 else len(np.unique(expected)) > 1)


_Change = Callable[[Array], Array]


def _swapped(inputs: Tensors, a: str, b: str) -> Tensors:
    return {a: inputs[b].reshape(inputs[a].shape), b: inputs[a].reshape(inputs[b].shape)}


def _changed(name: str, array: Array, change: _Change) -> Tensors:
    with np.errstate(all="ignore"):
        return {name: np.asarray(cast(change(array), array.dtype), order="C")}


def _reinterpret(array: Array, dtype: DType) -> Array:
    data = array.tobytes()
    return np.frombuffer(data, dtype, len(data) // dtype.itemsize)


def _channel_orders(rank: int) -> list[tuple[str, Shape]]:
    if rank < 3:
        return []
    first = 1 if rank > 3 else 0
    lead, rest = tuple(range(first)), tuple(range(first, rank))
    return [
        ("NHWC, where the model has NCHW", (*lead, *rest[1:], rest[0])),
        ("NCHW, where the model has NHWC", (*lead, rest[-1], *rest[:-1])),
    ]


def _in_memory_order(order: Shape, array: Array) -> Array:
    return array.transpose(order).reshape(array.shape)


def _copied_as(source: DType, target: DType, array: Array) -> Array:
    """What the engine reads from a zeroed buffer of `target` that was filled with `source`."""
    size = array.size * target.itemsize
    data = cast(array, source).tobytes()[:size].ljust(size, b"\0")
    return np.frombuffer(data, target).reshape(array.shape)


def _lost_values(name: str, array: Array) -> Iterator[tuple[tuple[str, ...], _Change]]:
    yield (f"The input '{name}' reached the engine as zeros. {_COPY_IN}",), np.zeros_like
    if array.size > 1 and np.isin(cast(array, np.float64), (0, 1)).all():
        yield (
            (f"The mask '{name}' reached the engine as all ones. Pass the real one.",),
            np.ones_like,
        )


def _buffer_mistakes(name: str, array: Array) -> Iterator[tuple[tuple[str, ...], _Change]]:
    pairs: list[tuple[Any, Any]] = [(np.int64, np.int32), (np.int32, np.int64)]
    if is_float(array.dtype):
        pairs = [(each, array.dtype) for each in _BUFFER_TYPES[:3] if each != array.dtype]
    elif array.dtype not in (np.int32, np.int64):
        pairs = []
    for source, target in ((np.dtype(a), np.dtype(b)) for a, b in pairs):
        hint = (
            f"The input '{name}' was copied as {source} into a buffer that the engine reads as "
            f"{target}. Convert it to the engine's own dtype."
        )
        yield (hint,), partial(_copied_as, source, target)
    if 2 <= array.ndim <= _MOST_AXES_PERMUTED:
        named = [order for _, order in _channel_orders(array.ndim)]
        hint = (
            f"The input '{name}' was a non-contiguous view, and its memory was copied as it lay. "
            "Call numpy.ascontiguousarray first."
        )
        for order in itertools.permutations(range(array.ndim)):
            if order not in named:
                yield (hint,), partial(_in_memory_order, order)


def _image_mistakes(name: str, array: Array) -> Iterator[tuple[tuple[str, ...], _Change]]:
    layouts: list[tuple[tuple[str, ...], Shape]] = [((), tuple(range(array.ndim)))]
    for words, order in _channel_orders(array.ndim):
        hint = (
            f"The input '{name}' reached the engine as {words}. Transpose it, and call "
            "numpy.ascontiguousarray: a non-contiguous view keeps the old layout."
        )
        layouts.append(((hint,), order))
    candidates = (array.ndim - 3, array.ndim - 1) if array.ndim >= 3 else ()
    colour = next((axis for axis in candidates if array.shape[axis] == 3), None)
    for (moved, order), (hints, change) in itertools.product(
        layouts, _value_mistakes(name, array, colour)
    ):
        if moved or hints:
            yield (*moved, *hints), partial(_then_reorder, change, order)


def _then_reorder(change: _Change, order: Shape, array: Array) -> Array:
    return _in_memory_order(order, change(array))


def _value_mistakes(
    name: str, array: Array, colour: int | None
) -> Iterator[tuple[tuple[str, ...], _Change]]:
    flips: dict[int | None, tuple[str, ...]] = {None: ()}
    if colour is not None:
        flips[colour] = (f"The colour channels of '{name}' are reversed: RGB against BGR.",)
    scales: dict[float, tuple[str, ...]] = {1.0: ()}
    neutral = (np.array(0.0), np.array(1.0))
    statistics: list[tuple[tuple[str, ...], Any, Any]] = [((), neutral, neutral)]
    if is_float(array.dtype):
        scales[255.0] = (f"The input '{name}' is 255 times too large. Divide it by 255.",)
        scales[1 / 255] = (f"The input '{name}' was divided by 255 once too often.",)
        for words, pair in _NORMALISATIONS.items():
            if len(pair[0]) == 1 or colour is not None:
                trailing = [1] * (array.ndim - 1 - colour) if colour is not None else []
                used = tuple(np.reshape(each, (-1, *trailing)) for each in pair)
                statistics += [
                    ((f"The input '{name}' was not normalised with {words}.",), used, neutral),
                    (
                        (f"The input '{name}' was normalised with {words} once too often.",),
                        neutral,
                        used,
                    ),
                    ((), used, used),  # The other mistakes, made before normalising.
                ]
    for flip, scale, (hints, undo, redo) in itertools.product(flips, scales, statistics):
        if hints or undo is neutral or flip is not None or scale != 1:
            all_hints = (*flips[flip], *scales[scale], *hints)
            yield all_hints, partial(_preprocessed, undo, flip, scale, redo)


def _preprocessed(undo: Any, flip: int | None, scale: float, redo: Any, array: Array) -> Array:
    image = array * undo[1] + undo[0]
    image = image if flip is None else np.flip(image, flip)
    return np.asarray((image * scale - redo[0]) / redo[1]).reshape(array.shape)
