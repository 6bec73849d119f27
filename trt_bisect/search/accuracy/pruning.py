"""Drop nodes from a set for as long as it passes, the matrix products first."""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, TypeAlias

from trt_bisect.search.reduce import in_runs

Nodes: TypeAlias = frozenset[int]
# Takes sets of nodes, and gives the position of the first that passes.
First: TypeAlias = Callable[[Iterable[Nodes]], int | None]


class Pruned(NamedTuple):
    sets: list[Nodes]
    """Each that passed, from the largest."""
    is_minimal: bool
    """Whether no single node can be dropped from the last."""


def pruned(
    nodes: Nodes,
    first: First,
    is_heavy: Callable[[int], bool],
    most: int,
    *,
    singly: bool,
    again: bool,
) -> Pruned:
    """`singly` is for a set of which most is needed. Going through `again` may free more."""
    sets, attempts = [nodes], itertools.count()

    def drop(runs: Iterable[Sequence[int]]) -> int | None:
        offered, kept = itertools.tee(sets[-1].difference(run) for run in runs)
        taken = first(itertools.takewhile(lambda _: next(attempts) < most, offered))
        if taken is not None:
            sets.append(next(itertools.islice(kept, taken, None)))
        return taken

    while True:
        before = len(sets)
        # The products take most of the time, so they get the first chance to stay narrow.
        for heavy in (True, False):
            group = [index for index in sorted(sets[-1]) if is_heavy(index) == heavy]
            in_runs(group, drop, 1 if singly else max(1, len(group)))
        if len(sets) == before or not again:
            return Pruned(sets, len(sets) == before and next(attempts) <= most)
        singly = True
