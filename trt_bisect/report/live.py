"""One line of progress that goes when the work ends. A pipe or a log file gets none."""

import contextlib
import shutil
import sys
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any

from trt_bisect.trials.progress import Progress

_QUIET_SECONDS, _BETWEEN_SECONDS = 1.0, 0.25


@contextlib.contextmanager
def live_progress(is_wanted: bool) -> Iterator[Progress]:
    ipython = sys.modules.get("IPython")
    if is_wanted and hasattr(ipython and ipython.get_ipython(), "kernel"):
        line = _in_notebook()
    elif is_wanted and sys.stderr and sys.stderr.isatty():
        line = _in_terminal()
    else:
        yield Progress()
        return
    started = time.monotonic()
    due = started + _QUIET_SECONDS
    with line as write:

        def show(text: str) -> None:
            nonlocal due
            if (now := time.monotonic()) >= due:
                due = now + _BETWEEN_SECONDS
                write(f"{text}, {now - started:.0f} s")

        yield Progress(show)


@contextlib.contextmanager
def _in_notebook() -> Iterator[Callable[[str], None]]:
    """tqdm would need ipywidgets, which many kernels lack."""
    display = sys.modules["IPython.display"].display
    handle: Any = None

    def write(text: str) -> None:
        nonlocal handle
        if handle is None:
            handle = display({"text/plain": text}, raw=True, display_id=True)
        else:
            handle.update({"text/plain": text}, raw=True)

    try:
        yield write
    finally:
        if handle:
            write("")


@contextlib.contextmanager
def _in_terminal() -> Iterator[Callable[[str], None]]:
    from tqdm import tqdm

    class Line(tqdm):  # type: ignore[type-arg]
        monitor_interval = 0

    Line.set_lock(threading.RLock())  # Its own lock would fix multiprocessing's start method.
    # A container's terminal may give its size as 0, and tqdm would then show nothing.
    width, height = shutil.get_terminal_size()
    with Line(bar_format="{desc}", leave=False, ncols=width - 1, nrows=height) as line:
        yield line.set_description_str
