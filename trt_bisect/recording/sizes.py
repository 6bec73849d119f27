"""The sizes of all calls to one model, and the profile that admits them."""

import itertools
import operator
from collections import Counter
from collections.abc import Sequence
from typing import TypeAlias

from trt_bisect.tensors import Shape

# For each input its shape or, if it may be a shape tensor, its values.
Sizes: TypeAlias = tuple[Shape, ...]
# "min" or "max", and a position among all the numbers of a call's sizes.
Extreme: TypeAlias = tuple[str, int]

_MOST_COUNTED = 1024
# Fewer calls than this fit too many sums with a constant by chance.
_FEWEST_FOR_A_CONSTANT = 3


class SeenSizes:
    """Counts how often each set of sizes occurs, in bounded memory, and knows their extremes."""

    def __init__(self) -> None:
        self.counts = Counter[Sizes]()
        self._low: list[int] = []
        self._high: list[int] = []

    def add(self, sizes: Sizes) -> list[Extreme]:
        """Count a call, and give the extremes that it has set."""
        if sizes in self.counts:
            self.counts[sizes] += 1
            return []
        numbers = _flat(sizes)
        if not self.counts:
            self._low, self._high = list(numbers), list(numbers)
        if len(self.counts) < _MOST_COUNTED:
            self.counts[sizes] = 1
        extremes = []
        for place, number in enumerate(numbers):
            if number < self._low[place]:
                self._low[place] = number
                extremes.append(("min", place))
            elif number > self._high[place]:
                self._high[place] = number
                extremes.append(("max", place))
        return extremes

    def bounds(self) -> list[tuple[Shape, Shape, Shape]]:
        """Give each input's min, opt and max. The opt is the median of the commonest sizes."""
        most = max(self.counts.values())
        commonest = sorted((x for x, n in self.counts.items() if n == most), key=_flat)
        usual = commonest[len(commonest) // 2]
        low, high = map(iter, _corners(list(map(_flat, self.counts)), self._low, self._high))
        return [
            (tuple(itertools.islice(low, len(x))), x, tuple(itertools.islice(high, len(x))))
            for x in usual
        ]


def _flat(sizes: Sizes) -> Shape:
    return tuple(itertools.chain.from_iterable(sizes))


def _corners(
    calls: Sequence[Shape], low: list[int], high: list[int]
) -> tuple[list[int], list[int]]:
    """Widen the extremes so that the model can take all the least sizes at once, and the greatest.

    TensorRT requires that. A decoder's mask is as long as its cache and its new tokens together,
    but no call has both the longest cache and the most new tokens. A prefix may add a constant.
    """
    low, high = list(low), list(high)
    columns: dict[Shape, list[int]] = {}
    for place, column in enumerate(zip(*calls, strict=True)):
        if len(set(column)) > 1:
            columns.setdefault(column, []).append(place)
    alike: dict[Shape, list[Shape]] = {}
    for column in columns:
        alike.setdefault(_steps(column), []).append(column)
    pairs = sorted(itertools.combinations(columns, 2), key=lambda x: sum(map(sum, x)))
    for (first, second), combine in itertools.product(pairs, (operator.add, operator.mul)):
        a, b = columns[first][0], columns[second][0]
        result = tuple(map(combine, first, second))
        may_add = combine is operator.add and len(calls) >= _FEWEST_FOR_A_CONSTANT
        for column in alike.get(_steps(result), ()):
            more = column[0] - result[0]
            if column not in (first, second) and (more == 0 or (more > 0 and may_add)):
                for place in columns[column]:
                    low[place] = min(low[place], combine(low[a], low[b]) + more)
                    high[place] = max(high[place], combine(high[a], high[b]) + more)
    return low, high


def _steps(column: Shape) -> Shape:
    return tuple(size - column[0] for size in column)
