"""Turn Ctrl-C into one KeyboardInterrupt, at a place from which a call can keep its result."""

import _thread
import contextlib
import math
import signal
import threading
import time
from collections.abc import Iterator
from types import FrameType

_REPEAT_SECONDS = 1.0
# A Condition takes and frees its lock in these Python methods, and each Event and Future has one.
# An exception there can leave the lock held for good, and the clean-up would then wait for it.
_LOCKING = ("__enter__", "__exit__", "_release_save", "_acquire_restore")


@contextlib.contextmanager
def handling_ctrl_c() -> Iterator[None]:
    """Handle Ctrl-C in the block, unless the program has its own handler.

    One that follows another within a second is taken for part of it.
    """
    last = -math.inf

    def interrupt(_: int, frame: FrameType | None) -> None:
        nonlocal last
        if frame and frame.f_globals is vars(threading) and frame.f_code.co_name in _LOCKING:
            # Press again from another thread, which runs only once this one has moved on.
            _thread.start_new_thread(_thread.interrupt_main, ())
        elif time.monotonic() - last > _REPEAT_SECONDS:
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
