"""Prune the nodes to keep wide on the reference, where a trial takes no build."""

from collections.abc import Iterable, Sequence

import numpy as np
from onnx import ModelProto

from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.difference import largest_relative_error
from trt_bisect.search.accuracy.goal import Goal
from trt_bisect.search.accuracy.pruning import Nodes, Pruner
from trt_bisect.search.accuracy.widening import Widening
from trt_bisect.search.workarounds import Original
from trt_bisect.tensors import Tensors

_MOST_TRIALS, _MOST_SAMPLES = 600, 4
# Where the user's measure needs more samples than that, the emulation aims for this gain.
_GAIN = 8.0


def emulated_with(nodes: Nodes, widening: Widening, goal: Goal) -> ModelProto:
    change = widening.change(nodes)
    return goal.emulated(widening.changed(change).model, sorted(change.widened))


class Emulation:
    def __init__(
        self, goal: Goal, widening: Widening, errors: Sequence[float], original: Original | None
    ) -> None:
        """Choose the samples to emulate on, and the error to aim for.

        `errors` are for the user's own samples, which come first. `original` is a bound.
        """
        self._goal, self._widening, self._original = goal, widening, original
        worst = np.argsort(errors, kind="stable")[::-1].tolist()
        largest = range(len(errors), len(goal.samples))[-1:]
        chosen = sorted([*worst[:_MOST_SAMPLES], *largest])
        self._samples = [goal.samples[index] for index in chosen]
        self._expected = [goal.expected[index] for index in chosen]
        self._can_ask = not goal.session.tolerance.accept_all or len(chosen) == len(goal.samples)
        self._aim = min(max(errors), 1.0) / _GAIN

    def shrinking_sets(self, guess: Iterable[int]) -> list[Nodes]:
        """List sets from every node down, or that alone if emulation shows no loss or no gain."""
        every = frozenset(self._widening.nodes)
        start = (Nodes(), every.intersection(guess), every)
        schedule = self._goal.session.reference.runner.schedule
        if not (passing := schedule.first(start, lambda x: x if self._is_enough(x) else None)):
            return [every]
        is_guess = passing != every
        is_last_word = self._goal.session.target.capabilities.has_layer_precision
        pruner = Pruner(schedule, self._is_enough, self._widening.is_heavy, _MOST_TRIALS)
        return [
            *[every] * is_guess,
            *pruner.pruned(passing, singly=is_guess, again=is_last_word).sets,
        ]

    def _is_enough(self, nodes: Nodes) -> bool:
        model = emulated_with(nodes, self._widening, self._goal)
        try:
            return self._passes(self._goal.session.reference.run_wide(model, self._samples))
        except ReferenceFailed:
            return False

    def _passes(self, actual: list[Tensors]) -> bool:
        goal, expected = self._goal, self._expected
        if not self._can_ask:
            in_order = map(goal.in_order, expected, actual)
            return max(map(largest_relative_error, expected, in_order)) <= self._aim
        if goal.breach(expected, actual) or goal.session.tolerance.on_all(expected, actual)[0]:
            return False
        pairs = zip(self._samples, actual, strict=True)
        return not self._original or all(
            self._original.admits(x, [y], quick=True) for x, y in pairs
        )
