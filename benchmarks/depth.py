"""Count the builds of a whole call that wait for each other, on a planted fault.

Builds are held until nothing else can move, and then all end at once. That is how the call would
go if each build took the same long time, and the number of such rounds does not depend on timing.
"""

import contextlib
import threading
from unittest import mock

import trt_bisect as tb
from tests import targets
from tests.models import chain
from trt_bisect.trials import strands
from trt_bisect.trials.local import LocalWorker

# A job passes from one thread to another in far less, also on a busy machine.
QUIET_POLLS, POLL_SECONDS = 15, 0.01


class Rounds:
    """Holds each of the target's builds until the end of the round in which it began."""

    def __init__(self):
        self.sizes = []
        """How many builds each round had."""
        self._turns, self._changed = strands.current().turns, threading.Condition()
        self._busy = self._held = self._quiet = 0

    @contextlib.contextmanager
    def working(self):
        with self._changed:
            self._busy, self._quiet = self._busy + 1, 0
        try:
            yield
        finally:
            with self._changed:
                self._busy, self._quiet = self._busy - 1, 0

    def hold(self, is_unwanted):
        with self._changed:
            number, is_first, self._held = len(self.sizes), not self._held, self._held + 1
            while len(self.sizes) == number:
                self._changed.wait(POLL_SECONDS)
                if is_first:
                    self._quiet = 0 if self._busy or self._turns.holder else self._quiet + 1
                    if self._quiet == QUIET_POLLS or (is_unwanted() and self._turns.holder):
                        self.sizes.append(self._held)
                        self._held = self._quiet = 0
                        self._changed.notify_all()


def rounds_of(model, target, workers):
    """Give the report of a default call, and the number of builds in each of its rounds."""
    rounds, start, run = Rounds(), LocalWorker.start, LocalWorker.run

    def starting(*arguments):
        with rounds.working():
            return start(*arguments)

    def running(worker, job, timeout, is_unwanted, *, fresh):
        with rounds.working():
            is_target = "planted" in worker.start(is_unwanted, timeout).description
            outcome = run(worker, job, timeout, lambda: False, fresh=fresh)
        if is_target:
            rounds.hold(is_unwanted)
        return outcome

    with mock.patch.multiple(LocalWorker, start=starting, run=running):
        report = tb.bisect(model, target=target, workers=workers, cache=None, progress=False)
    return report, rounds.sizes


def depth(workers=8, first=5):
    """Count the rounds for a fault in the fusion of two nodes, in a chain of twelve."""
    target = targets.Compiled(targets.fused(f"T{first}", f"T{first + 1}"))
    report, sizes = rounds_of(chain(12), target, workers)
    assert report.culprit.name == f"T{first + 1}" and report.workaround
    return len(sizes)


if __name__ == "__main__":
    print(depth())
