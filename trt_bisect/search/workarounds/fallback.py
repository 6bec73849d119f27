"""With no workaround, run the nodes at fault on ONNX Runtime and the rest on the target."""

import hashlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

from onnx import ModelProto, ValueInfoProto, helper

from trt_bisect.backends.base import STOOD_IN
from trt_bisect.errors import BisectError
from trt_bisect.graph import cut, edit, profiles, reachable, types
from trt_bisect.graph.partition import Part, admitting, feeds_of, partition, profiles_of
from trt_bisect.search.fault import Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.remedy import Change, Fix, Parts
from trt_bisect.search.workarounds.behind import (
    Faults,
    faults_of,
    nodes_at_fault,
    search_in,
)
from trt_bisect.search.workarounds.further import FurtherInputs
from trt_bisect.search.workarounds.judging import Original, samples_to_prove_on
from trt_bisect.search.workarounds.known import known_of
from trt_bisect.search.workarounds.proof import InModel
from trt_bisect.search.workarounds.rounds import work_around_in_part
from trt_bisect.tensors import Tensors
from trt_bisect.trials.outcome import Outcome

_MOST_ROUNDS = 6


def fall_back(whole: Whole, findings: Findings) -> None:
    session, moved = whole.oracle.session, _culprits(faults_of(findings))
    shows = whole.trial.is_faulty or any(
        x.evidence.effect == "untaken" for x in faults_of(findings)
    )
    is_needed = session.steps.workaround and not findings.facts.fix and shows
    # The saved script has only ONNX Runtime for the other parts.
    can_run = session.reference.runner.capabilities.name == "ONNX Runtime"
    if not is_needed or not moved or not can_run or whole.oracle.cutter.gaps:
        return
    search = _Search(whole)
    # The other faults get their workarounds in the parts that they end up in.
    moved = set(findings.facts.unavoided) or moved
    try:
        for _ in range(_MOST_ROUNDS):
            found = search.attempt(moved)
            if isinstance(found, Parts):
                findings.record(fallback=found)
                session.target.counts.remedy()
                return
            if found <= moved:
                break
            moved |= found
        if search.obstacle:
            findings.note(f"No fallback was found. In parts, {search.obstacle}")
    except _CannotRun as error:
        findings.note(f"The model cannot be run in parts: {error}")


def _culprits(faults: Faults) -> set[str]:
    """Name the nodes at fault, or none unless each fault is a defect with a culprit."""
    each = [nodes_at_fault(x, places) for x, places in faults.items() if x.blame.node]
    are_defects = len(each) == len(faults) and all(x.verdict in ("wrong", "fails") for x in faults)
    return {name for names in each for name in names} if are_defects else set()


def _named(faults: Faults) -> set[str]:
    """Name the nodes that the messages mention, which are worth a try if no culprit is sure."""
    return {
        fault.cutter.graph.nodes[index].name
        for fault in faults
        for index in fault.cutter.main_nodes(fault.mentioned_nodes)
    }


def _digest(part: Part) -> bytes:
    return hashlib.sha256(part.model.SerializeToString(deterministic=True)).digest()


class _CannotRun(Exception):
    pass


