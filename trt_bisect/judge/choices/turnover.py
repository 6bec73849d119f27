"""Judge a table of rows by what the noisy draws did to it.

Each draw's rows are paired with the expected ones. That shows how far a row's values move, how
far it moves in its list, whether it can drop out, and which other rows can come in.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from trt_bisect.judge.choices.pairing import pair
from trt_bisect.judge.difference import distance
from trt_bisect.judge.error_bound.spread import MARGIN, modest
from trt_bisect.tensors import Array

_ELEMENTS_AT_ONCE = 2**22
# How many draws are each held against all the others.
_DRAWS_LEFT_OUT = 4


class Judged(NamedTuple):
    """Holds the result of judging a table of rows."""

    ordered: Array
    """The table in the expected order. A row that has dropped out is as expected."""
    wrong: Array
    """Marks the places, in either table, of rows that are lost or should not be there."""
    moved: int
    replaced: int
    unknown: int
    """How many rows came in that no draw has, where the draws all have such rows too."""


class Turnover:
    """Judges a table of rows by how the draws moved, dropped and brought in rows."""

    def __init__(
        self, expected: Array, draws: Sequence[Array], floor: Array, *, has_open_order: bool
    ) -> None:
        """Pair each draw with the expected rows. `floor` is what storing an element may cost."""
        self._expected = expected
        # Labels and indices are not rounded, so a row with another one is another row.
        is_whole = np.all([(x == np.rint(x)).all((0, 1)) for x in (expected, *draws)], 0)
        largest, moves = np.zeros(expected.shape), np.zeros(expected.shape[:2])
        self._can_drop = np.zeros(expected.shape[:2], bool)
        self._entering: list[tuple[Array, Array]] = []
        for draw in draws:
            pairs = pair(expected, draw)
            moved = distance(expected, pairs.rows_of(draw, expected))
            stays = pairs.is_same & ~moved[..., is_whole].any(-1)
            largest = np.maximum(largest, np.where(stays[..., None], moved, 0))
            moves = np.maximum(moves, pairs.moves * stays)
            self._can_drop |= ~stays
            self._entering.append((draw, pairs.left_over(stays, draw.shape[1])))
        usual = [modest(column) for column in np.moveaxis(largest, -1, 0)]
        self.allowance = np.where(is_whole, 0, floor + MARGIN * (largest + usual))
        steady = self.allowance[~self._can_drop if not self._can_drop.all() else self._can_drop]
        self._of_any_row = np.where(np.isfinite(steady), steady, 0).max(0, initial=0)
        self._reach = np.where(self._can_drop | has_open_order, np.inf, MARGIN * moves)

    def judge(self, actual: Array) -> Judged:
        expected, pairs = self._expected, pair(self._expected, actual, self._reach, self._can_drop)
        ordered = pairs.rows_of(actual, expected)
        allowed = np.where(self._can_drop[..., None], self._of_any_row, 0)
        is_near = (distance(expected, ordered) <= np.maximum(self.allowance, allowed)).all(-1)
        stays = is_near & (pairs.partner >= 0) & (pairs.moves <= self._reach)
        entered = pairs.left_over(stays, actual.shape[1])
        unknown = self._in_no_draw(actual, entered, self._entering)
        wrong = np.zeros((len(expected), max(expected.shape[1], actual.shape[1])), bool)
        wrong[:, : expected.shape[1]] = ~stays & ~self._can_drop
        if unknown.any() and unknown.sum() > MARGIN * self._most_unknown_in_a_draw():
            wrong[:, : actual.shape[1]] |= unknown
        return Judged(
            np.where(stays[..., None], ordered, expected),
            wrong,
            moved=int(np.count_nonzero(pairs.moves * stays)),
            replaced=int(max(entered.sum(), (~stays).sum())),
            unknown=int(unknown.sum()),
        )

    def _most_unknown_in_a_draw(self) -> int:
        """Count the most rows that one draw alone brings in, as it does where very many tie."""
        counts = [0]
        for number, (draw, entered) in enumerate(self._entering[:_DRAWS_LEFT_OUT]):
            others = self._entering[:number] + self._entering[number + 1 :]
            counts.append(int(self._in_no_draw(draw, entered, others).sum()))
        return max(counts)

    def _in_no_draw(
        self, table: Array, entered: Array, draws: Sequence[tuple[Array, Array]]
    ) -> Array:
        """Mark those of the `entered` rows that came into the same list in none of the draws."""
        unknown = entered.copy()
        for draw, is_new in draws:
            lists, rows = np.nonzero(unknown & is_new.any(1, keepdims=True))
            step = max(1, _ELEMENTS_AT_ONCE // max(1, draw[:1].size))
            for start in range(0, len(rows), step):
                which, row = lists[start : start + step], rows[start : start + step]
                apart = distance(*np.broadcast_arrays(table[which, row][:, None], draw[which]))
                is_known = ((apart <= self._of_any_row).all(-1) & is_new[which]).any(-1)
                unknown[which, row] = ~is_known
        return unknown
