"""Measure a warmed-up latency, the same way for every runtime."""

import statistics
import time
from typing import (
    Callable,
    List,
    Optional,
    TypeVar,
    Union,
)

_Result = TypeVar("_Result")

# True is for the median. "fastest" is for the run that other work on the GPU disturbs least.
Timed = Union[bool, str]

_WARM_UPS, _FEWEST_RUNS = 3, 3
# The most runs, and the seconds that are enough.
_FOR_MEDIAN, _FOR_FASTEST = (50, 0.05), (500, 0.1)


class Stopwatch:
    def __init__(self, enabled: Timed) -> None:
        self.enabled = enabled
        self.seconds: Optional[float] = None

    def __call__(self, work: Callable[[], _Result]) -> _Result:
        """Call `work`, many times if enabled. It must not return before the device is done."""
        result = work()
        if self.enabled:
            for _ in range(_WARM_UPS - 1):
                work()
            times: List[float] = []
            is_median = self.enabled is True
            most, enough = _FOR_MEDIAN if is_median else _FOR_FASTEST
            while len(times) < (most if sum(times) < enough else _FEWEST_RUNS):
                started = time.perf_counter()
                work()
                times.append(time.perf_counter() - started)
            self.seconds = statistics.median(times) if is_median else min(times)
        return result
