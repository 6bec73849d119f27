"""What a pass uses to offer edited test cases to the Reducer.

Smaller means, in this order: fewer nodes (those in bodies and functions too, Constants aside),
fewer that do more than Identity, fewer Constants, fewer outputs, fewer dynamic dimensions, fewer
elements in inputs and weights, a narrower profile. Each edit kept is smaller, so reducing ends.
"""

import hashlib
import logging
import math
import pickle
from collections.abc import Callable, Collection, Iterable, Sequence

from trt_bisect.graph import Graph, inline, resize, rewire, types, walk
from trt_bisect.search.fault import Fault
from trt_bisect.search.reduce.edit_oracle import Candidate, EditOracle
from trt_bisect.search.reduce.reducer import Reducer
from trt_bisect.search.reduce.runs import in_runs
from trt_bisect.search.subgraph import Cutter, Subgraph, TestCase

logger = logging.getLogger(__name__)


class Editor:
    def __init__(
        self,
        reducer: Reducer,
        oracle: EditOracle,
        refused: set[bytes],
        start: Fault,
        holds: Callable[[Fault], object] = lambda _: True,
    ) -> None:
        """Begin at `start`. `holds` is a further test, with builds, for each edit that fails."""
        self._reducer, self.oracle = reducer, oracle
        self._refused, self._holds = refused, holds
        self.bodies_run: dict[str, str | None] = {}
        """For each If and Loop, the body that it ran before any edit could change that."""
        self._keep(oracle.start)
        refused.update(_digest(self.without({name})) for name in oracle.origin.evidence.needed)
        self._keep(start)

    @property
    def best(self) -> Fault:
        return self._reducer.best

    @property
    def cutter(self) -> Cutter:
        return self.best.cutter

    def run(self, *passes: "Callable[[Editor], None]") -> None:
        for each in passes:
            self._reducer.run(each, self)

    def first(self, test_cases: Iterable[TestCase], suspects: Collection[str] = ()) -> int | None:
        """Keep the first that is smaller and still fails, and say which that was.

        `suspects` are further nodes that may be the culprit.
        """
        to_beat, offered = size(self.best.test_case), list[bytes]()

        def candidate(test_case: TestCase) -> Candidate | None:
            digest = _digest(test_case) if size(test_case) < to_beat else b""
            is_new = digest and digest not in self._refused and digest not in offered
            offered.append(digest)
            return Candidate(test_case, self.best.suspects.union(suspects)) if is_new else None

        for position, fault in enumerate(self.oracle.in_turn(map(candidate, test_cases))):
            if fault and size(fault.test_case) < to_beat and self._keeps_the_culprit(fault):
                self._keep(fault)
                logger.info("Reduced to %d nodes", size(fault.test_case)[0])
                return position
            self._refused.add(offered[position])
        return None

    def offer(self, test_case: TestCase) -> bool:
        return self.first([test_case]) is not None

    def apply(self, edits: Sequence[rewire.Edit], together: int = 1, growth: int = 2) -> None:
        """Keep each edit with which it still fails. See `in_runs` for how they are grouped."""
        in_runs(edits, lambda runs: self.first(map(self.edited, runs)), together, growth)

    def edited(self, edits: Sequence[rewire.Edit]) -> TestCase:
        """The best test case with the edits made."""
        source = self.best.test_case
        return source.with_model(rewire.applied(source.model, edits))

    def without(self, names: Collection[str]) -> TestCase:
        """The best test case with these nodes cut out. What they wrote becomes an input."""
        cutter, nodes = self.cutter, self.cutter.graph.nodes
        kept = [i for i in cutter.real_nodes(cutter.whole.nodes) if nodes[i].name not in names]
        return cutter.test_case(Subgraph(cutter.close(kept)))

    def _keeps_the_culprit(self, fault: Fault) -> bool:
        return not self.oracle.has_drifted(fault) and bool(self._holds(fault))

    def _keep(self, fault: Fault) -> None:
        self._reducer.keep(fault)
        for node in self.cutter.graph.nodes:
            self.bodies_run.setdefault(node.name, inline.body_run(node, self.cutter.values))


def size(test_case: TestCase) -> tuple[int, ...]:
    graph = test_case.model.graph
    ops = [walk.op(node) for node in walk.every_node(test_case.model)]
    real = len(ops) - ops.count("Constant")
    dynamic = sum((types.declared(value).dims or ()).count(None) for value in graph.input)
    bounds = [each for profile in test_case.profiles for each in profile.values()]
    return (
        real,
        real - ops.count("Identity"),
        len(ops),
        len({value.name for value in graph.output}),
        dynamic,
        _elements(test_case),
        sum(sum(high) for _, _, high in bounds),
        sum(sum(high) - sum(low) for low, _, high in bounds),
    )


def _elements(test_case: TestCase) -> int:
    """Also counts the sizes that small integer weights hold, as a Resize's or a TopK's do."""
    weights = test_case.model.graph.initializer
    asked = sum(each.size for each in resize.slots(Graph(test_case.model)) if each.is_entry)
    stored = sum(math.prod(weight.dims) for weight in weights)
    return asked + stored + sum(array.size for array in test_case.inputs.values())


def _digest(test_case: TestCase) -> bytes:
    content = (test_case.model.SerializeToString(), test_case.inputs, test_case.profiles)
    return hashlib.blake2b(pickle.dumps(content)).digest()
