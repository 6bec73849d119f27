"""Drop nodes from a set for as long as it passes, the matrix products first."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

from trt_bisect.search.minimise import Minimiser
from trt_bisect.trials.schedule import Scheduler

Nodes: TypeAlias = frozenset[int]


class Pruned(NamedTuple):
    sets: list[Nodes]
    """Each that passed, from the largest."""
    is_minimal: bool
    """Whether no single node can be dropped from the last."""


class Pruner(NamedTuple):
    """Drops nodes in at `most` so many tests, and tells `keep` of each smaller set that passes."""

    schedule: Scheduler
    passes: Callable[[Nodes], bool]
    is_heavy: Callable[[int], bool]
    most: int
    keep: Callable[[Nodes], object] = lambda _: None

    def pruned(self, nodes: Nodes, *, singly: bool, again: bool) -> Pruned:
        """Prune a set: `singly` if most of it is needed, and `again` while that frees more."""
        sets, left = [nodes], self.most

        def without(run: Sequence[int]) -> Nodes | None:
            return fewer if self.passes(fewer := sets[-1].difference(run)) else None

        def keep(fewer: Nodes) -> None:
            sets.append(fewer)
            self.keep(fewer)

        while True:
            before = len(sets)
            # The products take most of the time, so they get the first chance to stay narrow.
            for heavy in (True, False):
                group = [index for index in sorted(sets[-1]) if self.is_heavy(index) == heavy]
                length = 1 if singly else max(1, len(group))
                left -= Minimiser(self.schedule, without).in_runs(group, keep, length, left)
            if len(sets) == before or not again:
                return Pruned(sets, len(sets) == before and left > 0)
            singly = True
