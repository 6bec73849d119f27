"""Run a built model again and again, in its worker, to catch a fault that comes and goes."""

import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from trt_bisect.tensors import Array, Tensors, cast, identical

# A fault that shows in 3 runs of 10 then escapes less than once in a thousand times.
MOST_RUNS = 20
SECONDS = 2.0
"""For all the samples of a job, beyond their fewest runs."""


class Reruns(NamedTuple):
    runs: int = 1
    """With the first."""
    furthest: Tensors | None = None
    """Each output from the run in which it is furthest from the first, if any differs."""


def rerun(
    run: Callable[[], Tensors],
    first: Tensors,
    runs: range,
    seconds: float,
    so_far: Reruns | None = None,
) -> Reruns:
    """Run until there have been so many `runs`, with the first and those `so_far`."""
    count, known = so_far or Reruns()
    furthest, end = dict(known or first), time.monotonic() + seconds
    largest = {name: _gap(first[name], array) for name, array in (known or {}).items()}
    while count < runs.start or (count < runs[-1] and time.monotonic() < end):
        count += 1
        for name, array in run().items():
            if identical({name: first[name]}, {name: array}):
                continue
            if (gap := _gap(first[name], array)) > largest.get(name, -1):
                furthest[name], largest[name] = array, gap
    return Reruns(count, furthest if largest else None)


def _gap(first: Array, other: Array) -> float:
    """Measure the largest change in one element."""
    if first.shape != other.shape or first.dtype.kind in "OSU":
        return np.inf
    left, right = (np.nan_to_num(cast(x, np.float64), nan=1e300) for x in (first, other))
    with np.errstate(all="ignore"):
        return float(np.abs(left - right).max(initial=0))
