"""Take out of an error what long sums in FP16 have lost, which can be predicted.

A kernel loses what the emulated sum does, or a part of that if it splits the sum or works in
tiles. Taken for noise, the loss would excuse any fault of its size, in any direction.
"""

import math
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from trt_bisect.judge.difference import norm
from trt_bisect.judge.error_bound.draws import AT_ONCE, USUAL_LOSS, Draws
from trt_bisect.judge.error_bound.light import furthest_moves
from trt_bisect.judge.error_bound.running_sum import Summing
from trt_bisect.tensors import Array, Tensors, cast
from trt_bisect.trials.strands import aside

# No loss explains an error of so many times a sum's scatter. With 16,384 terms it reached 10.
_MOST_OVER_SCATTER = 50.0
# How far a kernel's loss may be from a part of the predicted one, as a share of that. Tiles were
# seen to reach 0.2. Of the sums in a group, some may lose all and the others nothing.
_LEEWAY, _LEEWAY_OF_GROUPS = 0.25, 0.5
# Each group of sums costs two runs.
_MOST_GROUPS = 8
_SWEEPS = 50


class Remainder(NamedTuple):
    """Holds what is left to judge of one of the target's tensors."""

    restored: Array
    """The tensor without the parts of the predicted losses that fit its error best."""
    trimmed: Array
    """The same, with each element's error lessened by its leeway."""
    size: float
    """The norm of the restored tensor's error, beyond the leeway of the whole."""
    excused: Array
    """How much further each element may be off because of the loss."""
    lost: float
    """The norm of what was taken out."""


def within_reach(
    draws: Draws, actual: Tensors, errors: Mapping[str, float], scatter: Mapping[str, float]
) -> Tensors:
    """Keep the outputs behind a long sum whose norm of error is small enough to be its loss."""
    names = (name for name in errors if name in draws.outline.after_running_sums)
    return {n: actual[n] for n in names if errors[n] <= _MOST_OVER_SCATTER * scatter[n]}


def after_usual_loss(draws: Draws, expected: Tensors, actual: Tensors) -> dict[str, Remainder]:
    """Give the remainder of each output behind a long sum, if all sums have the usual kernel."""
    return _remainders(draws, expected, actual, [USUAL_LOSS], dict.fromkeys(actual, _LEEWAY))


def after_any_loss(draws: Draws, expected: Tensors, actual: Tensors) -> dict[str, Remainder]:
    """Give the remainder of each output behind a long sum, if each sum has a kernel of its own.

    The sums of unrelated outputs share their runs.
    """
    sums = {name: draws.outline.long_sums_behind(name) for name in actual}
    groups = min(max(map(len, sums.values()), default=0), _MOST_GROUPS)
    ways = [Summing(terms, first, groups) for terms in AT_ONCE for first in range(groups)]
    shares = {
        name: _LEEWAY if len({n % groups for n in numbers}) == len(numbers) else _LEEWAY_OF_GROUPS
        for name, numbers in sums.items()
    }
    return _remainders(draws, expected, actual, ways, shares)


def _remainders(
    draws: Draws,
    expected: Tensors,
    actual: Tensors,
    ways: Sequence[Summing],
    shares: Mapping[str, float],
) -> dict[str, Remainder]:
    runs, found = draws.lossy(ways, actual) if actual and ways else [], {}
    for name, array in actual.items():
        if runs and all(name in run and run[name].shape == array.shape for run in runs):
            lossy = {way: run[name] for way, run in zip(ways, runs, strict=True)}
            work = partial(_remainder, expected[name], array, lossy, shares[name])
            found[name] = aside(work, array.nbytes)
    return found


def _remainder(
    expected: Array, actual: Array, lossy: dict[Summing, Array], share: float
) -> Remainder:
    with np.errstate(all="ignore"):
        moves = (cast(each, np.float32) - expected for each in (actual, *lossy.values()))
        error, *losses = (np.where(np.isfinite(each), each, 0) for each in moves)
    parts = _best_parts(losses, error)
    lost = np.asarray(sum(part * loss for part, loss in zip(parts, losses, strict=True)))
    # Each kernel strays by itself, so losses that cancel still add to the leeway.
    usual = (x for way, x in zip(lossy, losses, strict=True) if way.at_once == USUAL_LOSS.at_once)
    sizes = np.asarray(np.sqrt(sum(np.square(each) for each in usual)))
    left, restored, leeway = error - lost, actual - lost, share * furthest_moves(sizes)
    size = math.sqrt(max(0, norm(left) ** 2 - (share * norm(sizes)) ** 2))
    trimmed = restored - left.clip(-leeway, leeway)
    return Remainder(restored, trimmed, size, abs(lost) + leeway, norm(lost))


def _best_parts(losses: Sequence[Array], error: Array) -> list[float]:
    """Find the part of each loss, from none to all, with which they add up closest to the error."""
    products = np.array([[_dot(x, y) for y in (*losses, error)] for x in losses])
    parts = np.zeros(len(losses))
    for _ in range(_SWEEPS):
        for n, row in enumerate(products):
            parts[n] = np.clip(parts[n] + (row[-1] - row[:-1] @ parts) / (row[n] or 1.0), 0, 1)
    return list(map(float, parts))


def _dot(left: Array, right: Array) -> float:
    return float(np.einsum("i,i", left.ravel(), right.ravel(), dtype=np.float64))
