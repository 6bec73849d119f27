"""Keep this machine's workers from one search for the next, since each takes a while to start."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from functools import partial

from trt_bisect.trials.local import LocalWorker
from trt_bisect.trials.pool import Pool

# One pool for each class of backend, with its pickle. Workers hold GPU memory, so those with other
# settings must not idle beside a search.
_kept: ContextVar[dict[type, tuple[bytes, Pool]]] = ContextVar("kept")


@contextlib.contextmanager
def sharing_workers() -> Iterator[None]:
    """Let each search in the block begin with the workers of the one before."""
    token = _kept.set({})
    try:
        yield
    finally:
        end_kept_workers()
        _kept.reset(token)


def end_kept_workers() -> None:
    """Make the next search start its own workers."""
    kept = _kept.get({})
    while kept:
        _, (_, pool) = kept.popitem()
        pool.close()


@contextlib.contextmanager
def local_pool(kind: type, backend: bytes, timeout: float | None, width: int) -> Iterator[Pool]:
    """Yield a pool for a pickled backend. While workers are shared, `width` of them outlast it."""
    kept = _kept.get(None)
    earlier, pool = (kept or {}).pop(kind, (None, None))
    if pool and earlier != backend:
        pool.close()
    if not pool or earlier != backend:
        pool = Pool(partial(LocalWorker, backend), timeout)
    pool.timeout = timeout
    try:
        yield pool
        if kept is not None and kind not in kept and pool.reset(keep=width):
            kept[kind], pool = (backend, pool), None
    finally:
        if pool:
            pool.close()
