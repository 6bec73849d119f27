"""Estimate the error that real rounding gives, which is far less than the bound allows."""

from collections.abc import Mapping, Sequence

from trt_bisect.judge.difference import distance, norm, relative
from trt_bisect.judge.error_bound import noise, partial_sums
from trt_bisect.judge.error_bound.draws import STRENGTH, Draws
from trt_bisect.tensors import Array, Tensors

PROPORTIONAL = 0.1
"""Up to this relative size, a tensor's moves are in proportion to the noise."""
_FEW_PLACES = 2
# For sums in FP16, each round is (places, times): a rough figure can rule out a large error.
_ROUNDS_OF_SUMS = ((_FEW_PLACES, 6.0), (partial_sums.PLACES, partial_sums.TIMES_TYPICAL))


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


def within_sums(draws: Draws, expected: Tensors, errors: Mapping[str, float]) -> dict[str, float]:
    """Keep the outputs whose norm of error sums in FP16 could give, each with the typical one."""
    typical: dict[str, float] = {}
    for places, times in _ROUNDS_OF_SUMS:
        typical = of_sums(draws, expected, list(errors), places)
        # The norm of a few elements varies more.
        most = {n: (times + 4 / expected[n].size ** 0.5) * typical[n] for n in errors}
        if not (errors := {name: x for name, x in errors.items() if x <= most[name]}):
            break
    return {name: typical[name] for name in errors}


def of_sums(
    draws: Draws, expected: Tensors, names: Sequence[str], places: int = _FEW_PLACES
) -> dict[str, float]:
    """Give the typical norm of each output's error with sums in FP16. By default it is rough."""
    orders = draws.typical_sums(names, places)
    return {
        name: max(_mean_gap(expected[name], [run[name] for run in runs]) for runs in orders)
        for name in names
    }


def _mean_gap(expected: Array, runs: Sequence[Array]) -> float:
    alike = (each for each in runs if each.shape == expected.shape)
    return float((sum(norm(distance(expected, x)) ** 2 for x in alike) / len(runs)) ** 0.5)
