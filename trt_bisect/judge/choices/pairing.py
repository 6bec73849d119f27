"""Pair the rows of two results by their values.

A table has the shape (lists, rows, columns). Each list, such as one image's detections, is
paired by itself.
"""

from typing import NamedTuple

import numpy as np

from trt_bisect.tensors import Array

# Distances are in units of a column's spread. NaN and infinity count as this far out.
_FAR = 1e3
# A sorted column says where a row stands, and hardly which row it is.
_WEIGHT_IF_SORTED = 0.03
# Equal rows, such as padding, are paired in order. The cost of a move must not outweigh a value.
_COST_OF_LONGEST_MOVE, _BEYOND_REACH = 1e-9, 1e12
_EQUAL, _TIMES_USUAL = 1e-12, 20
_ROUNDS = 24


class Pairs(NamedTuple):
    """Says, for each expected row, which row of another table goes with it."""

    partner: Array
    """The position of its row in the other table, or -1."""
    is_same: Array
    """Whether the two are one row: neither has a nearer one, and they are as near as others."""

    def rows_of(self, other: Array, otherwise: Array) -> Array:
        """Put the other table in the expected order, with `otherwise` for a row with no partner."""
        if not other.shape[1]:
            return otherwise
        found = np.take_along_axis(other, self.partner[..., None], 1)
        return np.where(self.partner[..., None] < 0, otherwise, found)

    def left_over(self, kept: Array, count: int) -> Array:
        """Mark those of the other table's `count` rows that are no partner of a `kept` row."""
        left = np.ones((len(kept), count), bool)
        left[np.nonzero(kept)[0], self.partner[kept]] = False
        return left

    @property
    def moves(self) -> Array:
        return np.asarray(np.abs(self.partner - np.arange(self.partner.shape[1])))


def pair(
    expected: Array, other: Array, reach: Array | None = None, is_spare: Array | None = None
) -> Pairs:
    """Pair the nearest rows first.

    `reach` is how many places each expected row may move. Of equal rows, a spare one comes last.
    """
    (lists, rows, _), others = expected.shape, other.shape[1]
    partner = np.full((lists, rows), -1)
    if not rows or not others:
        return Pairs(partner, partner >= 0)
    if rows == others == 1:
        return Pairs(partner + 1, partner < 0)
    distances = _distances(expected, other)
    moves = np.abs(np.arange(rows)[:, None] - np.arange(others))
    costs = distances + moves * (_COST_OF_LONGEST_MOVE / max(rows, others))
    if reach is not None:
        costs += _BEYOND_REACH * (moves > reach[..., None])
    if is_spare is not None:
        costs += 2 * _COST_OF_LONGEST_MOVE * is_spare[..., None]
    for _ in range(_ROUNDS):
        best, chosen_by = costs.argmin(2), costs.argmin(1)
        is_mutual = np.take_along_axis(chosen_by, best, 1) == np.arange(rows)
        is_mutual &= np.isfinite(np.take_along_axis(costs, best[..., None], 2)[..., 0])
        which, row = np.nonzero(is_mutual)
        partner[which, row] = best[which, row]
        costs[which, row], costs[which, :, best[which, row]] = np.inf, np.inf
        if ((partner >= 0).sum(1) == min(rows, others)).all():
            break
    apart = np.take_along_axis(distances, partner[..., None], 2)[..., 0]
    least = np.minimum(distances.min(2), np.take_along_axis(distances.min(1), partner, 1))
    is_same = (partner >= 0) & (apart <= least + _COST_OF_LONGEST_MOVE)
    # A row that has dropped out and one that has come in may be each other's nearest by chance.
    if (usual := apart[is_same & (apart > _EQUAL)]).size:
        is_same &= apart <= _TIMES_USUAL**2 * np.median(usual)
    return Pairs(partner, is_same)


def _distances(expected: Array, other: Array) -> Array:
    """Give the squared distance from each expected row to each other one."""
    with np.errstate(all="ignore"):
        finite = np.where(np.isfinite(expected), expected, 0)
        centre, spread = finite.mean((0, 1)), finite.std((0, 1))
        spread = np.where(spread > 0, spread, np.where(centre, np.abs(centre), 1))
        steps = np.diff(finite, axis=1)
        is_sorted = ((steps >= 0).all(1) | (steps <= 0).all(1)).all(0)
        weight = np.where(is_sorted & ~is_sorted.all(), _WEIGHT_IF_SORTED, 1)
        left, right = (
            np.nan_to_num((x - centre) / spread, nan=_FAR).clip(-_FAR, _FAR) * weight
            for x in (expected, other)
        )
    squares = np.square(left).sum(2)[:, :, None] + np.square(right).sum(2)[:, None, :]
    return np.asarray(squares - 2 * left @ right.swapaxes(1, 2))
