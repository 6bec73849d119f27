"""Imitate the usual mistakes in preparing an image, alone and together."""

import itertools
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from trt_bisect.judge.user_errors import normalisations as usual
from trt_bisect.judge.user_errors.copying import Change
from trt_bisect.judge.user_errors.misreading import channel_orders
from trt_bisect.judge.user_errors.normalisations import NONE, Normalisation
from trt_bisect.tensors import Array, Shape, cast, is_float


class _Statistics(NamedTuple):
    hints: tuple[str, ...]
    right: Normalisation
    used: Normalisation


def image_mistakes(name: str, array: Array) -> Iterator[tuple[tuple[str, ...], Change]]:
    layouts: list[tuple[tuple[str, ...], Shape]] = [((), tuple(range(array.ndim)))]
    for words, order in channel_orders(array.ndim):
        hint = (
            f"The input '{name}' reached the engine as {words}. Transpose it, and call "
            "numpy.ascontiguousarray: a non-contiguous view keeps the old layout."
        )
        layouts.append(((hint,), order))
    candidates = (array.ndim - 3, array.ndim - 1) if array.ndim >= 3 else ()
    colour = next((axis for axis in candidates if array.shape[axis] == 3), None)
    if colour is not None and array.shape[-3] != array.shape[-1]:
        del layouts[2 if colour == array.ndim - 3 else 1]  # The model's own layout is plain to see.
    for (moved, order), (hints, change) in itertools.product(
        layouts, _value_mistakes(name, array, colour)
    ):
        if moved or hints:
            yield (*moved, *hints), partial(_then_reorder, change, order)


def in_memory_order(order: Shape, array: Array) -> Array:
    return array.transpose(order).reshape(array.shape)


def _then_reorder(change: Change, order: Shape, array: Array) -> Array:
    return in_memory_order(order, change(array))


def _value_mistakes(
    name: str, array: Array, colour: int | None
) -> Iterator[tuple[tuple[str, ...], Change]]:
    flips: dict[bool, tuple[str, ...]] = {False: ()}
    if colour is not None:
        flips[True] = (f"The colour channels of '{name}' are reversed. Swap RGB and BGR.",)
    scales: dict[float, tuple[str, ...]] = {1.0: ()}
    statistics = [_Statistics((), NONE, NONE)]
    if is_float(array.dtype):
        scales[255.0] = (f"The input '{name}' is 255 times too large. Divide it by 255.",)
        scales[1 / 255] = (f"The input '{name}' was divided by 255 once too often.",)
        statistics += _statistics(name, array, colour)
    for flip, scale, (hints, right, used) in itertools.product(flips, scales, statistics):
        is_mistake = hints or right is NONE or flip or scale != 1
        # Each guess costs a run, and whoever takes another model's statistics takes its scale too.
        is_far_fetched = scale != 1 and right is not used and NONE not in (right, used)
        if is_mistake and not is_far_fetched:
            all_hints = (*flips[flip], *scales[scale], *hints)
            yield all_hints, partial(_preprocessed, colour, right, flip, scale, used)


def _statistics(name: str, array: Array, colour: int | None) -> Iterator[_Statistics]:
    """Yield the pairs of a normalisation that the input may have, and one that it may have got."""
    known = [each for each in usual.USUAL if colour is not None or len(each.means) == 1]
    commonest = [each for each in usual.COMMONEST if each in known]
    others = tuple(axis for axis in range(array.ndim) if axis != colour)
    wide = cast(array, np.float32)
    ends = np.stack([wide.min(others), wide.max(others)])
    fitting = [
        each
        for each in known
        if usual.range_used(ends * each.deviations + each.means, usual.OVERSHOOT) > usual.DARKEST
    ]
    subject = f"The input '{name}' was"
    for right in _likeliest(fitting, wide, colour) or commonest:
        yield _Statistics((f"{subject} not normalised with {right.words}.",), right, NONE)
        yield _Statistics((), right, right)  # The other mistakes, made before normalising.
        for used in (each for each in known if each is not right and array.ndim >= 3):
            hint = f"{subject} normalised with {used.words}, in place of {right.words}."
            yield _Statistics((hint,), right, used)
    for used in commonest:
        yield _Statistics((f"{subject} normalised with {used.words} once too often.",), NONE, used)


def _likeliest(
    fitting: list[Normalisation], array: Array, colour: int | None
) -> list[Normalisation]:
    """Keep the normalisations by which the input is made of whole pixel values, or else all."""
    some = array.ravel() if colour is None else np.moveaxis(array, colour, -1).reshape(-1, 3)
    some = some[:: len(some) // 1024 | 1]

    def is_whole(each: Normalisation) -> bool:
        pixels = some * each.deviations + each.means
        return bool(np.abs(pixels - np.rint(pixels)).max() < 0.01)

    return list(filter(is_whole, fitting)) or fitting


def _preprocessed(
    colour: int | None,
    right: Normalisation,
    flip: bool,
    scale: float,
    used: Normalisation,
    array: Array,
) -> Array:
    """Undo the right normalisation, make the other mistakes, and normalise as the user did."""
    image = np.flip(array, colour) if flip else array
    if right is used is NONE and scale == 1:
        return image
    means, deviations = (np.array(x)[:: -1 if flip else 1] * scale for x in right[1:])
    shape = (-1, *[1] * (0 if colour is None else array.ndim - 1 - colour))
    factor, offset = deviations / used.deviations, (means - used.means) / used.deviations
    wide = np.float64 if array.dtype == np.float64 else np.float32
    image = cast(image, wide) * wide(factor).reshape(shape) + wide(offset).reshape(shape)
    return np.asarray(image).reshape(array.shape)
