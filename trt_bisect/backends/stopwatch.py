"""Measure a warmed-up latency, the same way for every runtime."""

import statistics
import time
from collections.abc import Callable
from typing import Literal, TypeAlias, TypeVar

_Result = TypeVar("_Result")

# True is for the median. The fastest run is the one that other work on the GPU disturbs least.
Timed: TypeAlias = bool | Literal["fastest"]

_WARM_UPS, _FEWEST_RUNS = 3, 3
# The most runs, and the seconds that are enough.
_FOR_MEDIAN, _FOR_FASTEST = (50, 0.05), (500, 0.1)


class Stopwatch:
    def __init__(self, enabled: Timed) -> None:
        self._enabled = enabled
        self.seconds: float | None = None

    def __call__(self, work: Callable[[], _Result]) -> _Result:
        """Call `work`, many times if enabled. It must not return before the device is done."""
        result = work()
        if self._enabled:
            for _ in range(_WARM_UPS - 1):
                work()
            times: list[float] = []
            is_median = self._enabled is True
            most, enough = _FOR_MEDIAN if is_median else _FOR_FASTEST
            while len(times) < (most if sum(times) < enough else _FEWEST_RUNS):
                started = time.perf_counter()
                work()
                times.append(time.perf_counter() - started)
            self.seconds = statistics.median(times) if is_median else min(times)
        return result
