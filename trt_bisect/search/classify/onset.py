"""Where a culprit only passes an error on, find the kernel in which that error begins."""

import contextlib
import itertools

import numpy as np

from trt_bisect.backends import kernels
from trt_bisect.judge import ModelValues, ReferenceFailed
from trt_bisect.judge.evidence import Onset
from trt_bisect.search.fault import Fault
from trt_bisect.search.oracle import Request, unfused_in
from trt_bisect.search.subgraph import Cutter, TestCase
from trt_bisect.tensors import Array

_MOST_TRIED = 16


def find_onset(fault: Fault) -> Onset | None:
    """The first unfused tensor from which the reference computes the target's wrong outputs."""
    if not _is_worth_a_build(fault):
        return None
    oracle, alone = fault.oracle, Cutter.of(fault.test_case, fault.cutter.reference)
    trial = oracle.trials.run(Request(fault.trial.subgraph, is_unfused=True))
    values, bound = alone.values, oracle.error_bound(fault.test_case)
    earlier = (x for x in unfused_in(alone, trial) if fault.blame.node not in x.kernel.nodes)
    guesses = ((each, name) for each in earlier for name in each.candidates)
    with contextlib.suppress(ReferenceFailed):
        if bound.agrees(trial.actual):
            return None
        for seen, name in itertools.islice(guesses, _MOST_TRIED):
            # Right values in another order may be a layout that the next kernel should know of.
            if bound.agrees(values.run_with({name: _in_order(seen.array, values, name)}) or {}):
                continue
            given = values.with_values({name: seen.array.reshape(values[name].shape)})
            if oracle.error_bound(TestCase(*given, ())).agrees(trial.actual, quick=True):
                return Onset(name, seen.kernel)
    return None


def _is_worth_a_build(fault: Fault) -> bool:
    can_see = fault.oracle.session.target.capabilities.shows_unfused
    is_open = fault.verdict == "wrong" and fault.evidence.marking.may_start_earlier
    others = (x for x in kernels.around(None, fault.trial.log) if fault.blame.node not in x.nodes)
    return can_see and is_open and fault.culprit is not None and any(others)


def _in_order(array: Array, values: ModelValues, name: str) -> Array:
    """Its elements, in the order that brings them closest to that tensor's."""
    ranks = values[name].argsort(axis=None).argsort()
    return np.sort(array, axis=None)[ranks].reshape(values[name].shape)
