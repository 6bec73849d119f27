"""The one owner of a fault's best test case.

A cut is smaller if it has a proper subset of the nodes. Faults are not monotonic (a cut can break
the fusion that one needs), so a subgraph that passes says nothing certain about its subsets.
"""

import math
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from typing import TypeVar

from trt_bisect.search.fault import Fault
from trt_bisect.search.oracle import Trial
from trt_bisect.search.subgraph import Cutter, Subgraph

_Given = TypeVar("_Given")
_NOTHING = Subgraph(frozenset())


class OutOfPatience(Exception):
    """Candidates are left, but the builds that a pass allowed itself are spent."""


class Reducer:
    def __init__(self, start: Fault) -> None:
        self._target, self._best = start.oracle.session.target, start

    @property
    def best(self) -> Fault:
        return self._best

    @property
    def cutter(self) -> Cutter:
        return self._best.cutter

    @property
    def nodes(self) -> frozenset[int]:
        return self._best.nodes

    @property
    def builds(self) -> int:
        """Those asked for, which is the same with any number of workers and any cache."""
        return self._target.trials

    def run(self, reduction_pass: Callable[[_Given], object], given: _Given) -> None:
        with self._target.counts.counting(reduction_pass.__name__, lambda: self.builds):
            reduction_pass(given)

    def keep(self, fault: Fault) -> None:
        self._target.counts.kept += fault.trial is not self._best.trial
        self._best = fault
        self._target.progress.nodes = len(self.cutter.real_nodes(self.nodes))

    def keep_trial(self, trial: Trial) -> None:
        self.keep(replace(self._best, trial=trial))

    def cut_to(self, nodes: Iterable[int]) -> Subgraph:
        return Subgraph(self.cutter.close(self.nodes.intersection(nodes)))

    def offer(self, nodes: Iterable[int]) -> bool:
        """Whether these nodes show the fault. If so, and they are fewer, they become the best."""
        subgraph = self.cut_to(nodes)
        return subgraph.nodes == self.nodes or self._try(self._if_smaller(subgraph))

    def first(self, candidates: Iterable[Iterable[int]], until: float = math.inf) -> int | None:
        """Keep the first that is smaller and still fails, and say which that was.

        Raises OutOfPatience once `builds` reaches `until`.
        """
        for position, subgraph in enumerate(self._best.oracle.in_turn(self._smaller(candidates))):
            if self.builds >= until:
                raise OutOfPatience
            if self._try(subgraph):
                return position
        return None

    def shortest(self, most: int, candidate: Callable[[int], Iterable[int]]) -> None:
        """Keep the shortest candidate that fails, by a binary search on its length."""
        low, high = 1, most
        while low < high:
            self._best.oracle.prefetch(self._smaller(map(candidate, _midpoints(low, high))))
            middle = next(_midpoints(low, high))
            low, high = (low, middle) if self.offer(candidate(middle)) else (middle + 1, high)

    def _smaller(self, candidates: Iterable[Iterable[int]]) -> Iterator[Subgraph]:
        return (self._if_smaller(self.cut_to(nodes)) for nodes in candidates)

    def _if_smaller(self, subgraph: Subgraph) -> Subgraph:
        has_named = self._best.named_node in (None, *subgraph.nodes)
        return subgraph if has_named and subgraph.nodes < self.nodes else _NOTHING

    def _try(self, subgraph: Subgraph) -> bool:
        if trial := self._best.oracle.failing(subgraph) if subgraph.nodes else None:
            self.keep_trial(trial)
        return trial is not None


def _midpoints(low: int, high: int) -> Iterator[int]:
    """Where a binary search may look, the likeliest first."""
    ranges = deque([(low, high)])
    while ranges:
        low, high = ranges.popleft()
        if low < high:
            middle = (low + high) // 2
            yield middle
            ranges += ((low, middle), (middle + 1, high))
