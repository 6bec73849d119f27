"""Prove a workaround on the whole model."""

import enum
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from onnx import ModelProto

from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph, profiles
from trt_bisect.judge.failures import got_further, same_failure
from trt_bisect.search.fault import Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.remedy import Change, Fix
from trt_bisect.search.subgraph import shape_samples
from trt_bisect.search.workarounds.applying import Changed
from trt_bisect.search.workarounds.further import FurtherInputs
from trt_bisect.search.workarounds.guarding import guarded
from trt_bisect.search.workarounds.judging import Original, samples_to_prove_on
from trt_bisect.tensors import FEW_SAMPLES, Profile, Tensors
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.strands import lazy


class Shown(enum.Enum):
    RIGHT = enum.auto()
    OTHER_FAULT = enum.auto()
    """It goes wrong in another way, or on another sample, than the user's model does."""
    NO_BETTER = enum.auto()
    UNFIT = enum.auto()
    """It is worse, is not the user's model any more, or could not be tried."""


class InModel(NamedTuple):
    """Says how a part of a model is checked."""

    samples: list[Tensors]
    agrees: Callable[[ModelProto], bool]
    """Whether the whole is right on further inputs, with this in the part's place."""


class Proof:
    def __init__(self, whole: Whole, findings: Findings, part: InModel | None = None) -> None:
        """Set up the proof. A `part` of a model gets no made-up inputs."""
        samples = part.samples if part else None
        self._further = FurtherInputs(whole.oracle)
        self._agrees_further = part.agrees if part else lambda model: self._further.agree([model])
        self._given = samples
        self._whole, self._findings, self._cutter = whole, findings, whole.oracle.cutter
        self._target, self._case = whole.oracle.session.target, whole.oracle.session.case
        self._original = Original(whole.oracle, guarded(self._cutter), earlier=whole.bound)

    @lazy
    def samples(self) -> list[Tensors]:
        return self._given or samples_to_prove_on(self._whole.oracle)

    def attempt(
        self,
        changes: Sequence[Change],
        changed: Changed,
        tries: int,
        leaves_out: Sequence[str],
        *,
        in_subgraphs: bool = False,
    ) -> Shown:
        """Build the changed model and judge it. If it is right, it becomes the workaround."""
        samples, ranges = self._samples_and_profiles(changes[-1])
        target, outcomes = self._target, dict[int, Outcome]()

        def flaw(number: int) -> Shown | None:
            try:
                outcomes[number] = target.run(
                    changed.model,
                    samples,
                    ranges,
                    changed.options,
                    runs=target.many_runs,
                    revisits=True,
                    is_whole=True,
                )
            except BisectError:
                return Shown.UNFIT
            shown = self._shown(outcomes[number], samples)
            return None if shown is Shown.RIGHT else shown

        compare = partial(self._is_equivalent, changes, changed.model, samples)
        with self._cutter.reference.runner.schedule.beside(compare) as is_equivalent:
            number, shown = target.schedule.position(range(tries), flaw) or (0, None)
            # That can take minutes, and a model that does not build or run is no remedy anyway.
            has_run = number in outcomes and not outcomes[number].failure
            if has_run and not is_equivalent():
                return Shown.UNFIT
            if shown:
                return shown
        outcome, graph, can = outcomes[tries - 1], self._cutter.graph, target.capabilities
        first = None if can.has_dummy_scales else outcome.first
        ran = [] if can.cannot_run or can.has_dummy_scales else samples
        runs = ((x, outcome.of_sample(n).distinct) for n, x in enumerate(ran))
        fix = Fix(
            changes,
            None if changed.model is graph.model else changed.model,
            _nodes_changed(graph, changed.model, changes),
            ranges,
            changed.options,
            ran,
            leaves_out=leaves_out,
            in_subgraphs=in_subgraphs,
            breach=self._original.breach(samples[0], first) if first else None,
            uncompared=[x for x, each in runs if not self._original.compares(x, each)],
            further=self._further.count if any(x.changes_nodes for x in changes) else 0,
        )
        self._findings.record(fix=fix)
        if not self._given:
            target.counts.remedy()
        return Shown.RIGHT

    def _samples_and_profiles(self, change: Change) -> tuple[list[Tensors], Sequence[Profile]]:
        cutter, case = self._cutter, self._case
        if change.is_static:
            samples = self.samples[
                : 1 if case.is_generated else min(len(case.samples), FEW_SAMPLES)
            ]
            each = (profiles.exact(cutter.graph.inputs, cutter.profiles[0], x) for x in samples)
            return samples, list({repr(profile): profile for profile in each}.values())
        if change.split:
            more = shape_samples(case.graph, change.split, cutter.reference, like=cutter.sample)
            return [*self.samples[: len(case.samples)], *more], change.split
        return self.samples, cutter.profiles

    def _is_equivalent(
        self, changes: Sequence[Change], model: ModelProto, samples: Sequence[Tensors]
    ) -> bool:
        """Say whether the reference computes the same. Marks and FP32 change nothing for it."""
        is_same = not any(each.changes_nodes for each in changes)
        return is_same or (self._original.equals(model, samples) and self._agrees_further(model))

    def _shown(self, outcome: Outcome, samples: Sequence[Tensors]) -> Shown:
        before = self._whole.trial.failure
        if failure := outcome.failure:
            if not before or got_further(before, failure):
                return Shown.UNFIT
            is_same = same_failure(before, failure, self._whole.oracle.trials.names)
            return Shown.NO_BETTER if is_same else Shown.OTHER_FAULT
        if (wrong := self._original.first_wrong(outcome, samples)) is None:
            return Shown.RIGHT
        is_other = before or samples[wrong] is not self._cutter.sample
        return Shown.OTHER_FAULT if is_other else Shown.NO_BETTER


def _nodes_changed(graph: Graph, patched: ModelProto, changes: Sequence[Change]) -> list[str]:
    now = {node.name: node for node in patched.graph.node}
    marks = {name for each in changes for name in each.marks}
    named = {name for each in changes for name in (*each.widened, *each.rewritten)}
    folds = any(each.folded or each.settling for each in changes)
    in_use = graph.in_use()
    return [
        node.name
        for index, node in enumerate(graph.nodes)
        if index in in_use and graph.op(index) != "Constant"
        if node.name in named
        or not marks.isdisjoint(node.output)
        or (now[node.name] != node if node.name in now else folds)
    ]
