"""Measure a warmed-up latency, the same way for every runtime."""

import statistics
import time
from collections.abc import Callable
from typing import TypeVar

_Result = TypeVar("_Result")

_WARM_UPS, _FEWEST_RUNS, _MOST_RUNS = 3, 3, 50
_ENOUGH_SECONDS = 0.05


class Stopwatch:
    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self.seconds: float | None = None
        """The median."""

    def __call__(self, work: Callable[[], _Result]) -> _Result:
        """Call `work`, many times if enabled. It must not return before the device is done."""
        result = work()
        if self._enabled:
            for _ in range(_WARM_UPS - 1):
                work()
            times: list[float] = []
            while len(times) < (_MOST_RUNS if sum(times) < _ENOUGH_SECONDS else _FEWEST_RUNS):
                started = time.perf_counter()
                work()
                times.append(time.perf_counter() - started)
            self.seconds = statistics.median(times)
        return result
