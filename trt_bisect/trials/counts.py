"""What a search has cost, for benchmarks and tests."""

import time
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from trt_bisect.trials.outcome import Failure


class Confirmed(NamedTuple):
    """Records when a fault had a confirmed test case, or a model a proven remedy."""

    clock: float
    """By `time.perf_counter`."""
    builds: int
    nodes: int


@dataclass
class Counts:
    sizes: list[int] = field(default_factory=list)
    """The number of nodes in each build that was started."""
    builds: Counter[str] = field(default_factory=Counter)
    """By reduction pass, the candidates that were tried."""
    gains: Counter[str] = field(default_factory=Counter)
    """By reduction pass, the candidates that were kept."""
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By step, for those that follow the last confirmed fault."""
    confirmed: list[Confirmed] = field(default_factory=list)
    remedied: Confirmed | None = None
    of_first_build: tuple[Failure | None, ...] = ()
    """How the untouched model's build and run ended, once it has."""
    waited: float = 0.0
    """Seconds that steps have waited for builds, summed over those that ran side by side."""

    def confirm(self, nodes: int) -> None:
        self.confirmed.append(self._now(nodes))

    def remedy(self) -> None:
        self.remedied = self.remedied or self._now(0)

    def _now(self, nodes: int) -> Confirmed:
        return Confirmed(time.perf_counter(), len(self.sizes), nodes)
