"""Make as many of some changes as will go, in few builds."""

import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

from trt_bisect.trials.schedule import Scheduler

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")


@dataclass(frozen=True)
class Gain(Generic[_Item, _Result]):
    """Holds some changes that work together, and what came of them."""

    items: Sequence[_Item]
    result: _Result


@dataclass(frozen=True)
class Minimiser(Generic[_Item, _Result]):
    """Tries changes of one kind. `test` makes some at once, and gives None unless they work."""

    schedule: Scheduler
    test: Callable[[Sequence[_Item]], _Result | None]

    def attempt(self, items: Sequence[_Item]) -> Gain[_Item, _Result] | None:
        return None if (result := self.test(items)) is None else Gain(items, result)

    def merged(self, gains: Sequence[Gain[_Item, _Result]]) -> Gain[_Item, _Result] | None:
        """Join gains that work apart: all of them, or else the first half, and so on."""
        counts = (len(gains) >> halvings for halvings in range(len(gains).bit_length() - 1))
        joined = ([item for each in gains[:count] for item in each.items] for count in counts)
        return self.schedule.first(joined, self.attempt) or next(iter(gains), None)

    def in_runs(
        self,
        items: Sequence[_Item],
        keep: Callable[[_Result], object],
        length: int,
        most: float = math.inf,
    ) -> int:
        """Offer every item, in runs that double after a success and halve after a failure.

        `keep` gets each success, on which later tests build. That takes one attempt an item if all
        fail, and log2 if all work. Gives the number of attempts, which is at `most` that.
        """
        attempts = 0
        while items and attempts < most:
            length = min(length, len(items))
            spans = [(0, length >> halvings) for halvings in range(length.bit_length() - 1)]
            spans += ((at, at + 1) for at in range(len(items)))
            spans = list(itertools.islice(spans, int(min(len(spans), most - attempts))))
            found = self.schedule.position([items[a:b] for a, b in spans], self.test)
            if not found:
                return attempts + len(spans)
            keep(found[1])
            start, end = spans[found[0]]
            items, length, attempts = items[end:], 2 * (end - start), attempts + found[0] + 1
        return attempts
