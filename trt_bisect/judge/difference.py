"""Measure how one tensor differs from another."""

import math
from dataclasses import dataclass, replace

import numpy as np

from trt_bisect.judge.extent import RightParts, right_parts
from trt_bisect.tensors import Array, Shape, Tensors, cast, in_common, is_float, is_narrow_float

SHIPPABLE = 0.1
"""With no tolerance given, the largest relative error of an output that is still a match."""
MASKED = -9e3
"""An attention mask is below this."""


@dataclass(frozen=True)
class Element:
    index: Shape
    expected: float
    actual: float
    allowed: float


@dataclass(frozen=True)
class Difference:
    """Says how one tensor differs from its expected value, and whether that is beyond rounding."""

    tensor: str
    expected_shape: Shape
    actual_shape: Shape
    is_wrong: bool
    wrong_elements: int = 0
    """How many are beyond rounding."""
    unequal_elements: int = 0
    largest_error: float = 0.0
    relative_error: float = 0.0
    """The L2 norm of the error over that of the expected tensor, where both are finite."""
    excess: float = 0.0
    """The L2 norm of the error over that of the noise; comparable between models."""
    worst: Element | None = None
    """The element that is furthest beyond its allowance."""
    is_discrete: bool = False
    is_compared: bool = True
    """False if near ties decide its shape or its rows, so that it cannot be judged."""
    allowance_used: float = 0.0
    """The largest ratio of an element's error to its allowance."""
    is_index: bool = False
    """Whether it holds indices. Its relative error is then that of the values that they select."""
    moved_rows: int = 0
    """For a list that was compared as a set, how many rows stand in another place."""
    replaced_rows: int = 0
    """And how many have been exchanged for others at a near tie."""
    trend: tuple[float, float] | None = None
    """A factor and an offset, if the expected values with those give most of the error."""
    right: RightParts | None = None
    """For a wrong tensor, the parts of it with no wrong element."""

    @property
    def size(self) -> int:
        return math.prod(self.expected_shape)


def is_few(changed: int, total: int) -> bool:
    """Say whether so many indices, flags or rows may change at near ties in a shipped model."""
    return changed <= max(1, SHIPPABLE * total)


def distance(expected: Array, actual: Array) -> Array:
    """Give each element's absolute error: 0 where both are NaN, inf where only one is finite."""
    if "O" in (expected.dtype.kind, actual.dtype.kind) or actual.dtype.kind in "SU":
        return np.asarray(np.where(expected == actual, 0.0, np.inf))
    with np.errstate(all="ignore"):  # Fresh memory is slow, so no operand is copied.
        error = np.asarray(np.subtract(expected, actual, dtype=np.float64, casting="unsafe"))
    np.abs(error, out=error)
    if not is_float(expected.dtype) and not is_float(actual.dtype):
        return np.asarray(
            np.maximum(error, expected != actual)
        )  # FP64 cannot tell large INT64s apart.
    if not np.isfinite(error.max(initial=0)):
        left, right = cast(expected, np.float64), cast(actual, np.float64)
        error[np.isnan(error)] = np.inf
        error[(left == right) | (np.isnan(left) & np.isnan(right))] = 0
    return error


def sample_of(array: Array) -> Array:
    """Take evenly spread elements: enough for a quantile, and all of a small tensor."""
    return array.ravel()[:: array.size // 2**16 | 1]


def norm(array: Array) -> float:
    """Give the L2 norm of the finite elements."""
    if array.dtype.kind in "OSU":
        return 0.0
    values = (array if array.dtype == np.float32 else cast(array, np.float64)).ravel()
    with np.errstate(all="ignore"):
        if not np.isfinite(squares := np.einsum("i,i", values, values, dtype=np.float64)):
            squares = np.square(values[np.isfinite(values)], dtype=np.float64).sum()
    return math.sqrt(squares)


def relative(error: Array, expected: Array) -> float:
    size, scale = norm(error), norm(expected)
    return size / scale if scale else size


def gap(expected: Array, actual: Array) -> float:
    """Give the L2 norm of the error.

    It is inf if the shapes differ, or if only one side is finite somewhere.
    """
    if expected.shape != actual.shape:
        return math.inf
    error = distance(expected, actual)
    return norm(error) if error.max(initial=0) < math.inf else math.inf


def relative_gap(expected: Array, actual: Array) -> float:
    size = gap(expected, actual)
    return size / (norm(expected) or 1.0) if size < math.inf else size


def largest_relative_error(expected: Tensors, actual: Tensors) -> float:
    """Give the largest relative error of any output.

    For indices and flags, it is the share that differ.
    """
    errors = [0.0]
    for name in expected.keys() & actual.keys():
        want, got = expected[name], actual[name]
        if is_float(want.dtype) or want.shape != got.shape:
            errors.append(
                relative_gap(want, cast(got, np.float32) if is_narrow_float(got.dtype) else got)
            )
        elif want.size:
            errors.append(float(np.mean(want != got)))
    return max(errors)


def plain_errors(expected: Tensors, actual: Tensors) -> list[Difference]:
    """Measure each output's error, without judging it."""
    found = []
    for name, got in in_common(expected, actual).items():
        each = Difference(name, expected[name].shape, got.shape, is_wrong=False)
        if expected[name].shape == got.shape:
            error = distance(expected[name], got)
            each = describe(name, expected[name], got, error, np.full((), np.inf), 0.0)
        found.append(replace(each, is_compared=False))
    return found


def describe(
    tensor: str, expected: Array, actual: Array, error: Array, allowance: Array, noise: float
) -> Difference:
    beyond, size = error > allowance, norm(error)
    with np.errstate(all="ignore"):
        used = np.fmax.reduce(error / allowance, axis=None, initial=0.0)  # Skips 0 / 0.
    worst = None
    if beyond.any() and expected.dtype.kind not in "OSU":
        with np.errstate(all="ignore"):
            furthest = (error[beyond] - allowance[beyond]).argmax()
        at = np.unravel_index(np.flatnonzero(beyond)[furthest], error.shape)
        worst = Element(
            tuple(map(int, at)), expected[at].item(), actual[at].item(), float(allowance[at])
        )
    return Difference(
        tensor,
        expected.shape,
        actual.shape,
        is_wrong=bool(beyond.any()),
        wrong_elements=int(np.count_nonzero(beyond)),
        unequal_elements=int(np.count_nonzero(error)),
        largest_error=float(error.max(initial=0)),
        relative_error=size / (norm(expected) or 1.0),
        excess=size / noise if noise else 0.0,
        worst=worst,
        is_discrete=not is_float(expected.dtype),
        allowance_used=float(used),
        right=right_parts(np.asarray(beyond)),
    )
