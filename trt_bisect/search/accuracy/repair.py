"""Correct poor scales, and keep few nodes wide, so that the tolerance holds on the target.

The reference chooses the nodes by emulation, with a margin, which takes no build. The target
confirms them. Only where it does worse than the emulation does it choose among larger sets itself.
"""

import bisect
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from trt_bisect.errors import BisectError
from trt_bisect.graph import walk
from trt_bisect.judge import Obstacle, overflow
from trt_bisect.judge.emulation import FIRST_OPSET
from trt_bisect.loading.stored import joined
from trt_bisect.search.accuracy.emulating import Emulation, emulated_with
from trt_bisect.search.accuracy.goal import Goal
from trt_bisect.search.accuracy.pruning import Nodes, Pruner
from trt_bisect.search.accuracy.rescaling import better_scales
from trt_bisect.search.accuracy.widening import Widening
from trt_bisect.search.findings import Findings
from trt_bisect.search.remedy import Accuracy, Change, Figure, Fix, Repair
from trt_bisect.search.workarounds import Original, samples_to_prove_on
from trt_bisect.tensors import Tensors

_MOST_BUILDS = 16


def repair(goal: Goal | None, findings: Findings) -> None:
    """Look for a repair, if the verdict is `rounding` or every fault is an overflow."""
    verdicts = {x.best.verdict for x in findings.reducers} or {findings.facts.verdict}
    if not goal or not goal.session.steps.workaround or not verdicts <= {"rounding", "overflow"}:
        return
    can_edit = goal.session.target.capabilities.takes_any_model
    if not can_edit or walk.opset(goal.graph.model) < FIRST_OPSET:
        return
    if (widening := Widening(goal)).nodes:
        goal.session.target.progress.enter("Repairing accuracy")
        is_int8 = widening.pairs or goal.session.target.capabilities.scales
        _Search(goal, widening, findings).run(better_scales(goal) if is_int8 else [])


