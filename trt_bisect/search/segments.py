"""Guess at a suspect from marked segments of the model, each fed the reference's values.

Side by side, they are built long before the whole marked model, which still has to be judged.
"""

import itertools
import math

from trt_bisect.graph import cut
from trt_bisect.judge.difference import relative_gap
from trt_bisect.search.problem import Order, Problem, Trial
from trt_bisect.search.scan import first_order, fits_in_memory, own_errors, suspects_in
from trt_bisect.search.subject import Selection, Subject

# Not the number of workers, which may differ in the next call, when the cache should answer.
_SEGMENTS = 8
_FEWEST_WORKERS = 4
_FEWEST_NODES = 64


def segment_orders(problem: Problem) -> list[Order]:
    """Empty if they would save no time."""
    subject = problem.subject
    nodes = subject.main_nodes(subject.whole.nodes)
    if problem.target.workers < _FEWEST_WORKERS or len(nodes) < _FEWEST_NODES:
        return []
    if subject.gaps or not fits_in_memory(subject):
        return []
    ends = [len(nodes) * part // _SEGMENTS for part in range(_SEGMENTS + 1)]
    spans = (nodes[start:end] for start, end in itertools.pairwise(ends))
    closed = dict.fromkeys(subject.close(subject.with_support(span)) for span in spans)
    return [first_order(problem, Selection(each)) for each in closed]


def likeliest_suspect(problem: Problem, orders: list[Order]) -> int | None:
    """Judging costs more than building here, so only the segment that is furthest off is judged."""
    trials = (problem.run(each.selection, judge=False) for each in problem.in_turn(orders, list))
    worst = max(trials, key=lambda trial: _relative_error(problem.subject, trial))
    if not worst.actual:
        return None
    own = own_errors(problem, problem.subject.piece(worst.selection), worst.actual)
    return next(iter(suspects_in(problem.graph, own)), None)


def _relative_error(subject: Subject, trial: Trial) -> float:
    values = subject.values
    errors = (
        relative_gap(values[name], trial.actual[name])
        for name in cut.leaving(subject.graph, trial.selection.nodes)
        if name in trial.actual and name in values
    )
    return max(errors, default=-math.inf)
