"""How many cores and how much memory this process may use. A container may get only a part.

This runs on Python 3.6: see `portable`.
"""

import contextlib
import ctypes
import functools
import os
import sys
from pathlib import Path
from typing import Iterator, List

_CGROUP = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")


def cores() -> int:
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    with contextlib.suppress(OSError, ValueError):  # With no limit the quota is "max".
        quota, period = map(int, (_CGROUP / "cpu.max").read_text().split())
        count = min(count or 1, quota // period)
    return count or 1


def memory() -> int:
    """In bytes. Not what is free just now, so that two calls make the same choices."""
    return min([_installed_memory(), *_process_limits()])


@functools.lru_cache(maxsize=None)
def _installed_memory() -> int:
    size = _physical_memory()
    for file in _cgroup_limits():
        with contextlib.suppress(OSError, ValueError):  # With no limit it holds "max".
            size = min(size, int(file.read_text()))
    return size


def _physical_memory() -> int:
    """Ask the system itself, since another Python may have no psutil."""
    if sys.platform == "win32":
        status = (ctypes.c_uint64 * 8)(64)  # MEMORYSTATUSEX: its own size, and then the total.
        ctypes.WinDLL("kernel32").GlobalMemoryStatusEx(status)
        return int(status[1])
    return os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")


def _cgroup_limits() -> Iterator[Path]:
    """The files that may limit this process's group, or one above it, as Slurm and systemd do."""
    groups = {"": "/", "memory": "/"}  # By controller. Version 2 names none.
    with contextlib.suppress(OSError, ValueError):
        for line in _OWN_GROUPS.read_text().splitlines():
            _, controllers, path = line.split(":", 2)
            groups.update(dict.fromkeys(controllers.split(","), path))
    for controller, name in (("", "memory.max"), ("memory", "memory.limit_in_bytes")):
        group = Path(groups[controller].lstrip("/"))
        yield from (_CGROUP / controller / each / name for each in (group, *group.parents))


def _process_limits() -> List[int]:
    """List the limits that `ulimit -v` and `ulimit -d` have set."""
    if sys.platform == "win32":
        return []
    import resource

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return [each for each in limits if each != resource.RLIM_INFINITY]
