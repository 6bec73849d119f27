"""Try the edits that passes offer, and give the Reducer those with which it still fails.

Smaller means, in this order: fewer nodes (those in bodies and functions too, Constants aside),
fewer that do more than Identity, fewer Constants, fewer outputs, fewer dynamic dimensions, fewer
elements in inputs and weights, a narrower profile. Each edit kept is smaller, so reducing ends.
"""

import hashlib
import logging
import math
import pickle
from collections.abc import Callable, Collection, Hashable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

from trt_bisect.graph import Graph, inline, resize, rewire, types, walk
from trt_bisect.search.cut import Reducer
from trt_bisect.search.fault import Fault
from trt_bisect.search.minimise import Gain, Minimiser
from trt_bisect.search.reduce.edit_oracle import EditOracle
from trt_bisect.search.subgraph import Cutter, Subgraph, TestCase
from trt_bisect.trials.strands import Once

logger = logging.getLogger(__name__)

# A pass on tensors that has been refused this often, and has gained nothing, is not run again.
_HOPELESS = 8


@dataclass(frozen=True)
class Edit:
    """Describes one way to get rid of a node or a tensor."""

    subject: str
    """The node or tensor that it is about. Of several edits with one subject, one will do."""
    way: tuple[str, ...]
    """With the subject, it names the edit from round to round."""
    change: rewire.Edit | None = None
    """None cuts the node out, so that what it wrote becomes an input."""
    suspects: frozenset[str] = frozenset()
    """Further nodes that may then be the culprit."""
    number: int = 0
    """Its place among all that a round was offered."""

    @property
    def key(self) -> Hashable:
        return self.subject, self.way


CUT = ("cut",)
Pass: TypeAlias = "Callable[[Editor], Iterable[Edit]]"
_Gain: TypeAlias = Gain[Edit, Fault]


