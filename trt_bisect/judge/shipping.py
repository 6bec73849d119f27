"""Apply the default rule for how much rounding can be shipped.

An output may have a relative L2 error of 0.1. Large values would hide small ones in that norm, so
the same holds for the columns or channels of each scale, such as the scores beside boxes.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple, TypeAlias

import numpy as np

from trt_bisect.judge.difference import MASKED, SHIPPABLE, distance, is_few, norm, relative
from trt_bisect.tensors import FP16_MAX, Array, is_float

# An output that should be 0 holds only noise on both sides, so its relative error means nothing.
_NEGLIGIBLE = 1e-5
# What is this much smaller than the largest values is only the reference's own noise.
_NOISE = 1e-6
# Slices are of one scale within this factor.
BAND = 8.0
# Fewer elements than this may all be small by chance.
ENOUGH = 8
# n slices or elements lie below a gap of g by chance once in g**n times.
_UNLIKELY = 1e3
# One slice of many is furthest off by chance too, so it must stand out, or be plainly ruined.
_STANDS_OUT, _RUINED = 5.0, 0.5
# Half of a class with fewer elements may flip at near ties.
_SMALLEST_CLASS = 32
_LONGEST_PERIOD, _MOST_SORTED = 128, 2**16


class Shortfall(NamedTuple):
    """Says which part of an output is too far off to ship, and by how much."""

    error: float
    """Relative to the scale of the part."""
    part: str = ""
    """Which elements, as in "[:, 4:8]". Empty for the whole output."""


class Group(NamedTuple):
    """Holds columns that share a scale."""

    columns: Array
    usual: float = 0.0
    """The size of their elements on other inputs, if that is known."""


Groups: TypeAlias = Callable[[Array], Iterable[Group]]


def shortfall(expected: Array, actual: Array, groups: Groups | None = None) -> Shortfall | None:
    """Find the worst part of an output that is too far off to ship. Both have one shape.

    `groups` is given the rows, and is asked only if they are few and some element is far off.
    """
    if expected.dtype.kind in "OSU":
        return None
    error = distance(expected, actual)
    if not is_float(expected.dtype):
        return _of_whole_numbers(expected, actual, error)
    # Beyond FP16, the error bound has decided whether an infinity does harm.
    if (np.isinf(error) & (np.abs(expected) <= FP16_MAX)).any():
        return Shortfall(np.inf)
    if error.max(initial=0) <= _NEGLIGIBLE:
        return None
    counts = np.isfinite(error) & np.isfinite(expected)
    values, error = np.where(counts, expected, 0), np.where(counts, error, 0)
    _excuse_labels(values, error)
    found = [Shortfall(relative(error, values))]
    # A mask's elements count in the whole output, and in none of its parts.
    if (masked := values < MASKED).any():
        values[masked] = error[masked] = 0
        found.append(Shortfall(relative(error, values) if norm(values) else 0, ", its mask aside,"))
    if max(found).error <= SHIPPABLE:
        found += (each for axis in range(values.ndim) for each in _along(axis, values, error))
        found += _in_flattened(values, error)
    if groups and max(found).error <= SHIPPABLE:
        found += _in_few_rows(values, error, groups)
    return max(found) if max(found).error > SHIPPABLE else None


def loses_a_class(expected: Array, actual: Array) -> bool:
    """Say whether a label has lost or gained most of its elements, as a small object may."""
    _, classes = np.unique(np.concatenate([expected, actual], None), return_inverse=True)
    halves = classes.reshape(2, -1)
    counts = [np.bincount(each, minlength=classes.max(initial=0) + 1) for each in halves]
    fewer, more = np.min(counts, 0), np.max(counts, 0)
    return bool(((more >= _SMALLEST_CLASS) & (fewer < _RUINED * more)).any())


def _of_whole_numbers(expected: Array, actual: Array, error: Array) -> Shortfall | None:
    """Find the shortfall of integers or flags.

    A few may flip at near ties. Any may be off by one, as pixels are, unless they are flags.
    """
    is_flag = expected.max(initial=0) <= 1 and expected.min(initial=0) >= 0
    is_changed = error > (0 if is_flag else 1)
    if is_few(changed := int(np.count_nonzero(is_changed)), error.size):
        is_lost = changed and loses_a_class(expected, np.where(is_changed, actual, expected))
        return Shortfall(1.0) if is_lost else None
    off = changed / error.size if is_flag else relative(error, expected)
    return Shortfall(off) if off > SHIPPABLE else None


def _excuse_labels(values: Array, error: Array) -> None:
    """Clear the error of each column of whole numbers in which only a few have flipped."""
    is_whole = values == np.rint(values)
    for axis in range(values.ndim):
        others = tuple(each for each in range(values.ndim) if each != axis)
        size, by_slice = values.size // values.shape[axis], np.moveaxis(error, axis, 0)
        is_label = is_whole.all(others) & values.any(others)
        for position in np.flatnonzero(is_label) if size >= ENOUGH else ():
            flipped = by_slice[position] > 0.5
            if is_few(int(flipped.sum()), size):
                by_slice[position][flipped] = 0


def _along(axis: int, values: Array, error: Array) -> Iterator[Shortfall]:
    """Yield the errors of the slices along an axis: of each scale together, and the odd ones."""
    if (count := values.shape[axis]) < 2:
        return
    slices, errors = (np.moveaxis(x, axis, 0).reshape(count, -1) for x in (values, error))
    filled = np.count_nonzero(slices, axis=1)  # Zeros, such as padding, say nothing of a scale.
    sizes, off = (_root_mean_square(x, filled) for x in (slices, errors))
    off[errors.max(1) <= _NEGLIGIBLE] = 0
    is_small = _of_their_own_scale(slices, sizes, filled)
    bands = np.zeros(count)
    bands[is_small] = 1 + np.log(sizes.max() / sizes[is_small]) // np.log(BAND)
    for band in np.unique(bands):
        members = np.flatnonzero(bands == band)
        if not (scale := norm(sizes[members]) / len(members) ** 0.5):
            continue
        if band and (together := norm(off[members]) / norm(sizes[members])) > SHIPPABLE:
            yield Shortfall(together, _part(members, axis, values))
        else:
            each = off[members] / np.maximum(sizes[members], scale) * (filled[members] >= ENOUGH)
            own = off[members] / np.maximum(sizes[members], _NOISE * scale)
            stands_out = bool(band) & _stands_out(off[members]) & _stands_out(own)
            worst = np.where(stands_out | (each > _RUINED), each, 0)
            yield Shortfall(float(worst.max()), _part(members[[worst.argmax()]], axis, values))


def _stands_out(errors: Array) -> Array:
    return np.asarray(errors > _STANDS_OUT * np.median(errors))


def _in_few_rows(values: Array, error: Array, groups: Groups) -> Iterator[Shortfall]:
    """Judge each group of columns as an output, if there are too few rows to show its scale."""
    rows, errors = as_rows(values), as_rows(error)
    if len(rows) >= ENOUGH or not (errors > np.maximum(SHIPPABLE * abs(rows), _NEGLIGIBLE)).any():
        return
    for columns, usual in groups(rows):
        own, off = rows[:, columns], errors[:, columns]
        is_label = (own == np.rint(own)).all()  # One of those may flip at a near tie.
        if off.max(initial=0) > _NEGLIGIBLE and not is_label:
            scale = max(norm(own), usual * own.size**0.5)
            yield Shortfall(norm(off) / scale, _part(columns, _column_axis(values), values))


def as_rows(array: Array) -> Array:
    """Give an output as a matrix, whose columns are the last axis with more than one element."""
    return array.reshape(-1, array.shape[_column_axis(array)] if array.size > 1 else 1)


def _column_axis(array: Array) -> int:
    return max((axis for axis, length in enumerate(array.shape) if length > 1), default=0)


def _in_flattened(values: Array, error: Array) -> Iterator[Shortfall]:
    """Judge the columns or planes that a vector, or a batch of vectors, is made of."""
    if not 0 < values.squeeze().ndim <= 2:
        return
    length = values.squeeze().shape[-1]
    first = np.square(values.reshape(-1, length)[0], dtype=np.float64)
    periods = [n for n in range(2, min(_LONGEST_PERIOD, length // ENOUGH) + 1) if not length % n]
    folds = [x for n in periods for x in ((length // n, n, 1), (1, n, length // n))]

    def contrast(fold: tuple[int, int, int]) -> float:
        sizes = first.reshape(fold).mean((0, 2))
        return float(np.log(sizes[sizes > 0]).std()) if sizes.any() else 0.0

    if fold := max(folds, key=contrast, default=None):
        how = f"with a period of {fold[1]}" if fold[2] == 1 else f"in runs of {fold[2]}"
        for each in _along(1, *(x.reshape(-1, *fold[1:]) for x in (values, error))):
            yield Shortfall(each.error, f", in the small values that come {how},")


def _root_mean_square(slices: Array, counts: Array) -> Array:
    return np.asarray(np.sqrt(np.square(slices, dtype=np.float64).sum(1) / np.maximum(counts, 1)))


def _of_their_own_scale(slices: Array, sizes: Array, filled: Array) -> Array:
    """Mark the slices that are much smaller than others, and not by chance.

    A logit may be near 0 in every row, but it then varies as much as the others do.
    """
    is_real = sizes > _NOISE * sizes.max()
    means = slices.sum(1, dtype=np.float64) / np.maximum(filled, 1)
    variation = np.sqrt(np.maximum(sizes**2 - means**2, 0).mean())
    ratio = np.divide(variation, sizes, out=np.ones(len(sizes)), where=is_real).clip(min=1)
    if (is_small := ratio >= BAND / 2).any():
        chance = np.maximum(1 / ratio, _share_as_small(slices, filled))
        is_small &= -filled * np.log(chance) >= np.log(_UNLIKELY * len(sizes))
    ascending = np.sort(sizes[is_real])
    gaps, below = ascending[1:] / ascending[:-1], np.arange(1, len(ascending))
    is_gap = (gaps >= BAND) & (below * np.log(gaps) >= np.log(_UNLIKELY))
    is_gap &= below * ENOUGH >= len(ascending)
    return np.asarray(is_real & (is_small | (sizes <= ascending[:-1][is_gap].max(initial=0))))


def _share_as_small(slices: Array, filled: Array) -> Array:
    """Give, for each slice, the share of the others' elements that are no larger than its own.

    After a Gelu or a Softmax most elements are small, so a few of them in a row mean little.
    """
    magnitudes = np.abs(slices)
    everything = magnitudes[magnitudes > 0]
    some = np.sort(everything[:: len(everything) // _MOST_SORTED + 1])
    below = np.searchsorted(some, magnitudes.max(1), "right") / len(some) * len(everything)
    return np.asarray((below - filled) / np.maximum(len(everything) - filled, 1))


def _part(members: Array, axis: int, values: Array) -> str:
    """Write the slices as an index, such as [:, 4:8]."""
    first, last, count = int(members[0]), int(members[-1]), len(members)
    if count != last - first + 1:
        return f", in {count} of the {values.shape[axis]} slices along axis {axis},"
    own = str(first) if count == 1 else f"{first}:{last + 1}"
    return f"[{', '.join([*':' * axis, own])}]"
