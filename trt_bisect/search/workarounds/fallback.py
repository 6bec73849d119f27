"""With no workaround, run the heavy work on the target and the rest on ONNX Runtime.

The first split moves every node at fault, which takes few builds. The second looks for workarounds
for those whose return would leave the target more work, or need fewer parts.
"""

import contextlib
import hashlib
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx import ModelProto

from trt_bisect.graph.partition import Part, feeds_of, profiles_of
from trt_bisect.judge import Doubt
from trt_bisect.prose import shortened
from trt_bisect.search.fault import Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.remedy import Fix, Parts
from trt_bisect.search.workarounds.behind import (
    Faults,
    faults_of,
    list_faults,
    nodes_at_fault,
    search_in,
)
from trt_bisect.search.workarounds.fitting import Fitted, Fitter
from trt_bisect.search.workarounds.further import FurtherInputs
from trt_bisect.search.workarounds.guarding import guarded, guards
from trt_bisect.search.workarounds.judging import Original, samples_to_prove_on
from trt_bisect.search.workarounds.proof import InModel
from trt_bisect.search.workarounds.rounds import work_around_in_part
from trt_bisect.search.workarounds.splitting import CannotSplit, Split, Splitter, on_reference
from trt_bisect.tensors import Tensors
from trt_bisect.trials.outcome import Outcome

_MOST_ROUNDS = 8
# With less of the work than this on the target, ONNX Runtime alone is the better choice.
_LEAST_SHARE = 0.05
_TOO_WIDE = (Doubt.TOO_MANY_NODES, Doubt.ANY_NODES, Doubt.INSEPARABLE)


def fall_back(whole: Whole, findings: Findings) -> None:
    session, culprits = whole.oracle.session, _to_move(faults_of(findings))
    shows = whole.trial.is_faulty or any(
        x.evidence.effect == "untaken" for x in faults_of(findings)
    )
    is_needed = session.steps.workaround and not findings.facts.fix and shows
    # The saved script has only ONNX Runtime for the other parts.
    can_run = session.reference.runner.capabilities.name == "ONNX Runtime"
    if not is_needed or not culprits or not can_run or whole.oracle.cutter.gaps:
        return
    search = _Search(whole, findings)
    try:
        moved = search.improve(culprits, mends=False)
        # With every node back, this would be the search for a workaround once more.
        search.improve(search.not_worth_mending(moved) or culprits, mends=True)
    finally:
        for _, found in search.searched.values():
            list_faults(found, findings)
    if not findings.facts.fallback and search.obstacle:
        findings.note(search.obstacle)


def _to_move(faults: Faults) -> set[str]:
    """Name the nodes that must leave the target, or none unless each fault is a defect with some.

    To move a node is not to blame it. So a failure with no sure culprit gives the node without
    which it passed, or those that its message mentions.
    """
    names: set[str] = set()
    for fault, places in faults.items():
        own, removal = (
            nodes_at_fault(fault, places) if fault.blame.node else [],
            fault.evidence.removal,
        )
        if not own and fault.trial.failure and fault.blame.doubt in _TOO_WIDE:
            mentioned = fault.cutter.main_nodes(fault.mentioned_nodes)
            own = [fault.cutter.graph.nodes[index].name for index in mentioned]
            if removal and removal.suspect and removal.outcome == "passes":
                own = [removal.suspect]
        if not own or fault.verdict not in ("wrong", "fails"):
            return set()
        names.update(own)
    return names


def _digest(model: ModelProto) -> bytes:
    return hashlib.sha256(model.SerializeToString(deterministic=True)).digest()


class _Run(NamedTuple):
    """Holds one part as it was built, what it was fed, and what it gave."""

    part: Part
    feeds: list[Tensors]
    outcome: Outcome
    fix: Fix | None = None


