"""What a search has cost, for benchmarks and tests."""

import contextlib
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import NamedTuple


class Confirmed(NamedTuple):
    """The moment at which a fault had a confirmed test case."""

    clock: float
    """By `time.perf_counter`."""
    builds: int
    nodes: int


@dataclass
class Counts:
    sizes: list[int] = field(default_factory=list)
    """The number of nodes in each build that was started."""
    builds: Counter[str] = field(default_factory=Counter)
    """By reduction pass, the builds that it asked for."""
    gains: Counter[str] = field(default_factory=Counter)
    """By reduction pass, the candidates that were kept."""
    seconds: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))
    """By step, for those that follow the last confirmed fault."""
    confirmed: list[Confirmed] = field(default_factory=list)
    remedied: Confirmed | None = None
    waited: float = 0.0
    """Seconds for which the search waited for a build."""
    kept: int = 0
    """How often a Reducer has taken another test case."""

    @contextlib.contextmanager
    def counting(self, name: str, builds: Callable[[], int]) -> Iterator[None]:
        """Credit a pass with what happens inside, also if the search is stopped there."""
        built, kept = builds(), self.kept
        try:
            yield
        finally:
            self.builds[name] += builds() - built
            self.gains[name] += self.kept - kept

    def confirm(self, nodes: int) -> None:
        self.confirmed.append(Confirmed(time.perf_counter(), len(self.sizes), nodes))
