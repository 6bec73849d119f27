"""The user's limit on the effort of one call."""

import contextlib
import math
import time
from collections.abc import Iterator
from numbers import Integral, Real

from trt_bisect.errors import BisectError


class BudgetSpent(Exception):
    """Reports that the search must stop.

    The message goes on from "The search", and names the limit.
    """


class MachineFault(BudgetSpent):
    """Reports a fault of the machine that stops the search.

    Trying again did not help, so nothing more can be learnt on this machine for now.
    """


class Budget:
    """Limits seconds and builds. The clock starts when it is made."""

    def __init__(self, seconds: float | None = None, builds: int | None = None) -> None:
        check_seconds("max_seconds", seconds)
        if builds is not None and not (isinstance(builds, Integral) and int(builds) > 0):
            raise BisectError(f"max_builds is {builds!r}. Give a positive whole number, or None.")
        self._seconds, self._builds = seconds, builds
        self.deadline = None if seconds is None else time.monotonic() + seconds

    @property
    def counts_builds(self) -> bool:
        return self._builds is not None

    @property
    def most_builds(self) -> float:
        return math.inf if self._builds is None else self._builds

    def check(self, builds: int = 0) -> None:
        """Raise if the time is up, or if this many builds in all would be too many."""
        if self._builds is not None and builds > self._builds:
            raise BudgetSpent(f"reached max_builds={self._builds}")
        if self.deadline is not None and time.monotonic() >= self.deadline:
            raise BudgetSpent(f"reached max_seconds={self._seconds:g}")

    @contextlib.contextmanager
    def without_deadline(self) -> Iterator[None]:
        """Lift the limit on time while the block runs."""
        deadline, self.deadline = self.deadline, None
        try:
            yield
        finally:
            self.deadline = deadline

    def time_only(self) -> "Budget":
        """Give the budget for the reference, whose builds are not counted."""
        budget = Budget(self._seconds)
        budget.deadline = self.deadline
        return budget


def check_seconds(name: str, value: float | None) -> None:
    if value is not None and not (isinstance(value, Real) and float(value) > 0):
        raise BisectError(f"{name} is {value!r}. Give a positive number of seconds, or None.")