class _Search:
    def __init__(self, whole: Whole, findings: Findings) -> None:
        self._oracle, self._session, self._findings = whole.oracle, whole.oracle.session, findings
        self._samples = samples_to_prove_on(whole.oracle)
        self._original = Original(whole.oracle, guarded(whole.oracle.cutter), earlier=whole.bound)
        self._further = FurtherInputs(whole.oracle)
        self._splitter = Splitter(whole.oracle.cutter)
        self._fitter = Fitter(whole.oracle, self._further, self._samples)
        self._guards = guards(whole.oracle.cutter)
        self._best: Split | None = None
        self._last_runs: list[tuple[bytes, _Run]] = []
        # Both go by the part that they are for, which a later attempt may come to again.
        self._fixes: dict[bytes, Fix] = {}
        self.searched: dict[bytes, tuple[Whole | None, Findings]] = {}
        self.obstacle = ""
        """What last went wrong with the parts, as a note."""

    def improve(self, moved: set[str], *, mends: bool) -> set[str]:
        """Move these nodes and those that then fail, and keep the parts if they are the best.

        Gives all the nodes that it moved.
        """
        try:
            for _ in range(_MOST_ROUNDS):
                split = self._splitter.split(moved, self._guards.rewritten)
                if split.share < _LEAST_SHARE:
                    self.obstacle = (
                        f"No fallback is offered, since under {_LEAST_SHARE:.0%} of the work could "
                        "stay on the target. Run the model on ONNX Runtime."
                    )
                if split.share < _LEAST_SHARE or (self._best and not split.beats(self._best)):
                    break
                if isinstance(found := self._attempt(split, moved, mends), Parts):
                    self._best = split
                    self._findings.record(fallback=found)
                    self._session.target.counts.remedy()
                if isinstance(found, Parts) or found <= moved:
                    break
                moved = moved | found
        except CannotSplit as error:
            self.obstacle = f"The model cannot be run in parts: {error}"
        return moved

    def not_worth_mending(self, moved: set[str]) -> set[str]:
        """Name the nodes that must stay moved, and those of each op that costs nothing to move.

        The first have no workaround, or a fault that a part could keep and still pass its samples.
        """
        graph, kept = self._oracle.cutter.graph, set(self._findings.facts.unavoided)
        for found in (self._findings, *(each for _, each in self.searched.values())):
            for fault, places in faults_of(found).items():
                if fault.evidence.effect in ("untaken", "unseen") or fault.evidence.is_flaky:
                    kept.update(nodes_at_fault(fault, places))
        by_op: dict[str, set[str]] = {}
        for index in sorted(index for name in moved - kept for index in graph.named(name)):
            by_op.setdefault(graph.op(index), set()).add(graph.nodes[index].name)
        with contextlib.suppress(CannotSplit):  # The attempt will say so.
            finest = self._splitter.split(kept)
            for names in by_op.values():
                kept |= set() if finest.beats(self._splitter.split(kept | names)) else names
        return kept

    def _attempt(self, split: Split, moved: set[str], mends: bool) -> Parts | set[str]:
        """Give the parts if they agree, and otherwise the further nodes that must be moved."""
        more, searched = set[str](), set[int]()
        while not more:
            self._session.target.progress.enter("Looking for a fallback")
            runs, results = self._run_parts(split.parts)
            failed = [number for number, run in enumerate(runs) if run.outcome.failure]
            found = failed or self._proven(self._as_parts(split, moved, runs), runs, results)
            if isinstance(found, Parts):
                if self._agree_further([each.model for each in found.parts]):
                    return found
                self._give_up("it differs from the original on other inputs.")
                break
            failure = runs[failed[0]].outcome.failure if failed else None
            self._give_up(
                f"it fails too: {shortened(failure.message)}"
                if failure
                else "its outputs are wrong."
            )
            if not (suspects := [number for number in found if number not in searched]):
                break
            for number in suspects:
                searched.add(number)
                fix, at_fault = self._search(runs, number, mends)
                if fix and fix.model and not fix.options:
                    self._fixes[_digest(split.parts[number].model)] = fix
                else:
                    more |= at_fault
        return more

    def _run_parts(self, parts: Sequence[Part]) -> tuple[list[_Run], list[Tensors]]:
        """Run the parts in turn on each sample, and give the runs and all that they computed."""
        values, runs = self._samples, list[tuple[bytes, _Run]]()
        for number, part in enumerate(parts):
            fix = self._fixes.get(digest := _digest(part.model))
            last = self._last_runs[number : number + 1]
            if last and last[0][0] == digest and last[0][1].fix is fix:
                run = last[0][1]
            else:
                self._last_runs = []  # The later parts may get other feeds now.
                run = self._run(part, [feeds_of(part, each) for each in values], fix)
            runs.append((digest, run))
            values = [old | new for old, new in zip(values, run.outcome.results, strict=True)]
        self._last_runs = runs
        return [run for _, run in runs], values

    def _run(self, part: Part, feeds: list[Tensors], fix: Fix | None) -> _Run:
        fitted = Fitted(part, Outcome())
        if part.is_on_target:
            fitted = self._fitter.fit(part, feeds, fix.model if fix else None)
        # If the target gave no results, those of ONNX Runtime let the later parts be tried.
        results = fitted.outcome.results
        if len(results) < len(feeds):
            results = on_reference(self._session.reference, part, feeds)
        return _Run(fitted.part, feeds, replace(fitted.outcome, results=results), fix)

    def _proven(self, found: Parts, runs: list[_Run], results: list[Tensors]) -> Parts | list[int]:
        """Give the parts with what they were shown right on, or else those that may be wrong."""
        on_target = {number: x for number, x in enumerate(runs) if x.part.is_on_target}
        can, whole = self._session.target.capabilities, self._original
        pairs = list(zip(self._samples, results, strict=True))
        is_compared = not can.has_dummy_scales and not self._splitter.random
        if is_compared and not all(whole.admits(sample, [x]) for sample, x in pairs):
            # One part that is wrong on what it got saves searching the others.
            return self._judge_alone(on_target, results, set())[0] or list(on_target)
        if can.cannot_run or can.has_dummy_scales:
            return found
        found = replace(found, samples=self._samples)
        # An output that is no tensor, such as a map of scores, would hide an error.
        is_shown = is_compared and results[0].keys() >= self._oracle.cutter.graph.outputs.keys()
        unsure = {n for n, (x, y) in enumerate(pairs) if not (is_shown and whole.compares(x, [y]))}
        if not unsure:
            return found
        # Ties and random numbers are mostly decided between the parts, so each of these can be
        # compared on what it got.
        wrong, uncompared = self._judge_alone(on_target, results, unsure)
        return wrong or replace(found, is_by_part=True, uncompared=uncompared)

    def _judge_alone(
        self, runs: dict[int, _Run], results: list[Tensors], unsure: set[int]
    ) -> tuple[list[int], list[Tensors]]:
        """Judge each part on what it got.

        Gives the first wrong one, if any, and those of the `unsure` samples that ties leave open.
        """
        uncompared = {}
        for number, run in runs.items():
            for n, feeds in enumerate(run.feeds):
                alone = Original(self._oracle, run.part.model)  # Its draws go with it.
                if not alone.admits(feeds, [results[n]]):
                    return [number], []
                if n in unsure and not alone.compares(feeds, [results[n]]):
                    uncompared[n] = self._samples[n]
        return [], list(uncompared.values())

    def _agree_further(self, models: Sequence[ModelProto]) -> bool:
        return bool(self._splitter.random) or self._further.agree(models)

    def _search(
        self, runs: Sequence[_Run], number: int, mends: bool
    ) -> tuple[Fix | None, set[str]]:
        """Find one part's faults. Gives a workaround if it `mends`, and else the nodes to move."""

        def agrees(patched: ModelProto) -> bool:
            return self._agree_further([patched if x is run else x.part.model for x in runs])

        run = runs[number]
        if (key := _digest(run.part.model)) not in self.searched:
            profiles = profiles_of(run.part)
            self.searched[key] = search_in(run.part.model, run.feeds, profiles, self._session)
        whole, found = self.searched[key]
        if not whole or not whole.trial.is_faulty:
            return None, set()
        if mends:
            work_around_in_part(whole, found, InModel(run.feeds, agrees), self._findings)
        return found.facts.fix, set(found.facts.unavoided) or _to_move(faults_of(found))

    def _give_up(self, why: str) -> None:
        self.obstacle = f"No fallback was found. In parts, {why}"

    def _as_parts(self, split: Split, moved: set[str], runs: Sequence[_Run]) -> Parts:
        changes = [self._guards] if self._guards.rewritten else []
        changes += (x for run in runs if run.fix for x in run.fix.changes)
        at_fault = [name for names in split.nodes for name in names if name in moved]
        return Parts([run.part for run in runs], split.nodes, split.shares, at_fault, changes, [])
