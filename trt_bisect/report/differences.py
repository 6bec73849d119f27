"""Say in words how one tensor differs from the reference's."""

import math
from collections.abc import Iterator, Sequence

import numpy as np

from trt_bisect.judge.difference import Difference
from trt_bisect.judge.extent import Range, RightParts, ranges
from trt_bisect.tensors import format_shape

_SWAMPED = 0.3
_UNUSUAL = 2.0
_MOST_SPANS = 6


def so_far(errors: Sequence[Difference]) -> Iterator[str]:
    """Give the errors of outputs that have no verdict, the worst first."""
    for each in sorted(errors, key=_how_bad, reverse=True):
        if each.expected_shape != each.actual_shape:
            yield how_far(each)
        elif each.is_discrete:
            yield f"'{each.tensor}' differs in {each.unequal_elements} of {each.size} elements."
        else:
            yield f"'{each.tensor}' {_error_of(each)}."


def how_far(found: Difference) -> str:
    """Describe a tensor that is wrong."""
    name = f"'{found.tensor}'"
    if found.actual_shape != found.expected_shape:
        actual, expected = map(format_shape, (found.actual_shape, found.expected_shape))
        return f"{name} has the shape {actual}, not {expected}."
    text = f"{found.wrong_elements} of {found.size} elements of {name} differ beyond rounding"
    if found.relative_error and math.isfinite(found.largest_error) and not found.is_index:
        text += f" (relative error {found.relative_error:.2g})"
    if (worst := found.worst) and found.is_index:
        text += (
            f". At {list(worst.index)} it has the index {worst.actual} where the reference has "
            f"{worst.expected}, and no tie between their values explains that"
        )
    elif worst:
        text += (
            f". The worst, at {list(worst.index)}, is {worst.actual:.7g} where the reference has "
            f"{worst.expected:.7g}. Rounding explains a difference of at most {worst.allowed:.2g}"
        )
    if found.trend:
        factor, offset = found.trend
        line = f"{factor:.4g} * reference {'-' if offset < 0 else '+'} {abs(offset):.2g}"
        text += f". Throughout, the values are about {line}"
    if found.right:
        text += f". It is right {', and '.join(_where_right(found, found.right))}"
    return text + "."


def _where_right(found: Difference, right: RightParts) -> Iterator[str]:
    shape, first, last = found.expected_shape, right.first_elements, right.last_elements
    for each in right.axes:
        yield f"at {_spans(each.ranges, each.count)} of axis {each.axis}"
        if math.prod(shape[: each.axis]) == 1:  # Then these indices are stretches of the buffer.
            step = math.prod(shape[each.axis + 1 :])
            first, last = (count if count % step else 0 for count in (first, last))
    for end, count in (("first", first), ("last", last)):
        # Whatever is right along an inner axis makes the buffer start or end right too.
        steps = (each.count * math.prod(shape[each.axis + 1 :]) for each in right.axes if each.axis)
        if count > sum(steps):
            yield f"in the {end} {count} elements of its buffer"


def of_samples(is_right: Sequence[bool], total: int) -> str:
    """Say which of several samples have the right outputs."""
    marks = np.array(is_right)
    parts = [
        f"{word} for {_spans(ranges(mask), int(mask.sum()))}"
        for word, mask in (("right", marks), ("wrong", ~marks))
        if mask.any()
    ]
    rest = f" The last {total - len(marks)} were not checked." if total > len(marks) else ""
    return f"The outputs are {', and '.join(parts)} of the samples.{rest}"


def span(indices: Range) -> str:
    return " to ".join(map(str, dict.fromkeys(indices)))


def _spans(found: Sequence[Range], count: int) -> str:
    shown = found[:_MOST_SPANS]
    rest = count - sum(last - first + 1 for first, last in shown)
    listed = ", ".join(map(span, shown)) + (f" and {rest} more" if rest else "")
    return f"{'index' if count == 1 else 'indices'} {listed}"


def how_close(found: Difference, typical: tuple[float, float] | None) -> str:
    """Describe a tensor that has passed, beside the error that rounding typically gives."""
    name = f"'{found.tensor}'"
    if not found.is_compared:
        return f"{name} was not compared, because near ties can change its shape or its rows."
    if found.moved_rows or found.replaced_rows:
        return (
            f"{name} was compared as a set. Near ties have moved {found.moved_rows} "
            f"row{'s' * (found.moved_rows != 1)} and exchanged {found.replaced_rows}. "
            f"Its relative error is {found.relative_error:.2g}."
        )
    if not found.unequal_elements:
        text = f"{name} is identical on both sides"
    elif found.is_discrete:
        return (
            f"{name} differs in {found.unequal_elements} of {found.size} elements, each at a tie."
        )
    else:
        text = f"{name} {_error_of(found)}"
    most = typical[1] if typical and not found.is_discrete else 0.0
    if typical and most:
        span = " to ".join(dict.fromkeys(f"{error:.2g}" for error in typical))
        text += f"; rounding alone can give about {span}"
    if most >= _SWAMPED:
        text += ", so comparing it proves little"
    elif found.relative_error >= _SWAMPED:
        text += ". Rounding could do that much here, so comparing it proves little"
    elif most and found.relative_error > _UNUSUAL * most:
        text += ". That is more than usual, but no element is beyond what rounding could do"
    return text + "."


def _error_of(found: Difference) -> str:
    return (
        f"has a relative error of {found.relative_error:.2g} "
        f"(at most {found.largest_error:.2g} in one element)"
    )


def _how_bad(found: Difference) -> tuple[bool, bool, float]:
    is_misshapen = found.expected_shape != found.actual_shape
    return is_misshapen, math.isinf(found.largest_error), found.relative_error