class Editor:
    """Holds what one reduction has learnt: its best test case, and the edits that were refused."""

    def __init__(
        self,
        reducer: Reducer,
        oracle: EditOracle,
        start: Fault,
        holds: Callable[[Fault], object] = lambda _: True,
    ) -> None:
        """Begin at `start`. `holds` is a further test, with builds, for each edit that fails."""
        self._reducer, self.oracle, self._holds = reducer, oracle, holds
        session = start.oracle.session
        self.schedule, self._counts = session.schedule, session.target.counts
        self._edits = Minimiser(self.schedule, self._with_edits)
        self._pass = ""
        self._refused: dict[Hashable, Fault] = {}
        """For each edit, the test case on which it was last refused."""
        self._verdicts: dict[bytes, Once[tuple[bool, Fault | None]]] = {}
        """By digest, whether a test case was worth a build, and its fault."""
        self._tried: set[bytes] = set()
        """The digests of those that the present pass has had built."""
        self._hopeless: set[str] = set()
        self.bodies_run: dict[str, str | None] = {}
        """For each If and Loop, the body that it ran before any edit could change that."""
        self._keep(oracle.start)
        self._refused = {(name, CUT): oracle.start for name in oracle.origin.evidence.needed}
        self._keep(start)

    @property
    def best(self) -> Fault:
        return self._reducer.best

    @property
    def cutter(self) -> Cutter:
        return self.best.cutter

    def round(self, passes: Sequence[Pass], singly: float, *, again: bool = False) -> bool:
        """Try all the edits of these passes side by side, merge those that work, and say if any do.

        More subjects than `singly` are first tried at once, and then by halves. An edit that was
        refused before is left out, or with `again` only if nothing has changed since.
        """
        base, by_subject, source = self.best, dict[str, list[Edit]](), dict[Hashable, str]()
        for each in passes:
            for edit in each(self):
                refused_on = self._refused.get(edit.key)
                if edit.key not in source and (not refused_on or (again and refused_on != base)):
                    by_subject.setdefault(edit.subject, []).append(
                        replace(edit, number=len(source))
                    )
                    source[edit.key] = each.__name__

        def alone(ways: list[Edit]) -> _Gain | None:
            self._counts.builds.update(source[each.key] for each in ways[:1])
            found = self.schedule.position([[each] for each in ways], self._edits.attempt)
            self._refused |= {each.key: base for each in ways[: found[0] if found else None]}
            return found and found[1]

        def gains(subjects: Sequence[list[Edit]], singly: float = 1) -> list[_Gain]:
            if len(subjects) <= singly:
                return list(filter(None, self.schedule.each(subjects, alone)))
            if at_once := self._edits.attempt([ways[0] for ways in subjects]):
                return [at_once]
            halves = subjects[: len(subjects) // 2], subjects[len(subjects) // 2 :]
            return [gain for half in self.schedule.each(halves, gains) for gain in half]

        # If they will not all go together, those that gain most alone are kept.
        found = sorted(
            gains(list(by_subject.values()), singly), key=lambda x: size(x.result.test_case)
        )
        if merged := self._edits.merged(found):
            self._counts.gains.update({source[each.key] for each in merged.items})
            self._keep(merged.result)
        return merged is not None

    def run(self, *passes: "Callable[[Editor], None]") -> None:
        """Run passes that offer whole test cases, but for those that have proved hopeless."""
        for each in (x for x in passes if x.__name__ not in self._hopeless):
            self._pass, before, self._tried = each.__name__, self.best, set()
            each(self)
            if self.best is before and len(self._tried) >= _HOPELESS:
                self._hopeless.add(self._pass)

    def first(self, test_cases: Iterable[TestCase]) -> bool:
        """Keep the first that is smaller and still fails, and say whether one was."""
        if fault := self.schedule.first(test_cases, self.failing):
            self.keep(fault)
        return fault is not None

    def edited(self, edits: Sequence[Edit]) -> TestCase:
        """Give the best test case with the edits made."""
        test_case = self.best.test_case
        if names := {each.subject for each in edits if not each.change}:
            cutter, nodes = self.cutter, self.cutter.graph.nodes
            kept = [i for i in cutter.real_nodes(cutter.whole.nodes) if nodes[i].name not in names]
            test_case = cutter.test_case(Subgraph(cutter.close(kept)))
        # From the last node back, or one edit could bring back what another has bypassed.
        places = {node.name: index for index, node in enumerate(self.cutter.graph.nodes)}
        in_order = sorted(edits, key=lambda x: (-places.get(x.subject, math.inf), x.number))
        changes = [each.change for each in in_order if each.change]
        return (
            test_case.with_model(rewire.applied(test_case.model, changes)) if changes else test_case
        )

    def _with_edits(self, edits: Sequence[Edit]) -> Fault | None:
        return self._failing(self.edited(edits), [n for each in edits for n in each.suspects])

    def failing(self, test_case: TestCase) -> Fault | None:
        """Give the fault as a test case shows it, if that is smaller. It is not kept."""
        self._counts.builds[self._pass] += 1
        return self._failing(test_case, ())

    def _failing(self, test_case: TestCase, suspects: Collection[str]) -> Fault | None:
        to_beat, suspects = size(self.best.test_case), self.best.suspects.union(suspects)
        if size(test_case) >= to_beat:
            return None
        digest = _digest(test_case)
        if not (judge := self._verdicts.get(digest)):
            judge = self._verdicts[digest] = Once(partial(self._judged, test_case, suspects))
        is_built, fault = judge()
        self._tried.update([digest] * is_built)
        return fault if fault and size(fault.test_case) < to_beat else None

    def _judged(self, test_case: TestCase, suspects: frozenset[str]) -> tuple[bool, Fault | None]:
        if not (oracle := self.oracle.for_candidate(test_case, suspects)):
            return False, None
        fault = self.oracle.with_same_culprit(oracle, suspects)
        return True, fault if fault and self._holds(fault) else None

    def keep(self, fault: Fault, credit: str = "") -> None:
        """Take a smaller test case, for the pass that is named or else the present one."""
        self._counts.gains[credit or self._pass] += 1
        self._keep(fault)

    def _keep(self, fault: Fault) -> None:
        self._reducer.keep(fault)
        # The faults that were not kept would hold their models to no purpose.
        self._verdicts = {
            digest: each
            for digest, each in self._verdicts.items()
            if each.so_far and not each.so_far[1]
        }
        logger.info("Nodes left: %d", size(fault.test_case)[0])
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
    """Count the elements of inputs and weights, and the sizes that a Resize or a TopK asks for."""
    weights = test_case.model.graph.initializer
    asked = sum(each.size for each in resize.slots(Graph(test_case.model)) if each.is_entry)
    stored = sum(math.prod(weight.dims) for weight in weights)
    return asked + stored + sum(array.size for array in test_case.inputs.values())


def _digest(test_case: TestCase) -> bytes:
    content = (test_case.model.SerializeToString(), test_case.inputs, test_case.profiles)
    return hashlib.blake2b(pickle.dumps(content)).digest()
