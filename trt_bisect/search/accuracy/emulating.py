"""Prune the nodes to keep wide on the reference, where a trial takes no build."""

from collections.abc import Iterable, Sequence

import numpy as np
from onnx import ModelProto

from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.difference import largest_relative_error
from trt_bisect.search.accuracy.goal import Goal
from trt_bisect.search.accuracy.pruning import Nodes, pruned
from trt_bisect.search.accuracy.widening import Widening
from trt_bisect.search.workarounds import Original, ahead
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
        """`errors` are for the user's own samples, which come first. `original` is a bound."""
        self._goal, self._widening, self._original = goal, widening, original
        worst = np.argsort(errors, kind="stable")[::-1].tolist()
        largest = range(len(errors), len(goal.samples))[-1:]
        chosen = sorted([*worst[:_MOST_SAMPLES], *largest])
        self._samples = [goal.samples[index] for index in chosen]
        self._expected = [goal.expected[index] for index in chosen]
        self._can_ask = not goal.session.tolerance.accept_all or len(chosen) == len(goal.samples)
        self._aim = min(max(errors), 1.0) / _GAIN

    def shrinking_sets(self, guess: Iterable[int]) -> list[Nodes]:
        """From every node down. That alone, if the emulation shows no loss, or no gain."""
        every = frozenset(self._widening.nodes)
        start = (Nodes(), every.intersection(guess), every)
        if not (passing := self._first(start)):
            return [every]
        is_heavy, is_guess = self._widening.is_heavy, start[passing] != every
        is_last_word = self._goal.session.target.capabilities.has_layer_precision
        found = pruned(
            start[passing], self._first, is_heavy, _MOST_TRIALS, singly=is_guess, again=is_last_word
        )
        return [*[every] * is_guess, *found.sets]

    def _first(self, sets: Iterable[Nodes]) -> int | None:
        reference = self._goal.session.reference
        models = (emulated_with(each, self._widening, self._goal) for each in sets)
        started = (reference.submit(model, self._samples) for model in models)
        for number, build in enumerate(ahead(started, reference.runner.width)):
            try:
                if self._passes(reference.results(build)):
                    return number
            except ReferenceFailed:
                continue
        return None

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
