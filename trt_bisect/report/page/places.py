"""Where in a tensor the wrong elements lie."""

import itertools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trt_bisect.judge.difference import distance
from trt_bisect.judge.extent import ranges
from trt_bisect.report import differences, words
from trt_bisect.search.oracle import Trial
from trt_bisect.tensors import Array, Shape

_MOST_ROWS, _MOST_COLUMNS = 48, 96
_SHADES = 4


@dataclass(frozen=True)
class Grid:
    rows: int
    columns: int
    shades: Sequence[tuple[str, str]]
    """An opacity, and an SVG path in units of one cell."""


@dataclass(frozen=True)
class Axis:
    number: int
    size: int
    strip: Grid
    text: str


@dataclass(frozen=True)
class Places:
    tensor: str
    shape: Shape
    wrong: int
    axes: Sequence[Axis]
    """Those that are longer than 1. None if every element is wrong."""
    plane: Grid | None
    """Over the last two of them."""


def places(trial: Trial) -> Places | None:
    """For the first wrong tensor. None if its elements cannot be paired, or it has only one."""
    for each in trial.wrong[:1]:
        name = each.tensor
        if each.size > 1 and each.wrong_elements and name in trial.allowance:
            error = distance(trial.expected[name], trial.actual[name])
            return _of_mask(name, error > trial.allowance[name], each.wrong_elements)
    return None


def _of_mask(name: str, mask: Array, wrong: int) -> Places:
    long = [] if mask.all() else [number for number, size in enumerate(mask.shape) if size > 1]
    axes = []
    for number in long:
        shares = _shares(mask, [number]).reshape(1, -1)
        axes.append(Axis(number, shares.size, _grid(shares), _indices(shares[0] > 0)))
    plane = _grid(_shares(mask, long[-2:])) if len(long) > 1 else None
    return Places(name, mask.shape, wrong, axes, plane)


def _shares(mask: Array, kept: Sequence[int]) -> Array:
    return np.asarray(mask.mean(axis=tuple(n for n in range(mask.ndim) if n not in kept)))


def _grid(shares: Array) -> Grid:
    """A cell with a single wrong element is still shaded."""
    for axis, most in enumerate((_MOST_ROWS, _MOST_COLUMNS)):
        size = shares.shape[axis]
        starts = np.arange(min(size, most)) * size // min(size, most)
        counts = np.diff(starts, append=size).reshape((-1, 1) if axis == 0 else -1)
        shares = np.add.reduceat(shares, starts, axis) / counts
    levels = np.minimum(np.ceil(shares * _SHADES), _SHADES).astype(int)
    paths = [""] * (_SHADES + 1)
    for y, row in enumerate(levels.tolist()):
        x = 0
        for level, run in itertools.groupby(row):
            length = len(list(run))
            paths[level] += f"M{x} {y}h{length}v1h-{length}z"
            x += length
    shades = [
        (f"{0.2 + 0.8 * n / _SHADES:.2f}", path) for n, path in enumerate(paths) if n and path
    ]
    return Grid(len(levels), levels.shape[1], shades)


def _indices(is_hit: Array) -> str:
    if is_hit.all():
        return "every index"
    return words.listed(list(map(differences.span, ranges(is_hit))))
