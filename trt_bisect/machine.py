"""How many cores and how much memory this process may use. A container may get only a part.

This runs on Python 3.6: see `portable`.
"""

import contextlib
import functools
import os
from pathlib import Path
from typing import Iterator

_CGROUP = Path("/sys/fs/cgroup")
_OWN_GROUPS = Path("/proc/self/cgroup")
_ASSUMED_MEMORY = 8 * 2**30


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
    size = _ASSUMED_MEMORY
    with contextlib.suppress(AttributeError, OSError, ValueError):
        size = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    for file in _cgroup_limits():
        with contextlib.suppress(OSError, ValueError):  # With no limit it holds "max".
            size = min(size, int(file.read_text()))
    return size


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


def _process_limits() -> Iterator[int]:
    """Yield the limits that `ulimit -v` and `ulimit -d` have set."""
    with contextlib.suppress(ImportError):
        import resource

        for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA):
            limit = resource.getrlimit(kind)[0]
            if limit != resource.RLIM_INFINITY:
                yield limit
