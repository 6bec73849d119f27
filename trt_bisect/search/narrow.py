"""Cut a failing piece down. Nothing is marked inside, and every step kept has failed.

Smaller means a proper subset of the nodes. Faults are not monotonic (a cut can break the fusion
that one needs), so a piece that passes says nothing certain about its subsets.
"""

import bisect
from collections.abc import Callable, Iterable, Sequence

from trt_bisect.search.problem import Answer, Problem, Trial
from trt_bisect.search.subject import Selection

# Thinning costs about two builds for each node that has to stay. So it gives up after this many
# pieces in a row have passed, which is enough to finish on a piece of ten nodes or so.
_PATIENCE = 20
_SHORT_PATIENCE = 8
_LARGE = 64


class Narrowing:
    def __init__(self, problem: Problem, start: Trial) -> None:
        self.problem, self.subject = problem, problem.subject
        self.best = problem.best = start
        self.fault = start.failure
        self.finished = False
        """Whether no single node can be cut out of the best piece."""

    @property
    def nodes(self) -> frozenset[int]:
        return self.best.selection.nodes

    def run(self) -> None:
        subject = self.subject
        self._follow_hints()
        self._step_into_windows()
        self._bisect_both_ends()
        slow = self.fault is not None and self.fault.stage == "timeout"
        done = self._thin(
            subject.main_nodes, self._offer_with_support, _SHORT_PATIENCE if slow else _PATIENCE
        )
        # The fault may need none of the weight and shape arithmetic, or lie wholly in it.
        main = subject.main_nodes(self.nodes)
        if not self.offer(main):
            self.offer(subject.real_nodes(self.nodes.difference(main)))
        patience = _PATIENCE if done and not slow else _SHORT_PATIENCE
        self.finished = self._thin(subject.real_nodes, self.offer, patience)
        constants = self.nodes.difference(subject.real_nodes(self.nodes))
        if self.fault and self.offer(constants):  # A Constant has attributes to trip over too.
            self._thin(sorted, self.offer, _PATIENCE)

    def offer(self, nodes: Iterable[int]) -> bool:
        """Whether these nodes show the fault. If so, and they are fewer, they become the best."""
        chosen = self.subject.close(self.nodes.intersection(nodes))
        if chosen == self.nodes:
            return True
        if not chosen or not chosen < self.nodes:
            return False
        answer, trial = self.problem.check(Selection(chosen), self.fault)
        if answer is Answer.SAME:
            self.adopt(trial)
        return answer is Answer.SAME

    def adopt(self, trial: Trial) -> None:
        self.best = self.problem.best = trial

    def needed(self, nodes: Iterable[int]) -> list[int]:
        """Those without which the best piece is known to pass."""
        real = set(self.subject.real_nodes(self.nodes))
        return [
            index
            for index in nodes
            if self.problem.has_passed(Selection(self.subject.close(real - {index})), self.fault)
        ]

    def named_node(self) -> int | None:
        """The node that the target's own error points to."""
        position = self.best.failure.node if self.best.failure else None
        order = sorted(self.nodes)
        return order[position] if position is not None and position < len(order) else None

    def _offer_with_support(self, nodes: Iterable[int]) -> bool:
        return self.offer(self.subject.with_support(nodes))

    def _follow_hints(self) -> None:
        graph = self.subject.graph
        if (named := self.named_node()) is not None:
            self._offer_with_support([named])
        elif self.best.wrong:
            self.offer(graph.ancestors(graph.producers([self.best.wrong[0].tensor])))

    def _step_into_windows(self) -> None:
        """Keep whichever of two overlapping windows fails, while the piece is large.

        Finding one end at a time builds most of the piece log2(n) times. These builds add up to
        at most 3.3 times the piece, and they find any fault that spans under a quarter of it.
        """
        while len(order := self.subject.main_nodes(self.nodes)) > _LARGE:
            before, length = self.nodes, len(order) * 5 // 8
            if not self._offer_with_support(order[:length]):
                self._offer_with_support(order[-length:])
            if self.nodes == before:
                return
            self._follow_hints()

    def _bisect_both_ends(self) -> None:
        """Find the shortest failing start of the piece, then the shortest failing end of that."""
        for step in (1, -1):
            order = self.subject.main_nodes(self.nodes)[::step]
            bisect.bisect_left(
                range(1, len(order)),
                True,
                key=lambda count: self._offer_with_support(order[:count]),
            )
            self._follow_hints()

    def _thin(
        self,
        removable: Callable[[Iterable[int]], Sequence[int]],
        offer: Callable[[Iterable[int]], bool],
        patience: int,
    ) -> bool:
        """Cut out ever shorter runs of nodes, until none can go. False if it gave up."""
        target, allowed = self.problem.target, patience * self.problem.tries
        length, last_gain = len(removable(self.nodes)), target.trials
        while True:
            length = max(1, length // 2)
            before = self.nodes
            order = removable(before)[::-1]
            for start in range(0, len(order), length):
                if target.trials - last_gain >= allowed:
                    return False
                run, current = order[start : start + length], self.nodes
                if not current.isdisjoint(run):
                    offer(removable(current.difference(run)))
                if self.nodes != current:
                    self._follow_hints()
                    last_gain = target.trials
            if length == 1 and self.nodes == before:
                return True
