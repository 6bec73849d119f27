"""Take out of an error what long sums in FP16 have lost, which can be predicted.

A kernel loses what the emulated sum does, or a part of that if it splits the sum or works in
tiles. Taken for noise, the loss would excuse any fault of its size, in any direction.
"""

import math
from collections.abc import Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from trt_bisect.judge.difference import norm
from trt_bisect.judge.error_bound.draws import Draws
from trt_bisect.judge.error_bound.light import furthest_moves
from trt_bisect.tensors import Array, Tensors, cast
from trt_bisect.trials.strands import aside

# How far a kernel's loss may be from a part of the predicted one, as a share of that. Tiles were
# seen to reach 0.2. Of several sums, some may lose all and the others nothing.
_LEEWAY_OF_ONE_SUM, _LEEWAY_OF_SEVERAL = 0.25, 0.5


class Remainder(NamedTuple):
    """Holds what is left to judge of one of the target's tensors."""

    restored: Array
    """The tensor without the part of the predicted loss that fits its error best."""
    trimmed: Array
    """The same, with each element's error lessened by its leeway."""
    size: float
    """The norm of the restored tensor's error, beyond the leeway of the whole."""
    excused: Array
    """How much further each element may be off because of the loss."""


def remainders(
    draws: Draws, expected: Tensors, actual: Tensors, at_once: Sequence[int]
) -> dict[str, Remainder]:
    """Give each output's smallest remainder, for kernels that add so many terms at once.

    It is empty for a model with no long sum.
    """
    found: dict[str, Remainder] = {}
    for lossy in (draws.lossy(terms, actual) for terms in at_once if actual):
        share = _LEEWAY_OF_ONE_SUM if len(draws.outline.running_sums) == 1 else _LEEWAY_OF_SEVERAL
        for name in (n for n, x in actual.items() if n in lossy and lossy[n].shape == x.shape):
            work = partial(_remainder, expected[name], actual[name], lossy[name], share)
            each = aside(work, actual[name].nbytes)
            found[name] = min(found.get(name, each), each, key=lambda x: x.size)
    return found


def _remainder(expected: Array, actual: Array, lossy: Array, share: float) -> Remainder:
    with np.errstate(all="ignore"):
        moves = (cast(each, np.float32) - expected for each in (lossy, actual))
        loss, error = (np.where(np.isfinite(each), each, 0) for each in moves)
    whole, leeway = norm(loss), share * furthest_moves(np.abs(loss))
    fit = np.einsum("i,i", loss.ravel(), error.ravel(), dtype=np.float64) / (whole**2 or 1.0)
    lost = float(np.clip(fit, 0, 1)) * loss
    left, restored = error - lost, actual - lost
    size = math.sqrt(max(0, norm(left) ** 2 - (share * whole) ** 2))
    return Remainder(restored, restored - left.clip(-leeway, leeway), size, abs(lost) + leeway)
