"""Find a smallest set of nodes to keep wide, with which the tolerance holds on the target.

The reference prunes the set by emulation, which takes no build. The target then confirms it, or
takes an earlier and larger one, and has the last word on each node.
"""

import bisect
import itertools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from trt_bisect.errors import BisectError
from trt_bisect.graph import walk
from trt_bisect.judge import ReferenceFailed, overflow
from trt_bisect.judge.difference import largest_relative_error
from trt_bisect.judge.emulation import FIRST_OPSET
from trt_bisect.search.accuracy.goal import Goal
from trt_bisect.search.accuracy.widening import Widening
from trt_bisect.search.findings import Findings
from trt_bisect.search.reduce import in_runs
from trt_bisect.search.result import Accuracy, Figure, Fix, Repair
from trt_bisect.search.workarounds import Original, ahead, samples_to_prove_on, slowdown
from trt_bisect.tensors import Tensors
from trt_bisect.trials.runner import Build

Nodes = frozenset[int]
# Takes sets of nodes, and gives the position of the first that passes.
First = Callable[[Iterable[Nodes]], int | None]

_MOST_EMULATIONS, _MOST_BUILDS = 600, 100
_EMULATED_SAMPLES = 4
# Where the user's measure needs more samples than that, the emulation aims for this gain.
_GAIN = 8.0


