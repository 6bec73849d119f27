"""Cut a failing piece down. Nothing is marked inside, and every step kept has failed.

Smaller means a proper subset of the nodes. Faults are not monotonic (a cut can break the fusion
that one needs), so a piece that passes says nothing certain about its subsets.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence

from trt_bisect.search.oracle.trials import Answer, Order, Problem, Trial
from trt_bisect.search.subgraph.cutter import Subgraph

# Thinning costs about two builds for each node that has to stay. So it gives up after this many
# pieces in a row have passed, which is enough to finish on a piece of ten nodes or so.
_PATIENCE = 20
_SHORT_PATIENCE = 8
_LARGE = 64
# A piece of more nodes than this is first tried in windows of a sixth, which overlap by half.
_MEDIUM, _WINDOWS_APART = 24, 6
# If more windows than this cannot tell, the cause is one that their halves would have too.
_MOST_UNCLEAR = 3


class Narrowing:
    def __init__(self, problem: Problem, start: Trial) -> None:
        self.problem, self.cutter = problem, problem.cutter
        self.best = start
        self.fault = start.failure
        self.finished = False
        """Whether no single node can be cut out of the best piece."""

    @property
    def nodes(self) -> frozenset[int]:
        return self.best.subgraph.nodes

    @property
    def hangs(self) -> bool:
        return self.fault is not None and self.fault.stage == "timeout"

    def run(self) -> None:
        cutter = self.cutter
        self.adopt(self.best)
        self.problem.target.progress.enter("Bisecting")
        self._follow_hints()
        self._step_into_windows()
        self._bisect_both_ends()
        patience = _SHORT_PATIENCE if self.hangs else _PATIENCE
        done = self._thin(cutter.main_nodes, cutter.with_support, patience)
        # The fault may need none of the weight and shape arithmetic, or lie wholly in it.
        main = cutter.main_nodes(self.nodes)
        self._offer_until_one_fails([main, cutter.real_nodes(self.nodes.difference(main))])
        patience = _PATIENCE if done and not self.hangs else _SHORT_PATIENCE
        self.finished = self._thin(cutter.real_nodes, set, patience)
        constants = self.nodes.difference(cutter.real_nodes(self.nodes))
        if self.fault and self.offer(constants):  # A Constant has attributes to trip over too.
            self._thin(sorted, set, _PATIENCE)

    def offer(self, nodes: Iterable[int]) -> bool:
        """Whether these nodes show the fault. If so, and they are fewer, they become the best."""
        chosen = self._closed(nodes)
        if chosen == self.nodes:
            return True
        if not chosen or not chosen < self.nodes:
            return False
        answer, trial = self.problem.check(Subgraph(chosen), self.fault)
        if answer is Answer.SAME:
            self.adopt(trial)
        return answer is Answer.SAME

    def adopt(self, trial: Trial) -> None:
        self.best = self.problem.best = trial
        self.problem.target.progress.nodes = len(self.cutter.real_nodes(self.nodes))

    def needed(self, nodes: Iterable[int]) -> list[int]:
        """Those without which the best piece is known to pass."""
        real = set(self.cutter.real_nodes(self.nodes))
        return [
            index
            for index in nodes
            if self.problem.has_passed(Subgraph(self.cutter.close(real - {index})), self.fault)
        ]

    def named_node(self) -> int | None:
        """The node that the target's own error points to."""
        position = self.best.failure.node if self.best.failure else None
        order = sorted(self.nodes)
        return order[position] if position is not None and position < len(order) else None

    def small_windows(self) -> list[set[int]]:
        """What `run` is likely to try first."""
        order = self.cutter.main_nodes(self.nodes)
        return self._windows(order, _WINDOWS_APART) if len(order) > _MEDIUM else []

    def _closed(self, nodes: Iterable[int]) -> frozenset[int]:
        return self.cutter.close(self.nodes.intersection(nodes))

    def _orders(self, candidates: Iterable[Iterable[int]]) -> Iterator[Order]:
        smaller = (each for each in map(self._closed, candidates) if each and each < self.nodes)
        return self.problem.orders_to_check(map(Subgraph, smaller), self.fault)

    def _offer_until_one_fails(self, candidates: Sequence[Iterable[int]]) -> None:
        for nodes in self.problem.in_turn(candidates, self._orders):
            if self.offer(nodes):
                return

    def _offer_with_support(self, nodes: Iterable[int]) -> bool:
        return self.offer(self.cutter.with_support(nodes))

    def _follow_hints(self) -> None:
        graph = self.cutter.graph
        if (named := self.named_node()) is not None:
            self._offer_with_support([named])
        elif self.best.wrong:
            self.offer(graph.ancestors(graph.producers([self.best.wrong[0].tensor])))

    def _step_into_windows(self) -> None:
        """Keep whichever of some overlapping windows fails, while the piece is large.

        Finding one end at a time builds most of the piece log2(n) times. The small windows add
        up to under twice the piece, can be built all at once, and find a fault that spans under
        a twelfth of it. The two large ones find any that spans under a quarter.
        """
        while self._step_into(self.small_windows()) or self._step_into(self._unclear_halves()):
            self._follow_hints()
        while self._step_into(self._large_windows()):
            self._follow_hints()

    def _step_into(self, windows: Sequence[set[int]]) -> bool:
        before = self.nodes
        self._offer_until_one_fails([each for each in windows if self._closed(each) != before])
        return self.nodes != before

    def _windows(self, order: Sequence[int], apart: int) -> list[set[int]]:
        """`apart` of them side by side, and one across each seam."""
        ends = [len(order) * half // (2 * apart) for half in range(2 * apart + 1)]
        spans = zip(ends, ends[2:], strict=False)
        return [self.cutter.with_support(order[start:end]) for start, end in spans]

    def _unclear_halves(self) -> list[set[int]]:
        """A window that trips over another fault may still hold this one."""
        unclear = [
            self.cutter.main_nodes(window)
            for window in self.small_windows()
            if Answer.UNKNOWN in self.problem.answers(Subgraph(self._closed(window)), self.fault)
        ]
        if len(unclear) > _MOST_UNCLEAR:
            return []
        return [half for order in unclear for half in self._windows(order, 2)]

    def _large_windows(self) -> list[set[int]]:
        order = self.cutter.main_nodes(self.nodes)
        length = len(order) * 5 // 8
        ends = (order[:length], order[-length:]) if len(order) > _LARGE else ()
        return list(map(self.cutter.with_support, ends))

    def _bisect_both_ends(self) -> None:
        """Find the shortest failing start of the piece, then the shortest failing end of that."""
        for step in (1, -1):
            order = self.cutter.main_nodes(self.nodes)[::step]
            low, high = 1, len(order)
            while low < high:
                starts = (order[:count] for count in _midpoints(low, high))
                self.problem.foresee(self._orders(map(self.cutter.with_support, starts)))
                middle = next(_midpoints(low, high))
                fails = self._offer_with_support(order[:middle])
                low, high = (low, middle) if fails else (middle + 1, high)
            self._follow_hints()

    def _thin(
        self,
        removable: Callable[[Iterable[int]], Sequence[int]],
        complete: Callable[[Iterable[int]], set[int]],
        patience: int,
    ) -> bool:
        """Cut out ever shorter runs of nodes, until none can go. False if it gave up."""
        target, allowed = self.problem.target, patience * self.problem.tries
        length, last_gain = len(removable(self.nodes)), target.trials
        while True:
            length = max(1, length // 2)
            before = self.nodes
            order = removable(before)[::-1]
            runs = [order[start : start + length] for start in range(0, len(order), length)]
            for position, run in enumerate(runs):
                if target.trials - last_gain >= allowed:
                    return False
                current = self.nodes
                if not current.isdisjoint(run):
                    rests = (complete(removable(current.difference(x))) for x in runs[position:])
                    self.problem.foresee(self._orders(rests))
                    self.offer(complete(removable(current.difference(run))))
                if self.nodes != current:
                    self._follow_hints()
                    last_gain = target.trials
            if length == 1 and self.nodes == before:
                return True


def _midpoints(low: int, high: int) -> Iterator[int]:
    """Where a binary search may look, the likeliest first."""
    ranges = deque([(low, high)])
    while ranges:
        low, high = ranges.popleft()
        if low < high:
            middle = (low + high) // 2
            yield middle
            ranges += ((low, middle), (middle + 1, high))
