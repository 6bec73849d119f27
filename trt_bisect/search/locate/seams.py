"""Find a first wrong cut in a model that has too many tensors to mark, with no full draw of it all.

A seam is a stretch with those just before it, so it also shows a fault that the marks between them
would hide. Most of a large model is a few blocks over again, so one of each kind is tried.
"""

import logging
from collections.abc import Iterable

import numpy as np

from trt_bisect.judge import gap
from trt_bisect.judge.difference import distance
from trt_bisect.search.oracle import Oracle, Trial
from trt_bisect.search.subgraph import Cutter
from trt_bisect.tensors import Tensors, cast

logger = logging.getLogger(__name__)

_MOST_SEAMS = 16
# The share of an output's error that may be left once a fault's values are put in. Errors add up
# as squares, so one of 25 like places leaves the root of 24/25.
_MOST_LEFT = 0.98


def first_reaching_seam(
    oracle: Oracle, expected: Tensors, actual: Tensors
) -> tuple[Trial, list[str]] | None:
    """Find the cheapest seam whose wrong values clearly make up a part of some outputs' error.

    Gives its trial and those outputs.
    """
    cutter = oracle.cutter

    def if_reaching(nodes: list[int]) -> tuple[Trial, list[str]] | None:
        if not (trial := oracle.failing(cutter.runnable(nodes))):
            return None
        predicted = cutter.values.run_with(_without_rounding(trial)) or {}
        errors = {
            name: (gap(expected[name], actual[name]), gap(predicted[name], actual[name]))
            for name in predicted.keys() & actual.keys()
        }
        logger.info("Errors without and with the values of %s: %s", trial.wrong[0], errors)
        reached = [name for name, (before, left) in errors.items() if left < _MOST_LEFT * before]
        return (trial, reached) if reached else None

    return oracle.session.schedule.first(_seams(cutter), if_reaching)


def _seams(cutter: Cutter) -> list[list[int]]:
    graph, values, in_use = cutter.graph, cutter.values, cutter.graph.in_use()

    def cost(nodes: Iterable[int]) -> int:
        written = (name for index in nodes for name in graph.writes[index])
        return sum(values.outline(name).nbytes for name in written if name in values)

    kinds: dict[tuple[object, ...], list[int]] = {}
    kept = (name for name in cutter.markable(cutter.whole.nodes) if name not in values.left_out)
    for end in sorted(in_use.intersection(graph.producers([*kept, *graph.outputs]))):
        stretch = cutter.stretch(end)
        before = cutter.main_nodes({each for index in stretch for each in graph.parents(index)})
        nodes = cutter.main_nodes(stretch.union(*map(cutter.stretch, before)))
        ops_and_size = *map(graph.op, nodes), cost(nodes)
        kinds.setdefault(ops_and_size, nodes)
    # A seam whose nodes are all in another shows nothing more.
    seams = [x for x in kinds.values() if not any({*x} < {*other} for other in kinds.values())]
    return sorted(seams, key=cost)[:_MOST_SEAMS]


def _without_rounding(trial: Trial) -> Tensors:
    """Give a trial's wrong tensors, with the right value in each element that only rounding moved.

    A cut rounds as the whole model does, so its rounding would explain a healthy output too.
    """
    found = {}
    for name in (each.tensor for each in trial.wrong):
        right, found[name] = trial.expected[name], trial.actual[name]
        if right.shape == found[name].shape:
            is_wrong = distance(right, found[name]) > trial.allowance[name]
            found[name] = np.where(is_wrong, cast(found[name], right.dtype), right)
    return found
