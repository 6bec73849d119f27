"""Estimate the error that real rounding gives, which is far less than the bound allows."""

from collections.abc import Mapping

from trt_bisect.judge.difference import distance, norm, relative
from trt_bisect.judge.error_bound import noise
from trt_bisect.judge.error_bound.draws import STRENGTH, Draws
from trt_bisect.tensors import Tensors

PROPORTIONAL = 0.1
"""Up to this relative size, a tensor's moves are in proportion to the noise."""


def of_rounding(
    draws: Draws, expected: Tensors, moves: Mapping[str, float], by_sums: Mapping[str, float]
) -> dict[str, tuple[float, float]]:
    """Give each output's likely relative error, if kernels round and if they truncate.

    `moves` are the relative ones of the draws so far, which may save further runs. `by_sums` has
    the typical norm of the error for the outputs that only sums in FP16 explain.
    """
    noisy = draws.outline
    if noisy.is_exact:
        return dict.fromkeys(expected, (0.0, 0.0))
    are_small = len(moves) == len(expected) and max(moves.values(), default=0) <= PROPORTIONAL
    if are_small and noisy.is_smooth and not noisy.truncates and not by_sums:
        return {name: (x * noise.REALISTIC / STRENGTH,) * 2 for name, x in moves.items()}
    return {
        name: (min(errors), max(*errors, by_sums.get(name, 0.0) / (norm(value) or 1.0)))
        for name, value in expected.items()
        if all(run[name].shape == value.shape for run in draws.typical)
        if (errors := [relative(distance(value, run[name]), value) for run in draws.typical])
    }
