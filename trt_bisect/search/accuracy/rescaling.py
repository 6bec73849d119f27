"""Correct the INT8 scales that do not fit their tensors' values, so that no layer need be wide."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from trt_bisect.graph import Graph
from trt_bisect.graph.pairing import stored_weight
from trt_bisect.judge import ReferenceFailed, int8
from trt_bisect.search.accuracy.goal import Goal
from trt_bisect.search.accuracy.widening import Widening
from trt_bisect.search.remedy import Change
from trt_bisect.tensors import Array, cast

_MOST_SAMPLES, _MOST_VALUES = 8, 2**16
# A calibrator clips outliers on purpose, so only a scale that is far worse than the best is poor.
_TIMES_THE_BEST, _LEAST_LOSS = 3.0, 0.03
# Of the largest value. The first leaves the most room for the next sample, and wins a near tie.
_RANGES = (1.0, 0.8, 0.6, 0.45, 0.3, 0.2)
_NEAR = 1.25


class _Quantised(NamedTuple):
    tensor: str
    scale: Array
    levels: tuple[int, int]
    """The lowest and the highest, counted from the zero point."""
    bounds: tuple[float, float] = (-np.inf, np.inf)
    """Those of an activation whose work the range has taken over."""


class _Better(NamedTuple):
    scale: Array
    old_loss: float


def better_scales(goal: Goal) -> list[Change]:
    """List changes that correct more and more of the poor scales, the poorest first.

    They are a calibration's, or those of Q/DQ pairs. The last change corrects all.
    """
    target, model = goal.session.target, goal.graph.model
    if scales := target.capabilities.scales:
        inner, levels = int8.fused(goal.graph), (-int8.LEVELS, int8.LEVELS)
        places = {
            n: _Quantised(n, np.array(x), levels) for n, x in scales.items() if n not in inner
        }
    else:
        widening = Widening(goal)
        places = dict(_pairs(goal, widening))
        # Behind a poor scale, the values are not those that the later scales are for.
        model = widening.changed(widening.change(widening.pairs)).model
    values = _values(goal, Graph(model), {each.tensor for each in places.values()})
    found = {
        name: better
        for name, each in places.items()
        if each.tensor in values and (better := _better(each, values[each.tensor]))
    }
    poorest = sorted(found, key=lambda name: -found[name].old_loss)

    def change(count: int) -> Change:
        new = {name: found[name].scale for name in poorest[:count]}
        options = target.with_scales({n: float(x) for n, x in new.items()}) if scales else {}
        return Change(rescaled=new, options=options)

    counts = [2**power for power in range((len(found) - 1).bit_length() + 1)] if found else []
    return [each for each in map(change, counts) if each.options or not scales]


def _pairs(goal: Goal, widening: Widening) -> Iterator[tuple[str, _Quantised]]:
    """Yield each QuantizeLinear by name that has one scale, and gives 8-bit integers."""
    graph = goal.graph
    for index in sorted(graph.position(widening.every[each].name) for each in widening.pairs):
        for node in (graph.nodes[each] for each in graph.producers(graph.nodes[index].input[:1])):
            given = [stored_weight(graph, name) for name in node.input[1:] if name]
            scale, zero, *_ = (*given, np.zeros((), np.uint8), None)
            if scale is None or zero is None or scale.size != 1 or zero.dtype not in ("i1", "u1"):
                continue
            ends = np.iinfo(zero.dtype)
            levels = int(ends.min) - zero.item(), int(ends.max) - zero.item()
            yield node.name, _Quantised(node.input[0], scale, levels, goal.pairing.bounds(index))


def _values(goal: Goal, graph: Graph, names: set[str]) -> dict[str, Array]:
    """Take some of each tensor's values from several samples, with its extremes."""
    found: dict[str, list[Array]] = {}
    for sample in goal.samples[:_MOST_SAMPLES] if names else ():
        try:
            values = goal.session.reference.every_value(graph.model, sample, names)
        except ReferenceFailed:
            return {}
        for name in names.intersection(values):
            flat = values[name][np.isfinite(values[name])]
            some = flat[:: flat.size // _MOST_VALUES | 1]
            found.setdefault(name, []).extend([some, np.sort(flat)[[0, -1] if flat.size else []]])
    return {name: cast(np.concatenate(parts), np.float32) for name, parts in found.items()}


def _better(old: _Quantised, values: Array) -> _Better | None:
    values, (low, high) = values.clip(*old.bounds), old.levels
    sides = [values.max(initial=0) / high if high else 0, values.min(initial=0) / low if low else 0]
    if not max(sides):
        return None

    def loss(scale: float) -> float:
        kept = np.rint(values / scale).clip(low, high) * scale
        return float(np.linalg.norm(kept - values) / np.linalg.norm(values))

    losses = {scale: loss(scale) for scale in (share * max(sides) for share in _RANGES)}
    best = next(scale for scale, each in losses.items() if each <= _NEAR * min(losses.values()))
    # Where the range does an activation's work, it must end at that bound.
    best = min(best, old.bounds[1] / high) if high else best
    old_loss = loss(float(old.scale.item()))
    is_poor = old_loss > max(_LEAST_LOSS, _TIMES_THE_BEST * loss(best))
    return _Better(np.full_like(old.scale, best), old_loss) if is_poor else None
