"""Read from the library's log what a call built, and how long its later steps took."""

import contextlib
import logging
import time
from collections import Counter


class Seen(logging.Handler):
    def __init__(self):
        super().__init__()
        self.sizes = []
        """The number of nodes in each of the target's builds."""
        self.steps = Counter()
        self.started, self.first = time.perf_counter(), None
        """Seconds, builds and nodes built up to the first confirmed reproducer, and its size."""

    @property
    def nodes(self):
        return sum(self.sizes)

    def emit(self, record):
        if record.name.endswith("pool") and record.levelno == logging.DEBUG:
            description, nodes, *_ = record.args
            if description.startswith(("TensorRT", "the function")):
                self.sizes.append(nodes)
        elif record.msg.startswith("Confirmed"):
            so_far = (time.perf_counter() - self.started, len(self.sizes), self.nodes)
            self.first = self.first or (*so_far, *record.args)
        elif record.name.endswith("findings") and record.levelno == logging.INFO:
            step, seconds = record.args
            self.steps[step] += seconds


@contextlib.contextmanager
def watching():
    seen, log = Seen(), logging.getLogger("trt_bisect")
    level = log.level
    log.addHandler(seen)
    log.setLevel(logging.DEBUG)
    try:
        yield seen
    finally:
        log.removeHandler(seen)
        log.setLevel(level)
