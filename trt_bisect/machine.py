"""How many cores and how much memory this process may use. A container may get only a part.

This runs on Python 3.6: see `portable`.
"""

import contextlib
import functools
import os
from pathlib import Path

_CGROUP = Path("/sys/fs/cgroup")
_ASSUMED_MEMORY = 8 * 2**30


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # With no limit the quota is "max".
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        count = min(count or 1, quota // period)
    return count or 1


@functools.lru_cache(maxsize=None)
def memory() -> int:
    """In bytes. Not what is free just now, so that two calls make the same choices."""
    size = _ASSUMED_MEMORY
    with contextlib.suppress(AttributeError, OSError, ValueError):
        size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    with contextlib.suppress(OSError, ValueError):
        size = min(size, int((_CGROUP / "memory.max").read_text()))
    return size
