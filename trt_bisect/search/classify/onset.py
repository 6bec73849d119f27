"""Where a culprit only passes an error on, find the kernel in which that error begins."""

import contextlib
import itertools
from dataclasses import replace

import numpy as np

from trt_bisect.backends import kernels
from trt_bisect.graph import Graph
from trt_bisect.judge import ModelValues, ReferenceFailed
from trt_bisect.judge.evidence import Onset
from trt_bisect.search.fault import Fault
from trt_bisect.search.oracle import Request, unfused_in
from trt_bisect.search.subgraph import Cutter, TestCase
from trt_bisect.tensors import Array

_MOST_TRIED = 16


def with_onset(fault: Fault) -> Fault:
    if fault.neutral:
        fault = replace(fault, neutral=(with_onset(fault.neutral[0]), fault.neutral[1]))
    with contextlib.suppress(ReferenceFailed):
        return fault.knowing(onset=_find(fault)) if _is_worth_a_build(fault) else fault
    return fault


def _find(fault: Fault) -> Onset | None:
    """Find the first unfused tensor from which the reference gets the target's wrong outputs."""
    oracle, alone = fault.oracle, Cutter.of(fault.test_case, fault.cutter.reference)
    trial = oracle.trials.run(Request(fault.trial.subgraph, is_unfused=True))
    values, bound = alone.values, oracle.error_bound(fault.test_case)
    if bound.agrees(trial.actual):
        return None
    earlier = (x for x in unfused_in(alone, trial) if fault.blame.node not in x.kernel.nodes)
    for seen in itertools.islice(earlier, _MOST_TRIED):
        names = [name for name in seen.candidates if _leaves(alone.graph, name, seen.kernel)]
        # Right values in another order may be a layout that the next kernel should know of.
        at_best = ({name: _in_order(seen.array, values, name)} for name in names)
        if any(bound.agrees(values.run_with(each) or {}) for each in at_best):
            continue
        for name in names:
            given = values.with_values({name: seen.array.reshape(values[name].shape)})
            if oracle.error_bound(TestCase(*given, ())).agrees(trial.actual, quick=True):
                return Onset(name, seen.kernel)
    return None


def _leaves(graph: Graph, name: str, kernel: kernels.Kernel) -> bool:
    return any(graph.nodes[i].name not in kernel.nodes for i in graph.consumers.get(name, ()))


def _is_worth_a_build(fault: Fault) -> bool:
    can_see = fault.oracle.session.target.capabilities.shows_unfused
    is_open = fault.verdict == "wrong" and fault.evidence.marking.may_start_earlier
    others = (x for x in kernels.around(None, fault.trial.log) if fault.blame.node not in x.nodes)
    return can_see and is_open and fault.culprit is not None and any(others)


def _in_order(array: Array, values: ModelValues, name: str) -> Array:
    """Put an array's elements in the order that brings them closest to the named tensor's."""
    ranks = values[name].argsort(axis=None).argsort()
    return np.sort(array, axis=None)[ranks].reshape(values[name].shape)