def repair(goal: Goal | None, findings: Findings) -> None:
    """For `rounding`, or if every fault is an overflow."""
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
        is_few = isinstance(goal.samples, list)
        self._goal = Goal(session, [*goal.samples, *more]) if more and is_few else goal
        # An overflow must be gone, also where the tolerance would pass it.
        self._original, self._oracle = None, oracle
        if findings.reducers or findings.facts.verdict == "overflow":
            self._original = Original(
                oracle, goal.source.model, "fp16" if session.case.original else None
            )
        self._sample = oracle.cutter.sample
        self._figures: dict[Nodes, Figure | None] = {}

    def run(self) -> None:
        every = frozenset(self._widening.nodes)
        chain = self._by_emulation(every) or [every]
        if not self._can_run:
            chain = chain[-1:]
        # They shrink, so those that pass come first. The smallest is the likeliest.
        count = len(chain)
        if not self._passes(chain[-1]):
            count = bisect.bisect_left(chain[:-1], True, key=lambda each: not self._passes(each))
        if not count:
            self._findings.note(
                "Even with every node kept wide the outputs fall short, so no repair was found."
            )
            return
        nodes, is_minimal = chain[count - 1], False
        self._record(nodes)
        if self._can_run:
            is_pruned = len(chain) > 1 and count == len(chain)
            sets, is_minimal = self._pruned(nodes, self._first_on_target, _MOST_BUILDS, is_pruned)
            nodes = sets[-1]
        self._finish(nodes, is_minimal)

    def _by_emulation(self, every: Nodes) -> list[Nodes]:
        """Ever smaller sets that pass. Empty if the emulation shows no loss, or no gain."""
        goal, tolerance = self._goal, self._goal.session.tolerance
        extra = range(len(self._errors), len(goal.samples))
        worst = np.argsort(self._errors, kind="stable")[::-1].tolist()
        chosen = sorted([*worst[:_EMULATED_SAMPLES], *extra[-1:]])
        samples, expected = ([each[n] for n in chosen] for each in (goal.samples, goal.expected))
        is_exact = not tolerance.accept_all or len(chosen) == len(goal.samples)
        most = min(max(self._errors), 1.0) / _GAIN

        def passes(nodes: Nodes) -> bool:
            try:
                actual = self._emulate(goal, nodes, samples)
            except ReferenceFailed:
                return False
            if not is_exact:
                return max(map(largest_relative_error, expected, actual)) <= most
            if self._original and not all(map(self._original.admits, samples, zip(actual))):
                return False
            is_accepted = not tolerance.on_all(expected, actual)[0]
            return is_accepted and not any(map(goal.breach, expected, actual))

        def first(sets: Iterable[Nodes]) -> int | None:
            return next((number for number, each in enumerate(sets) if passes(each)), None)

        if passes(frozenset()) or not passes(every):
            return []
        if (beyond := every & self._out_of_range()) and passes(beyond):
            return [every, *self._pruned(beyond, first, _MOST_EMULATIONS, is_pruned=True)[0]]
        return self._pruned(every, first, _MOST_EMULATIONS, is_pruned=False)[0]

    def _out_of_range(self) -> set[int]:
        """The nodes that write or read a value that FP16 cannot hold."""
        if not self._original:
            return set()
        graph, precision = self._goal.graph, self._target.capabilities.precision
        losses = overflow.losses(self._oracle.cutter.values, precision)
        names = [loss.tensor for loss in losses if not loss.is_underflow]
        return {*graph.producers(names), *(i for n in names for i in graph.consumers.get(n, ()))}

    def _pruned(
        self, nodes: Nodes, first: First, most: int, is_pruned: bool
    ) -> tuple[list[Nodes], bool]:
        """Each set that passed, and whether no node can be dropped from the last."""
        sets, attempts = [nodes], itertools.count()

        def drop(runs: Iterable[Sequence[int]]) -> int | None:
            offered, again = itertools.tee(sets[-1].difference(run) for run in runs)
            taken = first(itertools.takewhile(lambda _: next(attempts) < most, offered))
            if taken is not None:
                sets.append(next(itertools.islice(again, taken, None)))
            return taken

        while True:
            before = len(sets)
            # The products take most of the time, so they get the first chance to stay narrow.
            for is_heavy in (True, False):
                group = [i for i in sorted(sets[-1]) if self._widening.is_heavy(i) == is_heavy]
                in_runs(group, drop, 1 if is_pruned else max(1, len(group)))
            if len(sets) == before:
                return sets, next(attempts) <= most
            is_pruned = True

    def _emulate(self, goal: Goal, nodes: Nodes, samples: Sequence[Tensors]) -> list[Tensors]:
        change = self._widening.change(nodes)
        model = goal.emulated(self._widening.changed(change).model, sorted(change.widened))
        return goal.on_reference(model, samples)

    def _first_on_target(self, sets: Iterable[Nodes]) -> int | None:
        started = ((x, self._submit(x) if x and x not in self._figures else None) for x in sets)
        for number, (nodes, build) in enumerate(ahead(started, self._target.width)):
            if nodes and self._passes(nodes, build):
                self._record(nodes)
                return number
        return None

    def _submit(self, nodes: Nodes) -> Build:
        model, options = self._widening.changed(self._widening.change(nodes))
        return self._target.submit(
            model, self._goal.samples, self._goal.session.case.profiles, options
        )

    def _passes(self, nodes: Nodes, build: Build | None = None) -> bool:
        if nodes not in self._figures:
            self._figures[nodes] = self._figure(nodes, build or self._submit(nodes))
        return self._figures[nodes] is not None

    def _figure(self, nodes: Nodes, build: Build) -> Figure | None:
        """On the user's own samples. None unless it passes on all."""
        try:
            outcome = self._target.outcome(build)
        except BisectError:
            return None
        goal, own = self._goal, len(self._errors)
        if outcome.failure:
            return None
        actual = outcome.results or self._emulate(goal, nodes, goal.samples)
        if (figure := goal.figure(actual)).breach:
            return None
        if self._original and not self._original.admits(
            self._sample, [actual[self._findings.facts.sample]]
        ):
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
        return fix

    def _finish(self, nodes: Nodes, is_minimal: bool) -> None:
        fix, goal = self._record(nodes), self._goal
        model, sample = fix.model or goal.graph.model, goal.samples[int(np.argmax(self._errors))]
        assert fix.repair
        before = self._accuracy.along or goal.along(goal.graph.model, sample)
        after = goal.along(model, sample, fix.nodes)
        along = {name: (error, after.get(name)) for name, error in before.items()}
        fix = replace(fix, repair=replace(fix.repair, is_minimal=is_minimal, along=along))
        self._findings.record(fix=fix)
        self._findings.record(fix=replace(fix, slowdown=slowdown(self._findings.oracle, fix)))
