"""The one owner of a fault's best test case.

A cut is smaller if it has a proper subset of the nodes. Faults are not monotonic (a cut can break
the fusion that one needs), so a subgraph that passes says nothing certain about its subsets.
"""

from collections.abc import Callable, Iterable, Sequence, Set

from trt_bisect.search.fault import Fault
from trt_bisect.search.minimise import Minimiser
from trt_bisect.search.oracle import Trial
from trt_bisect.search.subgraph import Cutter, Subgraph


class Reducer:
    """Holds the best test case so far, and takes a cut in its place if that fails too."""

    def __init__(self, start: Fault) -> None:
        self._target, self._best = start.oracle.session.target, start
        self._pass = ""
        self._refused: set[Subgraph] = set()

    @property
    def best(self) -> Fault:
        return self._best

    @property
    def confirmed(self) -> Fault:
        """Give the fault as it was found in the model's own graph, before any edit."""
        return self._best.origin or self._best

    @property
    def cutter(self) -> Cutter:
        return self._best.cutter

    @property
    def nodes(self) -> frozenset[int]:
        return self._best.nodes

    def run(self, reduction_pass: "Callable[[Reducer], None]") -> None:
        self._pass = reduction_pass.__name__
        reduction_pass(self)

    def keep(self, fault: Fault) -> None:
        self._best = fault
        self._target.progress.narrow(len(self.cutter.real_nodes(self.nodes)))

    def cut_to(self, nodes: Iterable[int]) -> Subgraph:
        return Subgraph(self.cutter.close(self.nodes.intersection(nodes)))

    def first(self, candidates: Iterable[Iterable[int]]) -> bool:
        """Keep the first set of nodes that is smaller and still fails, and say whether one was."""
        if trial := self._target.schedule.first(candidates, self._failing):
            self._keep_cut(trial)
        return trial is not None

    def shortest(self, most: int, candidate: Callable[[int], Iterable[int]]) -> None:
        """Keep the shortest candidate that fails, by halving its length. Each holds the shorter."""
        start = Reducer(self._best)
        start._pass = self._pass

        def failing(length: int) -> Trial | None:
            is_all = start.cut_to(nodes := set(candidate(length))).nodes == start.nodes
            return start.best.trial if is_all else start._failing(nodes)

        self._target.schedule.least(range(1, most), failing, self._keep_cut)

    def drop(
        self, runs: Sequence[Set[int]], rest: Callable[[Set[int]], Iterable[int]]
    ) -> tuple[list[Set[int]], int]:
        """Try without each run of nodes, and then without all those that can go.

        `rest` gives what is left without some nodes. Gives the runs that could go, though not with
        the others, and the number of cuts that were refused for the first time.
        """
        schedule, before = self._target.schedule, len(self._refused)
        minimiser = Minimiser[Set[int], Trial](
            schedule, lambda some: self._failing(rest(frozenset().union(*some)))
        )
        gains = schedule.each([[run] for run in runs], minimiser.attempt)
        refused = (self._smaller(rest(x)) for x, gain in zip(runs, gains, strict=True) if not gain)
        self._refused.update(filter(None, refused))
        if not (merged := minimiser.merged(works := list(filter(None, gains)))):
            return [], len(self._refused) - before
        self._keep_cut(merged.result)
        return [each.items[0] for each in works[len(merged.items) :]], 0

    def _keep_cut(self, trial: Trial) -> None:
        if trial.subgraph.nodes != self.nodes:
            self._target.counts.gains[self._pass] += 1
            self.keep(self._best.with_trial(trial))

    def _smaller(self, nodes: Iterable[int]) -> Subgraph | None:
        subgraph = self.cut_to(nodes)
        has_named = self._best.named_node in (None, *subgraph.nodes)
        return subgraph if has_named and frozenset() < subgraph.nodes < self.nodes else None

    def _failing(self, nodes: Iterable[int]) -> Trial | None:
        if not (subgraph := self._smaller(nodes)):
            return None
        self._target.counts.builds[self._pass] += not self._best.oracle.answers(subgraph)
        return self._best.oracle.failing(subgraph)
