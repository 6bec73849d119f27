"""Work out which parts of a wrong tensor are right."""

from dataclasses import dataclass

import numpy as np

from trt_bisect.tensors import Array

Range = tuple[int, int]
"""A first index and a last one."""
_MOST_RANGES = 32
# Scattered errors leave gaps too. A gap counts if the same rate would put this many in it.
_TELLING = 4


@dataclass(frozen=True)
class RightIndices:
    """Holds the indices along one axis at which no element is wrong."""

    axis: int
    count: int
    ranges: tuple[Range, ...]
    """The first of them."""


@dataclass(frozen=True)
class RightParts:
    axes: tuple[RightIndices, ...]
    first_elements: int
    """How many are right at the start of the buffer, or 0 if that could be chance."""
    last_elements: int


def ranges(marked: Array) -> list[Range]:
    """List the stretches of a vector that are true."""
    edges = np.flatnonzero(np.diff(marked, prepend=False, append=False)).reshape(-1, 2).tolist()
    return [(first, after - 1) for first, after in edges]


def leading(marked: Array) -> int:
    """Count the true elements at the start of a vector."""
    return len(marked) if marked.all() else int(marked.argmin())


def right_parts(wrong: Array) -> RightParts | None:
    """Find the parts of a mask with no wrong element. None if the errors lie all over it."""
    count, axes = int(np.count_nonzero(wrong)), []
    if not 0 < count < wrong.size:
        return None
    for axis, size in enumerate(wrong.shape):
        is_right = ~np.asarray(wrong.any(axis=tuple(n for n in range(wrong.ndim) if n != axis)))
        right = int(np.count_nonzero(is_right))
        is_dense = count / (size - right) >= min(_TELLING, wrong.size // size)
        # A vector's indices are single elements, so they must lie together to tell anything.
        if right and ((is_dense and wrong.size > size) or _is_one_gap(is_right, count)):
            axes.append(RightIndices(axis, right, tuple(ranges(is_right)[:_MOST_RANGES])))
    flat = ~wrong.ravel()
    ends = leading(flat), leading(flat[::-1])
    rate = count / (flat.size - sum(ends))
    first, last = (each if each * rate >= _TELLING and count > 1 else 0 for each in ends)
    return RightParts(tuple(axes), first, last) if axes or first or last else None


def _is_one_gap(is_right: Array, count: int) -> bool:
    """Say whether several wrong elements all lie at indices that follow one another."""
    return count > 1 and np.count_nonzero(np.diff(is_right, prepend=True, append=True)) == 2
