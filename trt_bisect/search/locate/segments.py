"""Guess at a suspect from marked segments of the model, each fed the reference's values.

Side by side, they are built long before the whole marked model, which still has to be judged.
"""

import itertools
import math

from trt_bisect.graph import cut
from trt_bisect.judge.difference import relative_gap
from trt_bisect.search.oracle.marking import first_order, fits_in_memory, own_errors, suspects_in
from trt_bisect.search.oracle.trials import Order, Problem, Trial
from trt_bisect.search.subgraph.cutter import Cutter, Subgraph

# Not the number of workers, which may differ in the next call, when the cache should answer.
_SEGMENTS = 8
_FEWEST_WORKERS = 4
_FEWEST_NODES = 64


def segment_orders(problem: Problem) -> list[Order]:
    """Empty if they would save no time."""
    cutter = problem.cutter
    nodes = cutter.main_nodes(cutter.whole.nodes)
    if problem.target.workers < _FEWEST_WORKERS or len(nodes) < _FEWEST_NODES:
        return []
    if cutter.gaps or not fits_in_memory(cutter):
        return []
    ends = [len(nodes) * part // _SEGMENTS for part in range(_SEGMENTS + 1)]
    spans = (nodes[start:end] for start, end in itertools.pairwise(ends))
    closed = dict.fromkeys(cutter.close(cutter.with_support(span)) for span in spans)
    return [first_order(problem, Subgraph(each)) for each in closed]


def likeliest_suspect(problem: Problem, orders: list[Order]) -> int | None:
    """Judging costs more than building here, so only the segment that is furthest off is judged."""
    trials = (problem.run(each.subgraph, judge=False) for each in problem.in_turn(orders, list))
    worst = max(trials, key=lambda trial: _relative_error(problem.cutter, trial))
    if not worst.actual:
        return None
    own = own_errors(problem, problem.cutter.test_case(worst.subgraph), worst.actual)
    return next(iter(suspects_in(problem.graph, own)), None)


def _relative_error(cutter: Cutter, trial: Trial) -> float:
    values = cutter.values
    errors = (
        relative_gap(values[name], trial.actual[name])
        for name in cut.leaving(cutter.graph, trial.subgraph.nodes)
        if name in trial.actual and name in values
    )
    return max(errors, default=-math.inf)
