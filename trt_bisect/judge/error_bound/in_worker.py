"""Pass the target's tensors in the reference's worker, so that only a few numbers come back.

Moving a tensor between processes takes longer than computing it.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from trt_bisect import machine
from trt_bisect.judge.difference import Difference, distance
from trt_bisect.judge.error_bound.formula import Formula
from trt_bisect.judge.error_bound.spread import Spread, storage_floor
from trt_bisect.judge.error_bound.trend import Trend
from trt_bisect.tensors import Array, Tensors, cast, widened

_MOST_THREADS = 4  # More would only wait for Python's lock.
_FIGURES = ("unequal_elements", "largest_error", "relative_error", "allowance_used")


@dataclass(frozen=True)
class Check:
    """Holds one of the target's tensors, and how to pass it."""

    actual: Array
    formula: Formula
    outputs: Sequence[str]
    """The reference's outputs that hold its expected value, and then the formula's terms."""


@dataclass(frozen=True)
class Checks:
    """Runs a model in the worker, and gives the figures of each tensor that passes."""

    by_name: Mapping[str, Check]
    light_draw: Tensors | None = None
    """If the model is a noisy copy, the controls of a draw for the tensors still in doubt."""

    def __call__(self, run: Callable[[Tensors], Tensors], sample: Tensors) -> Tensors:
        results = run(feeds := widened(sample))

        def by_formula(name: str, check: Check) -> Difference | None:
            return check.formula.passing(
                name, check.actual, *map(results.__getitem__, check.outputs)
            )

        def by_light_draw(name: str, check: Check) -> Difference | None:
            expected, actual = results[name], cast(check.actual, np.float32)
            if not (storage := check.formula.storage) or expected.dtype != np.float32:
                return None
            if not expected.shape == actual.shape == drawn[name].shape:
                return None
            spread, trend = (
                Spread.estimated(expected, drawn[name]),
                Trend.find(expected, actual, storage),
            )
            floor, error = storage_floor(storage, expected), distance(expected, actual)
            return spread.passing(name, actual, error, floor, trend)

        found = _passed(by_formula, self.by_name)
        if self.light_draw and (left := {n: x for n, x in self.by_name.items() if n not in found}):
            drawn = run(feeds | self.light_draw)
            found |= _passed(by_light_draw, left)
        return found

    def differences(self, reply: Tensors) -> dict[str, Difference]:
        """Read what the worker has sent back."""
        found = {}
        for name, (unequal, largest, relative, used) in reply.items():
            found[name] = Difference(
                name,
                shape := self.by_name[name].actual.shape,
                shape,
                is_wrong=False,
                unequal_elements=int(unequal),
                largest_error=float(largest),
                relative_error=float(relative),
                allowance_used=float(used),
            )
        return found


def _passed(
    passing: Callable[[str, Check], Difference | None], checks: Mapping[str, Check]
) -> Tensors:
    with ThreadPoolExecutor(min(_MOST_THREADS, machine.cores())) as threads:
        found = filter(None, threads.map(passing, checks, checks.values()))
        return {x.tensor: np.array([getattr(x, name) for name in _FIGURES], float) for x in found}