class _Search:
    def __init__(self, whole: Whole) -> None:
        self._session, self._cutter = whole.oracle.session, whole.oracle.cutter
        self._known, self._samples = known_of(self._cutter), samples_to_prove_on(whole.oracle)
        self._oracle = whole.oracle
        self._original = Original(whole.oracle, self._cutter.graph.model)
        self._further = FurtherInputs(whole.oracle)
        self._elements: dict[str, int] = {}
        self._fixes: dict[bytes, Fix] = {}
        """By the part that each is for, which a later attempt may come to again."""
        self.obstacle = ""
        """What last went wrong with the parts."""

    def attempt(self, moved: set[str]) -> Parts | set[str]:
        """Try the model in parts, with these nodes moved off the target.

        Gives the parts if they agree, and otherwise the further nodes that must be moved.
        """
        parts, changes, more = self._parts(moved), list[Change](), set[str]()
        is_on_target = [number for number, each in enumerate(parts) if each.is_on_target]
        searched: set[int] = set()

        def patch(number: int, fix: Fix) -> None:
            assert fix.model
            self._fixes[_digest(parts[number])] = fix
            parts[number] = replace(parts[number], model=fix.model)
            changes.extend(fix.changes)

        for number in is_on_target:
            if known := self._fixes.get(_digest(parts[number])):
                patch(number, known)
        while is_on_target and not more:
            self._session.target.progress.enter("Looking for a fallback")
            fed, failed, results = self._run_parts(parts)
            names = [node.name for node in self._cutter.graph.nodes if node.name in moved]
            found = failed or self._proven(Parts(parts, names, changes, []), fed, results)
            if isinstance(found, Parts):
                if self._further.agree([each.model for each in parts]):
                    return found
                self.obstacle = "it differs from the original on other inputs."
                break
            self.obstacle = self.obstacle if failed else "the outputs are wrong too."
            if not (suspects := [number for number in found if number not in searched]):
                break
            for number in suspects:
                searched.add(number)
                fix, at_fault = self._search(parts, number, fed[number])
                if fix and fix.model and not fix.options:
                    patch(number, fix)
                else:
                    more |= at_fault
        return more

    def _proven(
        self, found: Parts, fed: list[list[Tensors]], results: list[Tensors]
    ) -> Parts | list[int]:
        """Give the parts with what they were shown right on, or else those that may be wrong."""
        can, whole = self._session.target.capabilities, self._original
        on_target = {number: x for number, x in enumerate(found.parts) if x.is_on_target}
        pairs = [] if can.has_dummy_scales else list(zip(self._samples, results, strict=True))
        if not all(whole.admits(sample, [x]) for sample, x in pairs):
            return list(on_target)
        if can.cannot_run or can.has_dummy_scales:
            return found
        found = replace(found, samples=self._samples)
        unsure = {n for n, (sample, x) in enumerate(pairs) if not whole.compares(sample, [x])}
        if not unsure:
            return found
        # The ties are mostly decided between the parts, so each can be compared on what it got.
        uncompared = {}
        for number, part in on_target.items():
            for n, (feeds, values) in enumerate(zip(fed[number], results, strict=True)):
                alone = Original(self._oracle, part.model)  # Kept, its draws would fill memory.
                if not alone.admits(feeds, [values]):
                    return [number]
                if n in unsure and not alone.compares(feeds, [values]):
                    uncompared[n] = self._samples[n]
        return replace(found, is_by_part=True, uncompared=list(uncompared.values()))

    def _run_parts(self, parts: list[Part]) -> tuple[list[list[Tensors]], list[int], list[Tensors]]:
        """Run each part, with a profile that fits. Give their feeds, failures and results."""
        values, fed, failed = self._samples, [], []
        for number, part in enumerate(parts):
            fed.append(feeds := [feeds_of(part, each) for each in values])
            parts[number] = part = admitting(part, feeds)
            outcome = self._on_target(part, feeds) if part.is_on_target else Outcome()
            if outcome.failure:
                failed.append(number)
                self.obstacle = f"it fails too: {outcome.failure.message[:300]}"
            # If the target gave no results, those of ONNX Runtime let the later parts be tried.
            results = outcome.results or self._on_reference(part, feeds)
            values = [old | new for old, new in zip(values, results, strict=True)]
        return fed, failed, values

    def _parts(self, moved: set[str]) -> list[Part]:
        cutter, graph = self._cutter, self._cutter.graph
        nodes = {index for index, node in enumerate(graph.nodes) if node.name in moved}
        nodes.update(cutter.main_nodes(cutter.close(nodes)))  # Some tensors cannot be passed.
        nodes = reachable(nodes, self._readers_of_any_rank)
        parts = []
        for share in partition(graph, nodes):
            model = self._model(share.nodes, share.outputs)
            by_value = (x.name for x in model.graph.input if profiles.ranged_by_value(x))
            given = {n: x[n] for n in by_value for x in cutter.profiles[:1] if n in x}
            parts.append(Part(model, share.is_on_target, given or None))
        return parts

    def _readers_of_any_rank(self, index: int) -> Iterator[int]:
        graph = self._cutter.graph
        for name in graph.writes[index]:
            if (kind := self._known.type(name)) and kind.dims is None:
                yield from graph.consumers.get(name, ())

    def _model(self, nodes: Sequence[int], outputs: Sequence[str]) -> ModelProto:
        graph = self._cutter.graph
        inputs = [graph.inputs.get(n) or self._declare(n) for n in cut.entering(graph, nodes)]
        results = [graph.outputs.get(name) or self._declare(name) for name in outputs]
        return cut.extract(graph, nodes, inputs, results)

    def _declare(self, name: str) -> ValueInfoProto:
        kind = self._known.type(name)
        if (
            kind is None
            or (element := kind.element or self._element(name)) not in types.PORTABLE_TYPES
        ):
            raise _CannotRun(f"the tensor '{name}' cannot be passed between them.")
        return helper.make_tensor_value_info(name, element, kind.dims)

    def _element(self, name: str) -> int:
        """Give a tensor's element type, by running the reference up to it.

        ONNX Runtime knows the types behind ops of its own, which ONNX cannot infer.
        """
        if name not in self._elements:
            part = Part(cut.prune(self._cutter.graph, [name]), is_on_target=False)
            (result,) = self._on_reference(part, [feeds_of(part, self._cutter.sample)])
            self._elements[name] = helper.np_dtype_to_tensor_dtype(result[name].dtype)
        return self._elements[name]

    def _on_target(self, part: Part, feeds: Sequence[Tensors]) -> Outcome:
        """Run a part on the target.

        Of results that differ from run to run, the furthest go on to the next part.
        """
        target = self._session.target
        try:
            outcome = target.run(part.model, feeds, profiles_of(part), runs=target.many_runs)
        except BisectError as error:
            raise _CannotRun(str(error)) from None
        furthest = [outcome.of_sample(n).distinct[-1] for n in range(len(outcome.results))]
        return replace(outcome, results=furthest)

    def _on_reference(self, part: Part, feeds: Sequence[Tensors]) -> list[Tensors]:
        """Run a part on the reference.

        Its own parts are not widened, since the user will run them as they are.
        """
        reference = self._session.reference
        if part.is_on_target:
            outcomes = reference.run_each(edit.widen(part.model), feeds)
        else:
            outcomes = reference.runner.run_each(part.model, feeds, profiles_of(part))
        for outcome in outcomes:
            if not outcome.results or (STOOD_IN in outcome.log and not part.is_on_target):
                said = outcome.failure.message if outcome.failure else outcome.log
                raise _CannotRun(f"ONNX Runtime refuses one. {said.replace(STOOD_IN, '')[:300]}")
        return [outcome.results[0] for outcome in outcomes]

    def _search(
        self, parts: Sequence[Part], number: int, feeds: list[Tensors]
    ) -> tuple[Fix | None, set[str]]:
        """Find a workaround for one part's faults, and the nodes to move if there is none."""

        def agrees(patched: ModelProto) -> bool:
            return self._further.agree([patched if x is part else x.model for x in parts])

        part = parts[number]
        whole, found = search_in(part.model, feeds, profiles_of(part), self._session)
        if whole and whole.trial.is_faulty:
            work_around_in_part(whole, found, InModel(feeds, agrees))
            faults, facts = faults_of(found), found.facts
            return facts.fix, set(facts.unavoided) or _culprits(faults) or _named(faults)
        return None, set()
