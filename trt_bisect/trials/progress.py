"""Where a search stands, for whatever shows it."""

import contextlib
import logging
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

from trt_bisect.trials import strands

logger = logging.getLogger(__name__)


@dataclass(eq=False)
class Count:
    """Says how much of one long step is done."""

    unit: str
    total: int
    done: int = 0
    strand: strands.Strand = field(default_factory=strands.current)


class Progress:
    def __init__(self, show: Callable[[str], None] | None = None) -> None:
        self._show, self._phase = show, "Starting"
        self.count_builds: Callable[[], int] | None = None
        self.has_remedy: Callable[[], object] = lambda: False
        self.nodes: int | None = None
        """How many the fault has been narrowed to."""
        self._counts: list[Count] = []

    def enter(self, phase: str) -> None:
        """Show a new phase, unless it is that of a step which may not be needed."""
        if strands.current().doubt():
            return
        if phase != self._phase:
            logger.info("%s", phase)
        self._phase = phase
        self.tick()

    def narrow(self, nodes: int) -> None:
        """Show how many nodes are left, on the same terms."""
        if not strands.current().doubt():
            self.nodes = nodes

    @contextlib.contextmanager
    def counting(self, unit: str, total: int) -> Iterator[Count]:
        """Show how much of a step is left while it runs, unless an earlier step is shown."""
        self._counts.append(count := Count(unit, total))
        try:
            yield count
        finally:
            self._counts.remove(count)

    def tick(self) -> None:
        """Show where the search stands. It is called many times a second during a wait."""
        if self._show:
            left = "" if self.nodes is None else f", nodes left {self.nodes}"
            builds = f": builds {self.count_builds()}" if self.count_builds else ""
            ready = ", a working model is ready" if self.has_remedy() else ""
            self._show(f"{self._phase}{self._rest_of_step()}{builds}{left}{ready}")

    def _rest_of_step(self) -> str:
        count = next((each for each in self._counts if not each.strand.doubt()), None)
        return f" ({count.total - count.done} of {count.total} {count.unit} left)" if count else ""
