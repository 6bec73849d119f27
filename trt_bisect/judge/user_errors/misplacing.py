"""Recognise an output whose values are right, but were read from the wrong places."""

import itertools
import math
from collections.abc import Iterator, Mapping

import numpy as np

from trt_bisect.judge.difference import distance
from trt_bisect.judge.user_errors.misreading import NAMES, Reading
from trt_bisect.tensors import Array, cast

_OUTSIDE = -1
# These bound the work of finding a place. The whole output is judged afterwards.
_MOST_ITEMS, _COLUMNS, _PROBES, _WIDEST_PITCH = 1024, 256, 16, 16
_MOST_SHOWN = 8


def misplaced(plain: Array, expected: Array, orders: Mapping[str, Array]) -> Iterator[Reading]:
    """Yield readings for an output of the right shape. `orders` are from `item_order`."""
    if not _has_numbers(expected):
        return
    places = np.arange(expected.size)
    by_item = (
        (
            hint,
            np.where(order[:, None] == _OUTSIDE, _OUTSIDE, places.reshape(len(order), -1)[order]),
        )
        for hint, order in orders.items()
        if expected.shape[:1] == order.shape
    )
    for hint, sources in itertools.chain(by_item, _by_pitch(_finite(plain), _finite(expected))):
        if (array := _put_back(plain, expected, sources.ravel())) is not None:
            yield Reading((hint,), array, is_guess=True)


def item_order(plain: Array, expected: Array, batch: int) -> tuple[str, Array] | None:
    """Find the order of the batch that fits best, of those that a loop or a sort can give."""
    is_batch = 1 < batch <= _MOST_ITEMS and expected.shape[:1] == (batch,)
    if not is_batch or plain.size != expected.size or not _has_numbers(expected):
        return None
    values, wanted = (_finite(each).reshape(batch, -1) for each in (plain, expected))
    columns = np.argsort(np.ptp(wanted, axis=0))[-_COLUMNS:]
    choices = np.vstack([wanted[:, columns], np.zeros(len(columns))])  # The last is _OUTSIDE.
    costs = np.array([np.square(choices - row).sum(1) for row in values[:, columns]])
    slots = np.arange(batch)
    hint, order = min(_orders(costs[:, :-1]), key=lambda each: costs[slots, each[1]].sum())
    return (hint, order) if 4 * costs[slots, order].sum() < costs[slots, slots].sum() else None


def _has_numbers(array: Array) -> bool:
    return bool(array.size) and array.dtype.kind not in "OSU"


def _finite(array: Array) -> Array:
    return np.asarray(np.nan_to_num(cast(array, np.float64)).clip(-1e30, 1e30))


def _put_back(plain: Array, expected: Array, sources: Array) -> Array | None:
    """Move each element to the place that it was read from, or give None if that cannot be.

    Where several claim one place, the worst is kept, so that all are judged. What was read from
    beyond the result must be zeros.
    """
    values, array = plain.ravel(), expected.flatten()
    is_inside = (sources >= 0) & (sources < array.size)
    if values[~is_inside].any():
        return None
    values, sources = values[is_inside], sources[is_inside]
    worst_last = np.argsort(distance(array[sources], values))
    array[sources[worst_last]] = cast(values[worst_last], array.dtype)
    return array.reshape(expected.shape)


def _orders(costs: Array) -> Iterator[tuple[str, Array]]:
    """Yield, for each mistake, the item whose result each slot holds.

    `costs` has a row for each slot, with its distance from each item's result.
    """
    count, slots = len(costs), np.arange(len(costs))
    offsets = "Check the offset of each item, where you copy it in and where you read its result."
    item = int(costs.sum(0).argmin())
    yield f"Every slot of {NAMES} holds the result for item {item}. {offsets}", slots * 0 + item
    other = f"The batch is in another order in {NAMES}:"
    remedy = "Check how you stack the items, and how you pair them with the results."
    yield f"{other} it is reversed. {remedy}", slots[::-1]
    for words, order in (
        ("late", slots - 1),
        ("late", np.maximum(slots - 1, 0)),
        ("early", np.append(slots[1:], _OUTSIDE)),
        ("early", np.minimum(slots + 1, count - 1)),
    ):
        if count > 2:  # Otherwise only one slot would bear it out.
            yield f"Each result in {NAMES} is one slot {words}. {offsets}", order
    for period in range(2, count // 2 + 1):
        yield f"The first {period} results are repeated in {NAMES}. {offsets}", slots % period
    left, order = costs.copy(), slots.copy()
    for slot in slots:
        order[slot] = left[slot].argmin()
        left[:, order[slot]] = np.inf
    shown = ", ".join(map(str, order[:_MOST_SHOWN])) + " and so on" * (count > _MOST_SHOWN)
    yield f"{other} the results are those for the items {shown}. {remedy}", order


def _by_pitch(values: Array, wanted: Array) -> Iterator[tuple[str, Array]]:
    """Yield, for each axis, the distance between its steps at which the second one fits best."""
    shape, flat = wanted.shape, wanted.ravel()
    for axis in (each for each in range(wanted.ndim - 1) if shape[each] > 1):
        width = math.prod(shape[axis + 1 :])
        rows = values.reshape(-1, width)
        first, second = (np.square(rows[n] - flat[n * width :][:width]).sum() for n in (0, 1))
        if width == 1 or 4 * first >= second:
            continue
        pitches = min(_WIDEST_PITCH * width + 1, flat.size)
        memory = np.append(flat[: pitches + width], np.zeros(width))
        probes = np.argsort(np.abs(rows[1]))[-_PROBES:]
        costs = np.zeros(pitches)
        for column in probes:
            costs += np.square(memory[column : column + pitches] - rows[1, column])
        if (pitch := int(costs.argmin())) not in (0, width) and rows[1].any():
            hint = (
                f"Along axis {axis} of {NAMES}, your code steps {pitch} elements, where the "
                f"engine steps {width}. Work out each offset from the real shape and dtype."
            )
            yield hint, np.arange(len(rows))[:, None] * pitch + np.arange(width)
