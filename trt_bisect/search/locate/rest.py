"""What is left of a model once the failing nodes are cut out, and what cutting may do to it."""

import re
from collections.abc import Collection, Iterable

import numpy as np

from trt_bisect.graph import cut
from trt_bisect.judge.failures import got_further
from trt_bisect.search.oracle import Oracle, Trial, Trials
from trt_bisect.search.subgraph import Subgraph
from trt_bisect.trials.outcome import Failure

_BLAMED_INPUT = re.compile(r"[Nn]etwork input (\S+)")


def blames_an_input(failure: Failure) -> bool:
    return bool(_BLAMED_INPUT.search(failure.message))


class Rest:
    def __init__(self, oracle: Oracle) -> None:
        self.oracle, self._graph = oracle, oracle.cutter.graph
        self._first: tuple[int, Failure] | None = None
        self._unchecked: set[int] = set()
        self._not_imported: set[int] = set()

    def remove(self, nodes: Collection[int], failure: Failure) -> None:
        """Leave these failing nodes out of the rest.

        The first call must be for the failure of the user's own model.
        """
        if any(each.is_static and each.node == failure.node for each in failure.refusals):
            self._not_imported.update(nodes)
        self.oracle = Oracle(Trials(self.oracle.session, self.oracle.cutter.without(nodes)))
        self._first = self._first or (min(self.oracle.cutter.removed), failure)

    def skip(self, index: int, failure: Failure) -> None:
        """Leave out a node whose failure may come of cutting, and those of its op in that case."""
        graph, unsure = self._graph, self.unsure()
        readers = {i for name in unsure for i in graph.consumers.get(name, ())}
        nodes = {index, *(i for i in readers if graph.op(i) == graph.op(index))}
        self._unchecked |= nodes - self.oracle.cutter.removed
        self.remove(nodes, failure)

    def subgraph(self) -> Subgraph:
        cutter, graph = self.oracle.cutter, self._graph
        left = set(cutter.main_nodes(cutter.whole.nodes)) - cutter.removed - self._unchecked
        if self._first and self._first[1].refusals:
            # An output of 8 bits would fail by our doing, and the parser has got past its writer.
            loose = (n for n in cut.leaving(graph, left) if n not in graph.outputs)
            narrow = (n for n in loose if self._holds(n, np.int8) or self._holds(n, np.uint8))
            left -= {index for index in graph.producers(narrow) if index < max(cutter.removed)}
        if not cutter.removed.isdisjoint(cutter.runnable(left).nodes):
            tied = {i for i in left if not cutter.removed.isdisjoint(cutter.runnable([i]).nodes)}
            self._unchecked |= tied
            left -= tied
        return cutter.runnable(left)

    def unsure(self) -> set[str]:
        """Name the tensors that a subgraph may feed otherwise than the user's model would.

        The parser holds UINT8 in other types, by rules that depend on the node that writes it.
        """
        cutter = self.oracle.cutter
        written = (name for index in cutter.removed for name in self._graph.writes[index])
        return cutter.guessed.union(name for name in written if self._holds(name, np.uint8))

    def may_come_of_cutting(self, trial: Trial, culprit: int, nodes: Iterable[int]) -> bool:
        """Say whether a trial of the rest may have failed only because the model was cut.

        `nodes` are those that the failure needs.
        """
        graph, failure = self._graph, trial.failure
        if not self._first or not failure or trial.subgraph.untouched:
            return False
        first_node, first = self._first
        made = set(cut.entering(graph, trial.subgraph.nodes)).difference(graph.inputs)
        return (
            # The target got past that node with the user's own model.
            (culprit < first_node and not got_further(failure, first))
            or not self.unsure().isdisjoint(name for i in nodes for name in graph.reads[i])
            or not made.isdisjoint(_BLAMED_INPUT.findall(failure.message))
        )

    def not_checked(self) -> list[int]:
        """List the nodes on which no build could tell, for lack of a failing one."""
        cutter, graph = self.oracle.cutter, self._graph
        readers = {index for name in cutter.guessed for index in graph.consumers.get(name, ())}
        # Whether a node may write UINT8 depends on its reader, which is gone.
        operands = (name for index in self._not_imported for name in graph.reads[index])
        narrow = (n for n in operands if n not in cutter.constant and self._holds(n, np.uint8))
        return sorted(self._unchecked | readers.union(graph.producers(narrow)) - cutter.removed)

    def _holds(self, name: str, dtype: type) -> bool:
        values = self.oracle.cutter.values
        return name in values and values.outline(name).dtype == dtype
