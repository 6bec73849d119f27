"""Run a built model again and again, in its worker, to catch a fault that comes and goes."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trt_bisect.tensors import Tensors, cast, identical

# A fault that shows in 3 runs of 10 then escapes less than once in a thousand times.
MOST_RUNS = 20
SECONDS = 2.0
"""For all the samples of a job, beyond their fewest runs."""


class Reruns(NamedTuple):
    runs: int = 1
    """With the first."""
    furthest: Tensors | None = None
    """The result that is furthest from the first, if any differs."""


def rerun(run: Callable[[], Tensors], first: Tensors, runs: range, seconds: float) -> Reruns:
    count, furthest, largest, end = 1, None, -1.0, time.monotonic() + seconds
    while count < runs.start or (count < runs[-1] and time.monotonic() < end):
        count, result = count + 1, run()
        if not identical(first, result) and (gap := _gap(first, result)) > largest:
            furthest, largest = result, gap
    return Reruns(count, furthest)


def _gap(first: Tensors, other: Tensors) -> float:
    """The largest change in one element, for the size of its tensor."""
    gaps = [0.0]
    for name, array in first.items():
        if array.shape != other[name].shape or array.dtype.kind in "OSU":
            gaps.append(0.0 if np.array_equal(array, other[name]) else np.inf)
            continue
        with np.errstate(all="ignore"):
            left, right = (
                np.nan_to_num(cast(x, np.float64), nan=1e300) for x in (array, other[name])
            )
            size = np.abs(left[np.abs(left) < 1e300]).max(initial=0) or 1.0
            gaps.append(float(np.abs(left - right).max(initial=0) / size))
    return max(gaps)
