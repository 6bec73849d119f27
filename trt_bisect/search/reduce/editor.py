"""Hold the smallest model that shows the fault, and decide which candidates replace it.

Smaller means, in this order: fewer nodes (those in bodies too, Constants aside), fewer that do
more than Identity, fewer Constants, fewer outputs, fewer dynamic dimensions, fewer elements in
inputs and weights, a narrower profile. Each step kept is smaller, so shrinking ends.
"""

import hashlib
import logging
import math
import pickle
from collections.abc import Callable, Collection, Sequence
from typing import TypeVar

from trt_bisect.graph import bodies, resize, rewire, types, walk
from trt_bisect.graph.index import Graph
from trt_bisect.search.reduce.edit_oracle import SameFault, Shown
from trt_bisect.search.subgraph.cutter import Cutter, Subgraph, TestCase

logger = logging.getLogger(__name__)

_Item = TypeVar("_Item")


class Editor:
    def __init__(self, fault: SameFault, needed: Collection[str]) -> None:
        """`needed` are the nodes that the start is known to lose the fault without."""
        self.fault, self.best = fault, fault.start
        self.confirms_each_step = False
        """Whether an edit must pass all of the culprit's controls, which takes several builds."""
        self._refused: set[bytes] = set()
        self.bodies_run: dict[str, str | None] = {}
        """For each If and Loop, the body that it ran before any edit could change that."""
        self._note_bodies()
        for name in needed:
            self._refused.add(_digest(self.without({name})))

    @property
    def cutter(self) -> Cutter:
        return self.best.problem.cutter

    def offer(self, test_case: TestCase, suspects: Collection[str] | None = None) -> bool:
        """Whether the piece is smaller and shows the fault. If so, it becomes the best."""
        to_beat = size(self.best.test_case)
        if size(test_case) >= to_beat or (digest := _digest(test_case)) in self._refused:
            return False
        shown = self.fault.shown_by(test_case, self.best.suspects if suspects is None else suspects)
        if shown is None or size(shown.test_case) >= to_beat or not self._keeps_the_culprit(shown):
            self._refused.add(digest)
            return False
        self.best = shown
        shown.problem.target.progress.nodes = size(shown.test_case)[0]
        self._note_bodies()
        logger.info("Shrunk to %d nodes and %d elements", size(test_case)[0], _elements(test_case))
        return True

    def offer_edits(self, edits: Sequence[rewire.Edit]) -> bool:
        return self.offer(self.edited(edits))

    def edited(self, edits: Sequence[rewire.Edit], like: TestCase | None = None) -> TestCase:
        """The best piece with the edits made. `like` has values and ranges for new inputs."""
        source = self.best.test_case
        model = rewire.applied(source.model, edits)
        inputs = source.inputs | (like.inputs if like else {})
        names = [value.name for value in model.graph.input]
        profiles = [
            {name: bounds for name, bounds in (more | profile).items() if name in names}
            for profile, more in zip(
                source.profiles,
                (like and like.profiles) or [{}] * len(source.profiles),
                strict=True,
            )
        ]
        return TestCase(model, {n: inputs[n] for n in names}, profiles if any(profiles) else [])

    def without(self, names: Collection[str]) -> TestCase:
        """The best piece with these nodes cut out. What they wrote becomes an input."""
        cutter = self.cutter
        real = cutter.real_nodes(cutter.whole.nodes)
        kept = [index for index in real if cutter.graph.nodes[index].name not in names]
        return cutter.test_case(Subgraph(cutter.close(kept)))

    def _keeps_the_culprit(self, shown: Shown) -> bool:
        if self.fault.has_drifted(shown):
            return False
        return not self.confirms_each_step or bool(self.fault.confirm(shown, is_minimal=False))

    def _note_bodies(self) -> None:
        for node in self.cutter.graph.nodes:
            self.bodies_run.setdefault(node.name, bodies.body_run(node, self.cutter.values))


def in_runs(
    items: Sequence[_Item], attempt: Callable[[Sequence[_Item]], bool], run: int = 1
) -> None:
    """Attempt every item, in runs that double after a success and halve after a failure.

    Starting with runs of one, it costs one attempt an item when all fail, and log2 when all work.
    """
    position = 0
    while position < len(items):
        run = min(run, len(items) - position)
        if attempt(items[position : position + run]):
            position, run = position + run, run * 2
        elif run > 1:
            run //= 2
        else:
            position += 1


def size(test_case: TestCase) -> tuple[int, ...]:
    graph = test_case.model.graph
    ops = [walk.op(node) for node in walk.nested_nodes(graph.node)]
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
    return (
        asked
        + sum(math.prod(w.dims) for w in weights)
        + sum(x.size for x in test_case.inputs.values())
    )


def _digest(test_case: TestCase) -> bytes:
    content = (test_case.model.SerializeToString(), test_case.inputs, test_case.profiles)
    return hashlib.blake2b(pickle.dumps(content)).digest()
