"""Guess at a suspect from marked segments of the model, each fed the reference's values.

Side by side, they are built long before the whole marked model, which still has to be judged.
"""

import itertools
import math

from trt_bisect.graph import cut
from trt_bisect.judge.difference import relative_gap
from trt_bisect.search.oracle import Oracle, Request, Trial
from trt_bisect.search.oracle.marking import first_request, fits_in_memory, own_errors, suspects_in
from trt_bisect.search.subgraph import Cutter

# Not the number of workers, which may differ in the next call, when the cache should answer.
_SEGMENTS = 8
_FEWEST_WORKERS = 4
_FEWEST_NODES = 64


def can_get_ahead(oracle: Oracle) -> bool:
    """Whether more builds beside the marked model would save time."""
    cutter, nodes = oracle.cutter, oracle.cutter.main_nodes(oracle.cutter.whole.nodes)
    is_worth_it = oracle.session.target.workers >= _FEWEST_WORKERS and len(nodes) >= _FEWEST_NODES
    return is_worth_it and not cutter.gaps and fits_in_memory(cutter)


def segment_requests(oracle: Oracle) -> list[Request]:
    cutter, nodes = oracle.cutter, oracle.cutter.main_nodes(oracle.cutter.whole.nodes)
    ends = [len(nodes) * part // _SEGMENTS for part in range(_SEGMENTS + 1)]
    spans = (nodes[start:end] for start, end in itertools.pairwise(ends))
    return [first_request(oracle, each) for each in dict.fromkeys(map(cutter.runnable, spans))]


def likeliest_suspect(oracle: Oracle) -> int | None:
    """Judging costs more than building here, so only the segment that is furthest off is judged."""
    segments = segment_requests(oracle)

    def run(position: int) -> Trial:
        oracle.trials.prefetch(segments[position:])
        return oracle.trials.run(segments[position])

    worst = max(map(run, range(len(segments))), key=lambda x: _relative_error(oracle.cutter, x))
    own = own_errors(oracle, worst) if worst.actual else {}
    return next(iter(suspects_in(oracle.cutter.graph, own)), None)


def _relative_error(cutter: Cutter, trial: Trial) -> float:
    values, outputs = cutter.values, cut.leaving(cutter.graph, trial.subgraph.nodes)
    known = (name for name in outputs if name in trial.actual and name in values)
    return max((relative_gap(values[n], trial.actual[n]) for n in known), default=-math.inf)
