"""Imitate the usual mistakes in code that feeds an engine."""

import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from trt_bisect.judge.user_errors.misreading import BUFFER_TYPES, channel_orders
from trt_bisect.tensors import Array, DType, Shape, Tensors, cast, is_float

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
    """Says what the engine would have been given in place of the right inputs."""

    hints: tuple[str, ...]
    changed: Callable[[], Tensors]


def misfeeds(inputs: Tensors) -> list[Misfeed]:
    """List the single mistakes and, for images, their combinations."""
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
                found.append(Misfeed(hints, partial(_changed, {name: array}, change)))
    found += _shared_buffer_mistakes(numeric)
    if len(numeric) > 1:
        hint = f"The inputs reached the engine as zeros. {_COPY_IN}"
        found.append(Misfeed((hint,), partial(_changed, numeric, np.zeros_like)))
    return found


_Change = Callable[[Array], Array]


def _swapped(inputs: Tensors, a: str, b: str) -> Tensors:
    return {a: inputs[b].reshape(inputs[a].shape), b: inputs[a].reshape(inputs[b].shape)}


def _changed(inputs: Tensors, change: _Change) -> Tensors:
    with np.errstate(all="ignore"):
        return {n: np.asarray(cast(change(x), x.dtype), order="C") for n, x in inputs.items()}


def _in_memory_order(order: Shape, array: Array) -> Array:
    return array.transpose(order).reshape(array.shape)


def _copied_as(source: DType, target: DType, array: Array) -> Array:
    """Give what the engine reads from a zeroed buffer of `target` that was filled with `source`."""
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


def _confused_types(dtype: DType) -> list[tuple[DType, DType]]:
    """List likely pairs of types: what the values were copied as, and what the engine reads."""
    if is_float(dtype):
        return [(each, dtype) for each in BUFFER_TYPES[:3] if each != dtype]
    integers = (np.dtype(np.int64), np.dtype(np.int32))
    return [integers, integers[::-1]] if dtype in integers else []


def _wrong_type(what: str, source: DType, target: DType) -> str:
    return (
        f"{what} was copied as {source} into a buffer that the engine reads as {target}. "
        "Convert it to the engine's own dtype."
    )


def _shared_buffer_mistakes(inputs: Tensors) -> Iterator[Misfeed]:
    """Yield the mistakes in which all the inputs of one type are copied as another.

    One loop usually copies all the inputs, so it gets all of one type wrong.
    """
    for dtype in dict.fromkeys(array.dtype for array in inputs.values()):
        alike = {name: array for name, array in inputs.items() if array.dtype == dtype}
        for pair in _confused_types(dtype) if len(alike) > 1 else ():
            hint = _wrong_type(f"Each of the inputs {list(alike)}", *pair)
            yield Misfeed((hint,), partial(_changed, alike, partial(_copied_as, *pair)))


def _buffer_mistakes(name: str, array: Array) -> Iterator[tuple[tuple[str, ...], _Change]]:
    for pair in _confused_types(array.dtype):
        yield (_wrong_type(f"The input '{name}'", *pair),), partial(_copied_as, *pair)
    if 2 <= array.ndim <= _MOST_AXES_PERMUTED:
        named = [order for _, order in channel_orders(array.ndim)]
        hint = (
            f"The input '{name}' was a non-contiguous view, and its raw memory was copied. "
            "Call numpy.ascontiguousarray first."
        )
        for order in itertools.permutations(range(array.ndim)):
            if order not in named:
                yield (hint,), partial(_in_memory_order, order)


def _image_mistakes(name: str, array: Array) -> Iterator[tuple[tuple[str, ...], _Change]]:
    layouts: list[tuple[tuple[str, ...], Shape]] = [((), tuple(range(array.ndim)))]
    for words, order in channel_orders(array.ndim):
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
        flips[colour] = (f"The colour channels of '{name}' are reversed. Swap RGB and BGR.",)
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
