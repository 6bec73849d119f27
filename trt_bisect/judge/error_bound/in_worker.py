"""Pass the target's tensors in the reference's worker, so that only a few numbers come back.

Moving a tensor between processes takes longer than computing it.
"""

from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np

from trt_bisect import machine
from trt_bisect.judge.difference import Difference, distance
from trt_bisect.judge.error_bound.estimate import Estimate, Unpassed
from trt_bisect.judge.error_bound.formula import Formula
from trt_bisect.judge.error_bound.spread import storage_floor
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

        def by_formula(name: str, check: Check) -> Difference | Unpassed:
            terms = map(results.__getitem__, check.outputs)
            return check.formula.passing(name, check.actual, *terms) or Unpassed.NEEDS_A_LIGHT_DRAW

        def by_light_draws(name: str, check: Check) -> Difference | Unpassed:
            expected, actual = results[name], cast(check.actual, np.float32)
            if not (storage := check.formula.storage) or expected.dtype != np.float32:
                return Unpassed.NEEDS_FULL_DRAWS
            if not expected.shape == actual.shape == drawn[name].shape:
                return Unpassed.NEEDS_FULL_DRAWS
            estimates.setdefault(name, Estimate(expected)).add(drawn[name], 1.0)
            floor, error = storage_floor(storage, expected), distance(expected, actual)
            trend = Trend.find(expected, actual, storage)
            return estimates[name].judge(name, actual, error, floor, trend)

        found, estimates = _each(by_formula, self.by_name), dict[str, Estimate]()
        for controls in self.light_draws:
            names = (name for name, x in found.items() if x is Unpassed.NEEDS_A_LIGHT_DRAW)
            if left := {name: self.by_name[name] for name in names}:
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
    judge: Callable[[str, Check], Difference | Unpassed], checks: Mapping[str, Check]
) -> dict[str, Difference | Unpassed]:
    """Judge the tensors side by side."""
    with ThreadPoolExecutor(min(_MOST_THREADS, machine.cores())) as threads:
        return dict(zip(checks, threads.map(judge, checks, checks.values()), strict=True))
