"""Take a quick second Ctrl-C for part of the first, so that it does not lose the best result."""

import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator

_REPEAT_SECONDS = 1.0


@contextlib.contextmanager
def ignoring_repeats() -> Iterator[None]:
    """Ignore Ctrl-C for a second after each that counts, unless the program has its own handler."""
    last = -math.inf

    def interrupt(*_: object) -> None:
        nonlocal last
        if time.monotonic() - last > _REPEAT_SECONDS:
            last = time.monotonic()
            raise KeyboardInterrupt

    is_main = threading.current_thread() is threading.main_thread()
    if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
        yield
        return
    try:
        signal.signal(signal.SIGINT, interrupt)
        yield
    finally:
        signal.signal(signal.SIGINT, signal.default_int_handler)
