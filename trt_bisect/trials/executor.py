"""A worker behind the user's executor, such as a Dask client.

The executor's own process only relays the job to a local worker, so a crash of the target is
still a result, and the executor never retries it as if a machine had been lost.
"""

import logging
import math
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, Protocol

from trt_bisect.backends.base import Capabilities, Job
from trt_bisect.errors import BisectError
from trt_bisect.trials.budget import MachineFault
from trt_bisect.trials.jobs import longest
from trt_bisect.trials.local import LocalWorker
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.waiting import POLL_SECONDS, Abandoned, abandonable, start_limit

logger = logging.getLogger(__name__)

_ATTEMPTS = 3
# Nothing tells the far side that a call has ended, and a worker holds GPU memory.
_IDLE_SECONDS = 20.0
# The far side gives up on its own, this long after the call has run out of time.
_GRACE_SECONDS = 1.0


class Executor(Protocol):
    def submit(self, function: Any, /, *arguments: Any) -> Any:
        """Schedule a call, and give a future with `done`, `result` and `cancel`."""


class Cluster:
    """Holds the executor, and the state that one call's workers share."""

    def __init__(self, executor: Executor, backend: bytes, deadline: float | None) -> None:
        self.executor, self.backend, self.deadline = executor, backend, deadline
        self.answered, self.patience = time.monotonic(), 0.0
        """When it last finished a request, and the longest that any of them may rightly take."""
        self.renew()

    def renew(self) -> None:
        """Begin a new generation. A worker on the far side is replaced when it meets one."""
        self.generation = uuid.uuid4().hex


class ExecutorWorker:
    def __init__(self, cluster: Cluster, number: int) -> None:
        self._cluster, self._number = cluster, number
        self._capabilities: Capabilities | None = None

    def start(self, is_unwanted: Callable[[], bool], timeout: float | None) -> Capabilities:
        if self._capabilities is None:
            self._capabilities, _ = self._ask(None, timeout, is_unwanted, fresh=False)
        return self._capabilities

    def run(
        self, job: Job, timeout: float | None, is_unwanted: Callable[[], bool], *, fresh: bool
    ) -> Outcome:
        first = self.start(is_unwanted, timeout)
        capabilities, outcome = self._ask(job, timeout, is_unwanted, fresh=fresh)
        if not capabilities.is_like(first):
            raise BisectError(
                f"The executor has both {first.description} and {capabilities.description}, or "
                "two drivers. Give it only machines that are alike."
            )
        assert outcome
        return outcome

    def stop(self) -> None:
        """Do nothing. The executor picks the process for each job, so none is this one's to end."""

    def _ask(
        self,
        job: Job | None,
        timeout: float | None,
        is_unwanted: Callable[[], bool],
        *,
        fresh: bool,
    ) -> tuple[Capabilities, Outcome | None]:
        for _ in range(_ATTEMPTS):
            request = _Request(self._cluster, self._number, job, timeout, fresh=fresh)
            try:
                answer: tuple[Capabilities, Outcome | None] = self._wait(request, is_unwanted)
                return answer
            except (Abandoned, BisectError, MachineFault):
                raise
            except Exception as error:  # Each executor has its own for a lost machine.
                logger.info("The executor lost a job: %r", error)
                reason = repr(error)
        raise BisectError(
            f"The executor failed {_ATTEMPTS} times: {reason}. Check that it is running, and that "
            "its workers have this version of trt_bisect."
        )

    def _wait(self, request: "_Request", is_unwanted: Callable[[], bool]) -> Any:
        """Wait for the answer. It may queue behind our other requests, so theirs count too."""
        cluster, asked, timeout = self._cluster, time.monotonic(), request.timeout
        work = longest(request.job, timeout) if request.job and timeout else 0
        cluster.patience = max(cluster.patience, start_limit(timeout) + work + _GRACE_SECONDS)

        def is_stalled() -> bool:
            return time.monotonic() > max(asked, cluster.answered) + cluster.patience

        try:
            # Any of an executor's methods may block while its scheduler is away.
            answer = abandonable(
                lambda: _submit(cluster.executor, request), lambda: is_unwanted() or is_stalled()
            )
        except Abandoned:
            request.is_withdrawn = True
            if is_unwanted():
                raise
            raise MachineFault(
                f"had no answer from the executor for {cluster.patience:g} s, which is all that "
                f"timeout={timeout} allows"
            ) from None
        cluster.answered = time.monotonic()
        return answer


def _submit(executor: Executor, request: "_Request") -> Any:
    # Dask runs equal calls only once, but a repeat must be another build.
    future = executor.submit(_serve, request, uuid.uuid4().hex)
    while not future.done():
        if request.is_withdrawn:  # A job that has begun sees this only in an executor of threads.
            future.cancel()
            raise Abandoned
        time.sleep(POLL_SECONDS)
    return future.result()


class _Request:
    """Carries a job to the executor.

    It is not a dataclass, which Dask would take apart to look for futures.
    """

    def __init__(
        self, cluster: Cluster, number: int, job: Job | None, timeout: float | None, *, fresh: bool
    ) -> None:
        self.backend, self.generation, self.number = cluster.backend, cluster.generation, number
        self.job, self.timeout, self.fresh = job, timeout, fresh
        self.seconds_left = cluster.deadline - time.monotonic() if cluster.deadline else math.inf
        self.is_withdrawn = False


class _Warm(threading.local):
    """Keeps the last worker of each of the executor's threads for a while."""

    generation: str | None = None
    worker: LocalWorker
    timer: threading.Timer


_warm = _Warm()


def _serve(request: _Request, _: str) -> tuple[Capabilities, Outcome | None]:
    deadline = time.monotonic() + request.seconds_left + _GRACE_SECONDS

    def is_unwanted() -> bool:
        return request.is_withdrawn or time.monotonic() > deadline

    if _warm.generation:
        _warm.timer.cancel()
        _warm.timer.join()
    if _warm.generation != request.generation:
        if _warm.generation:
            _warm.worker.stop()
        _warm.generation = request.generation
        _warm.worker = LocalWorker(request.backend, request.number)
    worker, job = _warm.worker, request.job
    try:
        capabilities = worker.start(is_unwanted, request.timeout)
        if job is None:
            return capabilities, None
        return capabilities, worker.run(job, request.timeout, is_unwanted, fresh=request.fresh)
    finally:
        _warm.timer = threading.Timer(_IDLE_SECONDS, worker.stop)
        _warm.timer.daemon = True
        _warm.timer.start()