class _Search:
    def __init__(self, goal: Goal, widening: Widening, findings: Findings) -> None:
        session, oracle = goal.session, findings.oracle
        self._widening, self._findings, self._target = widening, findings, session.target
        self._can_run = not session.target.capabilities.cannot_run
        before = findings.facts.outputs_of_all or goal.on_reference(
            goal.emulated(goal.graph.model), goal.samples
        )
        self._accuracy = findings.facts.accuracy or Accuracy(len(before), goal.figure(before))
        self._errors, self._given = goal.errors(before), goal
        # The user's own measure is for the user's own data.
        more = [] if session.tolerance.is_given else samples_to_prove_on(oracle, only_new=True)
        self._goal = Goal(session, joined(goal.samples, more)) if more else goal
        # A made-up sample that has overflowed must run too, even if no measure applies to it.
        is_made_up = findings.facts.sample >= len(goal.samples)
        self._extra = [oracle.cutter.sample] if is_made_up and not more else []
        # An overflow must be gone, also where the tolerance would pass it.
        self._original = None
        if findings.reducers or findings.facts.verdict == "overflow":
            self._original = Original(
                oracle, goal.source.model, "fp16" if session.case.original else None
            )
        every = joined(self._goal.samples, self._extra)
        worst = {len(every) - 1 if is_made_up else findings.facts.sample: oracle.cutter.sample}
        self._bounded = dict(enumerate(every)) if isinstance(every, list) else worst
        self._figures: dict[Nodes, Figure | None] = {}
        self._roomy: set[Nodes] = set()
        """The sets that pass on the target with a margin."""
        self._has_margin = False

    def run(self, corrections: Sequence[Change]) -> None:
        # A scale that only looks poor on these samples may suit the user's others, so it stays.
        for correction in corrections:
            self._widening = Widening(self._given, correction)
            if Emulation(self._goal, self._widening, self._errors, None).is_enough(Nodes()):
                break
        goal, widening, values = self._goal, self._widening, self._findings.oracle.cutter.values
        losses = overflow.losses(values, self._target.capabilities.precision)
        overflowing = [x.tensor for x in losses if self._original and not x.is_underflow]
        emulation = Emulation(goal, widening, self._errors, self._original)
        chain, is_minimal = emulation.shrinking_sets(overflowing)
        # With nothing changed, it is known to fall short.
        is_foreseen = len(chain) > 1 and bool(chain[-1] or widening.base.rescaled)
        chain = [each for each in chain if each or widening.base.rescaled]
        # They shrink, so those that pass come first. The smallest is the likeliest.
        count = len(chain)
        if not self._passes(chain[-1]):
            count = bisect.bisect_left(chain[:-1], True, key=lambda each: not self._passes(each))
        if not count:
            if (scales := self._findings.facts.scales) and scales.poor:
                self._findings.record(obstacle=Obstacle.POOR_SCALES)
            self._findings.note(
                "Even with every node kept wide the outputs fall short, so no repair was found."
            )
            return
        sets, is_confirmed = chain[:count], is_foreseen and count == len(chain)
        self._has_margin = is_confirmed and emulation.has_margin
        self._record(sets[-1])
        if not is_confirmed and self._can_run:
            needed = chain[-1] if is_foreseen else Nodes()
            sets += self._pruned_on_target(sets[-1], needed)
        if (nodes := next(filter(self._holds_when_built_anew, reversed(sets)), None)) is None:
            self._findings.record(fix=None)
            self._findings.note("Each repair that was found fell short when built anew.")
            return
        self._finish(nodes, is_confirmed and is_minimal and nodes == chain[-1] and bool(nodes))

    def _pruned_on_target(self, nodes: Nodes, needed: Nodes) -> list[Nodes]:
        """Drop nodes in a few builds, but none that the emulation has `needed`."""

        def is_enough(more: Nodes) -> bool:
            fewer = more | needed
            keeps_margin = nodes not in self._roomy or (
                self._passes(fewer) and fewer in self._roomy
            )
            return bool(more) and keeps_margin and self._passes(fewer)

        def keep(more: Nodes) -> None:
            self._record(more | needed)

        pruner = Pruner(
            self._target.schedule, is_enough, self._widening.is_heavy, _MOST_BUILDS, keep
        )
        found = pruner.pruned(nodes - needed, singly=False, again=True)
        return [each | needed for each in found.sets[1:]]

    def _emulate(self, goal: Goal, nodes: Nodes, samples: Sequence[Tensors]) -> list[Tensors]:
        return goal.on_reference(emulated_with(nodes, self._widening, goal), samples)

    def _holds_when_built_anew(self, nodes: Nodes) -> bool:
        """Say whether it still passes with these nodes kept wide.

        It is built anew, as the user will build it, if a builder flag lets the timings choose the
        types.
        """
        if self._target.capabilities.has_layer_precision:
            self._figures[nodes] = self._figure(nodes, warm=False)
        return self._passes(nodes)

    def _passes(self, nodes: Nodes) -> bool:
        if nodes not in self._figures:
            self._figures[nodes] = self._figure(nodes, warm=True)
        return self._figures[nodes] is not None

    def _figure(self, nodes: Nodes, *, warm: bool) -> Figure | None:
        """Build it, and give its figure on the user's own samples. None unless it passes on all."""
        model, options = self._widening.changed(self._widening.change(nodes))
        samples = joined(self._goal.samples, self._extra)
        profiles = self._goal.session.case.profiles
        try:
            outcome = self._target.run(model, samples, profiles, options, warm=warm, is_whole=True)
        except BisectError:
            return None
        goal, own = self._goal, len(self._errors)
        if outcome.failure:
            return None
        actual = outcome.results or self._emulate(goal, nodes, goal.samples)
        if (figure := goal.figure(actual[: len(goal.samples)])).breach:
            return None
        bounded = ((sample, [actual[index]]) for index, sample in self._bounded.items())
        if self._original and not all(self._original.admits(*each) for each in bounded):
            return None
        worse = goal.with_margin(goal.expected, actual[: len(goal.samples)])
        self._roomy.update(() if goal.figure(worse).breach else [nodes])
        return figure if goal is self._given else self._given.figure(actual[:own])

    def _record(self, nodes: Nodes) -> Fix:
        change, figure = self._widening.change(nodes), self._figures[nodes]
        model, options = self._widening.changed(change)
        graph, names = self._goal.graph, change.widened | change.unquantised
        names |= set() if change.options else change.rescaled.keys()
        assert figure
        heavy = [i for i in self._widening.nodes if self._widening.is_heavy(i)]
        fix = Fix(
            [change],
            None if model is graph.model else model,
            [node.name for node in self._widening.every if node.name in names],
            self._goal.session.case.profiles,
            options,
            self._goal.samples if self._can_run else [],
            repair=Repair(self._accuracy.before, figure, (len(set(heavy) - nodes), len(heavy))),
        )
        self._findings.record(fix=fix)
        self._target.counts.remedy()
        return fix

    def _finish(self, nodes: Nodes, is_minimal: bool) -> None:
        fix, goal = self._record(nodes), self._goal
        model, worst = fix.model or goal.graph.model, int(np.argmax(self._errors))
        assert fix.repair
        before = self._accuracy.along or goal.along(goal.graph.model, worst)
        after = goal.along(
            model, worst, fix.nodes, fix.changes[0].rescaled if fix.changes[0].options else None
        )
        along = {name: (error, after.get(name)) for name, error in before.items()}
        fix = replace(
            fix,
            repair=replace(
                fix.repair, is_minimal=is_minimal, along=along, has_margin=self._has_margin
            ),
        )
        self._findings.record(fix=fix)
