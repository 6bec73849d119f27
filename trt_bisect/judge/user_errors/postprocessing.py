"""Recognise an output to which the user's code has already applied a usual last step."""

from collections.abc import Callable, Iterator

import numpy as np

from trt_bisect.judge.user_errors.misreading import NAMES, Reading
from trt_bisect.tensors import Array, cast, is_float

_REMEDY = "Compare the buffer as the engine wrote it, and check that the step is wanted."
_Step = Callable[[Array, int], Array]


def _log_softmax(array: Array, axis: int) -> Array:
    shifted = array - array.max(axis, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def _softmax(array: Array, axis: int) -> Array:
    return np.asarray(np.exp(_log_softmax(array, axis)))


def _sigmoid(array: Array, _: int) -> Array:
    return np.asarray(1 / (1 + np.exp(-array)))


def _length(array: Array, axis: int) -> Array:
    return np.asarray(np.linalg.norm(array, axis=axis, keepdims=True))


def _unit(array: Array, axis: int) -> Array:
    return np.asarray(array / _length(array, axis))


def postprocessed(plain: Array, expected: Array) -> Iterator[Reading]:
    """Yield the values from which a usual step gives the user's own, each with that step."""
    if not is_float(expected.dtype) or not expected.size:
        return
    axes = [x for x in dict.fromkeys((expected.ndim - 1, 1, 0)) if 0 <= x < expected.ndim]
    axes = [axis for axis in axes if expected.shape[axis] > 1]
    if plain.shape == expected.shape and is_float(plain.dtype):
        with np.errstate(all="ignore"):
            found = list(_undone(plain, cast(expected, np.float64), axes))
        for words, array in found:
            yield Reading((f"{words} was applied to {NAMES}. {_REMEDY}",), array, is_guess=True)
    for axis in axes:
        if plain.size * expected.shape[axis] == expected.size and np.array_equal(
            plain.ravel(), expected.argmax(axis).ravel()
        ):
            hint = f"An argmax over axis {axis} was applied to {NAMES}. {_REMEDY}"
            yield Reading((hint,), expected, is_guess=True)


def _undone(plain: Array, wanted: Array, axes: list[int]) -> Iterator[tuple[str, Array]]:
    values = cast(plain, np.float64)
    slack, tiny = (8e-3, 1e-7) if plain.itemsize == 2 else (1e-5, 1e-36)

    def is_close(made: Array, other: Array = values) -> Array:
        return np.isclose(made, other, rtol=slack, atol=tiny)

    def undone(step: _Step, axis: int, array: Array) -> Array:
        # The step loses digits, so a value is taken as right if it gives the user's own.
        return cast(np.where(is_close(step(wanted, axis)), wanted, array), np.float32)

    def shifted(logs: Array, axis: int) -> Array:
        """Restore the offset that a softmax has taken out."""
        weights = values >= np.median(values, axis, keepdims=True)
        weights &= np.isfinite(logs)
        offset = np.where(weights, wanted - logs, 0).sum(axis, keepdims=True)
        return np.asarray(logs + offset / weights.sum(axis, keepdims=True))

    low, high = values.min(), values.max()
    for axis in axes:
        over = f"over axis {axis}"
        if low >= 0 and is_close(values.sum(axis), np.ones(())).all():
            yield f"A softmax {over}", undone(_softmax, axis, shifted(np.log(values), axis))
        if high <= 0 and is_close(np.exp(values).sum(axis), np.ones(())).all():
            yield f"A log-softmax {over}", undone(_log_softmax, axis, shifted(values, axis))
        if is_close(_length(values, axis), np.ones(())).all():
            yield f"An L2 normalisation {over}", undone(_unit, axis, values * _length(wanted, axis))
    if low >= 0 and high <= 1:
        yield "A sigmoid", undone(_sigmoid, 0, np.log(values / (1 - values)))
