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
from trt_bisect.judge.error_bound.spread import Estimate, storage_floor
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
    light_draws: Sequence[Tensors] = ()
    """If the model is a noisy copy, the controls of each draw for the tensors still in doubt."""

    def __call__(self, run: Callable[[Tensors], Tensors], sample: Tensors) -> Tensors:
        results = run(feeds := widened(sample))

        def by_formula(name: str, check: Check) -> Difference | bool:
            terms = map(results.__getitem__, check.outputs)
            return check.formula.passing(name, check.actual, *terms) or True

        def by_light_draws(name: str, check: Check) -> Difference | bool:
            expected, actual = results[name], cast(check.actual, np.float32)
            if not (storage := check.formula.storage) or expected.dtype != np.float32:
                return False
            if not expected.shape == actual.shape == drawn[name].shape:
                return False
            estimates.setdefault(name, Estimate(expected)).add(drawn[name], 1.0)
            floor, error = storage_floor(storage, expected), distance(expected, actual)
            trend = Trend.find(expected, actual, storage)
            return estimates[name].passing(name, actual, error, floor, trend)

        found, estimates = _each(by_formula, self.by_name), dict[str, Estimate]()
        for controls in self.light_draws:
            if left := {n: self.by_name[n] for n, x in found.items() if x is True}:
                drawn = run(feeds | controls)
                found |= _each(by_light_draws, left)
        passed = (each for each in found.values() if isinstance(each, Difference))
        return {x.tensor: np.array([getattr(x, name) for name in _FIGURES], float) for x in passed}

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


def _each(
    passing: Callable[[str, Check], Difference | bool], checks: Mapping[str, Check]
) -> dict[str, Difference | bool]:
    """Give each tensor's difference if it passes, or else whether a light draw might pass it."""
    with ThreadPoolExecutor(min(_MOST_THREADS, machine.cores())) as threads:
        return dict(zip(checks, threads.map(passing, checks, checks.values()), strict=True))
