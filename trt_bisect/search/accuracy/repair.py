"""Find a smallest set of nodes to keep wide, with which the tolerance holds on the target.

The reference prunes the set by emulation, which takes no build. The target then confirms it, or
takes an earlier and larger one, and has the last word on each node. But under a builder flag the
timings of kernels choose the types, so a build that does without a node may only have been lucky.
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
from trt_bisect.search.accuracy.widening import Widening
from trt_bisect.search.findings import Findings
from trt_bisect.search.remedy import Accuracy, Figure, Fix, Repair
from trt_bisect.search.workarounds import Original, samples_to_prove_on
from trt_bisect.tensors import Tensors

_MOST_BUILDS = 100


def repair(goal: Goal | None, findings: Findings) -> None:
    """Look for a repair, if the verdict is `rounding` or every fault is an overflow."""
    verdicts = {x.best.verdict for x in findings.reducers} or {findings.facts.verdict}
    if not goal or not goal.session.steps.workaround or not verdicts <= {"rounding", "overflow"}:
        return
    can_edit = goal.session.target.capabilities.takes_any_model
    if (
        can_edit
        and walk.opset(goal.graph.model) >= FIRST_OPSET
        and (widening := Widening(goal)).nodes
    ):
        goal.session.target.progress.enter("Repairing accuracy")
        _Search(goal, widening, findings).run()


class _Search:
    def __init__(self, goal: Goal, widening: Widening, findings: Findings) -> None:
        session, oracle = goal.session, findings.oracle
        self._widening, self._findings, self._target = widening, findings, session.target
        self._can_run = not session.target.capabilities.cannot_run
        before = findings.facts.outputs_of_all or self._emulate(goal, frozenset(), goal.samples)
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
        self._kept = Nodes()
        """The nodes that no build can clear."""

    def run(self) -> None:
        goal, widening, values = self._goal, self._widening, self._findings.oracle.cutter.values
        losses = overflow.losses(values, self._target.capabilities.precision)
        guess = overflow.touching(goal.graph, losses) if self._original else ()
        chain = Emulation(goal, widening, self._errors, self._original).shrinking_sets(guess)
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
        nodes, is_minimal = chain[count - 1], False
        if self._target.capabilities.has_layer_precision and len(chain) > 1:
            self._kept = chain[-1]
        self._record(nodes)
        if self._can_run:
            terms = self._is_enough, widening.is_heavy, _MOST_BUILDS, self._record
            pruner = Pruner(self._target.schedule, *terms)
            found = pruner.pruned(nodes, singly=1 < count == len(chain), again=True)
            larger = dict.fromkeys(reversed([*chain[:count], *found.sets]))
            if not (nodes := next(filter(self._holds_when_built_anew, larger), Nodes())):
                self._findings.record(fix=None)
                self._findings.note("Each repair that was found fell short when built anew.")
                return
            is_minimal = found.is_minimal and nodes == found.sets[-1] and not self._kept
        self._finish(nodes, is_minimal)

    def _emulate(self, goal: Goal, nodes: Nodes, samples: Sequence[Tensors]) -> list[Tensors]:
        return goal.on_reference(emulated_with(nodes, self._widening, goal), samples)

    def _is_enough(self, nodes: Nodes) -> bool:
        return bool(nodes) and nodes >= self._kept and self._passes(nodes)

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
        return figure if goal is self._given else self._given.figure(actual[:own])

    def _record(self, nodes: Nodes) -> Fix:
        change, figure = self._widening.change(nodes), self._figures[nodes]
        model, options = self._widening.changed(change)
        graph, names = self._goal.graph, change.widened | change.unquantised
        assert figure
        heavy = [i for i in self._widening.nodes if self._widening.is_heavy(i)]
        fix = Fix(
            [change],
            None if model is graph.model else model,
            [node.name for node in graph.nodes if node.name in names],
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
        after = goal.along(model, worst, fix.nodes)
        along = {name: (error, after.get(name)) for name, error in before.items()}
        fix = replace(fix, repair=replace(fix.repair, is_minimal=is_minimal, along=along))
        self._findings.record(fix=fix)
