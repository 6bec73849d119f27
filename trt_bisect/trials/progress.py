"""Where a search stands, for whatever shows it."""

import logging
from collections.abc import Callable

logger = logging.getLogger(__name__)


class Progress:
    def __init__(self, show: Callable[[str], None] | None = None) -> None:
        self._show, self._phase = show, "Starting"
        self.count_builds: Callable[[], int] | None = None
        self.nodes: int | None = None
        """How many the fault has been narrowed to."""

    def enter(self, phase: str) -> None:
        if phase != self._phase:
            logger.info("%s", phase)
        self._phase = phase
        self.tick()

    def tick(self) -> None:
        """Called many times a second while the search waits."""
        if self._show:
            left = "" if self.nodes is None else f", nodes left {self.nodes}"
            builds = f": builds {self.count_builds()}" if self.count_builds else ""
            self._show(f"{self._phase}{builds}{left}")
