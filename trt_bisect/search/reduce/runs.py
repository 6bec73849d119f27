"""Apply as many of a list of changes as will go, in few builds."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

_Item = TypeVar("_Item")


def in_runs(
    items: Sequence[_Item],
    first: Callable[[Iterable[Sequence[_Item]]], int | None],
    length: int = 1,
    growth: int = 2,
) -> None:
    """Offer every item, in runs that grow after a success and halve after a failure.

    `first` takes the first of some runs that works, and says which. From a length of one, it
    costs one attempt an item when all fail, and log2 when all work.
    """
    while items:
        length = min(length, len(items))
        runs = [(0, length >> halvings) for halvings in range(length.bit_length() - 1)]
        runs += ((at, at + 1) for at in range(len(items)))
        if (taken := first(items[start:end] for start, end in runs)) is None:
            return
        start, end = runs[taken]
        items, length = items[end:], (end - start) * growth
