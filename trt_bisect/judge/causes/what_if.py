"""Test a cause: put what it would do into the reference, and compare with the target."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from trt_bisect.judge.difference import distance
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.judge.values import Cause, ModelValues
from trt_bisect.tensors import Array, Tensors, is_float

_MOST_TRIED = 6
_CLOSER = 0.95


@dataclass(frozen=True)
class WhatIf:
    """Holds a possible cause, and what it would make of one tensor."""

    cause: Cause
    tensor: str
    outcomes: Sequence[Array]
    """What the target may hold in that tensor."""
    is_open: bool = False
    """Whether a NaN in them stands for any value."""
    spoils_rows: bool = False
    """Whether one outcome must hold all along the last axis."""


def first_explaining(
    candidates: Sequence[WhatIf], wrong: Tensors, bound: ErrorBound, values: ModelValues
) -> Cause | None:
    """Find the first cause that gives the target's result by itself, or else with all others."""
    alone = [[each] for each in candidates[:_MOST_TRIED]]
    groups = [*alone, candidates] if len(candidates) > 1 else alone
    return next((x[0].cause for x in groups if _plays_out(x, wrong, bound, values)), None)


def _plays_out(
    group: Sequence[WhatIf], wrong: Tensors, bound: ErrorBound, values: ModelValues
) -> bool:
    """Say whether each wrong element is right under one of the outcomes."""
    left = {name: bound.wrong_mask(name, array) for name, array in wrong.items()}
    for which in range(max(len(each.outcomes) for each in group)):
        replaced = {each.tensor: each.outcomes[which % len(each.outcomes)] for each in group}
        try:
            model, inputs = values.with_values(replaced)
            played = ErrorBound(
                values.reference, model, inputs, bound.precision, scales=bound.scales
            )
            for name in wrong if all(each.is_open for each in group) else ():
                result = played.expected[name]
                if is_float(result.dtype) and result.shape == left[name].shape:
                    left[name] &= ~np.isnan(result)
            if any(_may_help(bound, played, n, wrong[n], left[n]) for n in wrong):
                played.measure(wrong)
                for name, array in wrong.items():
                    mask = played.wrong_mask(name, array)
                    by_row = mask.ndim and any(each.spoils_rows for each in group)
                    left[name] &= mask.any(-1, keepdims=True) if by_row else mask
        except ReferenceFailed:
            continue
        if not any(mask.any() for mask in left.values()):
            return True
    return False


def _may_help(first: ErrorBound, played: ErrorBound, name: str, actual: Array, mask: Array) -> bool:
    """Say whether a cause may bring a wrong element closer to the target's result.

    Most causes change nothing, and judging each would take many noisy runs of the model.
    """
    if not first.expected[name].shape == played.expected[name].shape == actual.shape:
        return True
    before, after = (distance(each.expected[name], actual)[mask] for each in (first, played))
    return bool(((after < _CLOSER * before) | np.isinf(before)).any())
