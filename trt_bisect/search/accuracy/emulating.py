"""Choose the nodes to keep wide on the reference, where a trial takes no build."""

from collections.abc import Callable, Iterable, Sequence

import numpy as np
from onnx import ModelProto

from trt_bisect.graph import external
from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.difference import largest_relative_error
from trt_bisect.search.accuracy.goal import Goal
from trt_bisect.search.accuracy.pruning import Nodes, Pruned, Pruner
from trt_bisect.search.accuracy.ranges import out_of_range
from trt_bisect.search.accuracy.widening import Widening
from trt_bisect.search.workarounds import Original
from trt_bisect.tensors import FEW_SAMPLES, Tensors

_MOST_SAMPLES = 4
# A trial takes about as long as the weights are large.
_MOST_TRIALS, _FEWEST_TRIALS, _BYTES_IN_ALL = 600, 60, 2**32
# Above this, the nodes that are out of range are kept as they are, since each would take a trial.
_MOST_BYTES_TO_PRUNE_RANGES = 2**27
# Where the user's measure needs more samples than that, the emulation aims for this gain.
_GAIN = 8.0


def emulated_with(
    nodes: Nodes, widening: Widening, goal: Goal, *, wants_headroom: bool = False
) -> ModelProto:
    change = widening.change(nodes)
    scales = change.rescaled if change.options else {}
    model = widening.changed(change).model
    return goal.emulated(model, sorted(change.widened), scales, wants_headroom=wants_headroom)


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
        self.has_margin = True
        """False if the tolerance can only just be met, as where the model's own ends are narrow."""

    def shrinking_sets(
        self, overflowing: Iterable[str] = (), has_time: Callable[[], bool] = lambda: True
    ) -> Pruned:
        """List sets that pass, from every node down. The last is empty if none need be wide.

        If no set passes, there is only that of every node.
        """
        widening, every = self._widening, frozenset(self._widening.nodes)
        schedule, model = self._goal.session.reference.runner.schedule, widening.graph.model
        measured = [*self._goal.samples[:FEW_SAMPLES]]
        ranged = widening.touching({*overflowing, *out_of_range(self._goal, model, measured)})
        # Most losses come of a few values that are out of range, which takes no search.
        starts = dict.fromkeys((ranged, ranged | widening.hidden(), every))
        for self.has_margin in (True, False):
            if found := schedule.position(starts, lambda x: self.is_enough(x) or None):
                break
        else:
            return Pruned([every], is_minimal=False)
        start, size = list(starts)[found[0]], external.weight_bytes(model) + 1
        larger = [every] * (start != every)
        if not start or (start == ranged and len(start) * size > _MOST_BYTES_TO_PRUNE_RANGES):
            return Pruned([*larger, start], is_minimal=False)
        most = int(np.clip(_BYTES_IN_ALL // size, _FEWEST_TRIALS, _MOST_TRIALS))
        kept = ranged if len(ranged) * size > _MOST_BYTES_TO_PRUNE_RANGES else Nodes()
        pruner = Pruner(
            schedule, lambda x: has_time() and self.is_enough(x | kept), widening.is_heavy, most
        )
        sets, is_minimal = pruner.pruned(start - kept, singly=start == ranged, again=True)
        return Pruned(
            [*larger, *(each | kept for each in sets)], is_minimal and not kept and has_time()
        )

    def is_enough(self, nodes: Nodes) -> bool:
        """Say whether the emulation passes with these nodes kept wide."""
        model = emulated_with(nodes, self._widening, self._goal, wants_headroom=self.has_margin)
        try:
            return self._passes(self._goal.session.reference.run_wide(model, self._samples))
        except ReferenceFailed:
            return False

    def _passes(self, actual: list[Tensors]) -> bool:
        goal, expected = self._goal, self._expected
        if not self._can_ask:
            in_order = map(goal.in_order, expected, actual)
            return max(map(largest_relative_error, expected, in_order)) <= self._aim
        worse = goal.with_margin(expected, actual) if self.has_margin else actual
        if goal.breach(expected, worse) or goal.session.tolerance.on_all(expected, worse)[0]:
            return False
        pairs = zip(self._samples, actual, strict=True)
        return not self._original or all(
            self._original.admits(x, [y], quick=True) for x, y in pairs
        )
