"""Choose the outputs whose whole error sums in FP16 could give.

The bound for their elements alone would pass a node that is 1% off throughout.
"""

from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from trt_bisect.judge.difference import distance, norm
from trt_bisect.judge.error_bound import loss, partial_sums
from trt_bisect.judge.error_bound.draws import Draws, Sums
from trt_bisect.tensors import Array, Tensors

# A rough figure, from so few places, can rule out an error of so many times it.
_FEW_PLACES, _TIMES_ROUGH = 2, 6.0


class Plausible(NamedTuple):
    typical: float
    """The norm of the error that the roundings of the sums typically give."""
    left: loss.Remainder | None
    """The output without what its long sums have lost, if it has any."""


def plausible(
    draws: Draws, expected: Tensors, actual: Tensors, error_of: Callable[[str, Array], Array]
) -> dict[str, Plausible]:
    """Keep the outputs whose norm of error fits the sums that these draws have."""
    sizes = {name: norm(error_of(name, array)) for name, array in actual.items()}
    rough = _typical(draws, expected, actual, _FEW_PLACES)
    near = loss.within_reach(draws, actual, sizes, rough) if draws.sums is Sums.SCATTER else {}
    left = loss.after_any_loss(draws, expected, near)
    sizes |= {name: each.size for name, each in left.items()}

    def within(typical: dict[str, float], times: float) -> list[str]:
        # The norm of a few elements varies more.
        most = {n: (times + 4 / expected[n].size ** 0.5) * x for n, x in typical.items()}
        return [name for name in typical if sizes[name] <= most[name]]

    fine = _typical(draws, expected, within(rough, _TIMES_ROUGH), partial_sums.PLACES)
    return {n: Plausible(fine[n], left.get(n)) for n in within(fine, partial_sums.TIMES_TYPICAL)}


def _typical(
    draws: Draws, expected: Tensors, names: Collection[str], places: int
) -> dict[str, float]:
    """Give the typical norm of each output's error, in the worse order of summing."""
    known = draws.norms_of_sums.setdefault(places, {})
    if new := [name for name in names if name not in known]:
        orders = draws.typical_sums(new, places)
        for name in new:
            known[name] = max(_mean_gap(expected[name], [x[name] for x in runs]) for runs in orders)
    return {name: known[name] for name in names}


def _mean_gap(expected: Array, runs: Sequence[Array]) -> float:
    alike = (each for each in runs if each.shape == expected.shape)
    return float((sum(norm(distance(expected, x)) ** 2 for x in alike) / len(runs)) ** 0.5)
