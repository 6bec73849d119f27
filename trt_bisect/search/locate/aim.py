"""Aim the first cuts at where the unfused tensors of the user's own engine go astray."""

import itertools

import numpy as np

from trt_bisect.search.oracle import Oracle, Request, Unfused, unfused_in
from trt_bisect.search.oracle.marking import fits_in_memory
from trt_bisect.search.subgraph import Cutter
from trt_bisect.tensors import Array, cast

_FEWEST_NODES = 64
# Rounding moves the moments by far less. A smaller fault is left to the marked model.
_ASTRAY = 0.01
# One tensor may be a step inside a node, such as a norm before its scale. An error is passed on.
_IN_A_ROW = 3
# Main nodes before and after. A fault may need some that run well before it shows.
_REACHES = ((3, 1), (8, 3), (16, 7))


def can_aim(oracle: Oracle) -> bool:
    """Say whether the target shows those tensors, and the model is large enough to gain by it."""
    cutter, nodes = oracle.cutter, oracle.cutter.main_nodes(oracle.cutter.whole.nodes)
    is_worth_it = oracle.session.target.capabilities.shows_unfused and len(nodes) >= _FEWEST_NODES
    return is_worth_it and not cutter.gaps and fits_in_memory(cutter)


def aimed_windows(oracle: Oracle) -> list[list[int]]:
    """Give ever wider windows around the first tensors that go astray, if any do."""
    cutter = oracle.cutter
    seen = unfused_in(cutter, oracle.trials.run(Request(cutter.whole, is_unfused=True)))
    for is_astray, group in itertools.groupby(seen, lambda each: _is_astray(cutter, each)):
        run = list(itertools.islice(group, _IN_A_ROW))
        if is_astray and (len(run) == _IN_A_ROW or run[-1] is seen[-1]):
            order = cutter.main_nodes(cutter.whole.nodes)
            at = int(np.searchsorted(order, cutter.graph.producer[run[0].candidates[-1]]))
            return [order[max(0, at - before) : at + after + 1] for before, after in _REACHES]
    return []


def _is_astray(cutter: Cutter, seen: Unfused) -> bool:
    actual = _moments(seen.array)
    for expected in (_moments(cutter.values[name]) for name in reversed(seen.candidates)):
        _, size, least, most = expected
        scales = np.array([size, size, most - least or size, most - least or size])
        if not np.isfinite(expected).all() or all(abs(actual - expected) <= _ASTRAY * scales):
            return False
    return True


def _moments(array: Array) -> Array:
    """Give the mean, root mean square, least and most, none of which depends on the layout."""
    values = cast(array, np.float32)
    with np.errstate(all="ignore"):
        moments = values.mean(), np.sqrt(np.square(values).mean()), values.min(), values.max()
    return np.array(moments, np.float64)
