"""A worker behind the user's executor, such as a Dask client.

The executor's own process only relays the job to a local worker, so a crash of the target is
still a result, and the executor never retries it as if a machine had been lost.
"""

import logging
import threading
import time
import uuid
from collections.abc import Callable
from typing import Any, Protocol

from trt_bisect.backends.base import Capabilities, Job
from trt_bisect.errors import BisectError
from trt_bisect.trials.local import LocalWorker
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.process import POLL_SECONDS, Abandoned

logger = logging.getLogger(__name__)

_ATTEMPTS = 3
# Nothing tells the far side that a call has ended, and a worker holds GPU memory.
_IDLE_SECONDS = 20.0


class Executor(Protocol):
    def submit(self, function: Any, /, *arguments: Any) -> Any:
        """Returns a future with `done`, `result` and `cancel`."""


class RemoteWorker:
    def __init__(self, executor: Executor, backend: bytes, number: int) -> None:
        self._executor, self._backend, self._number = executor, backend, number
        self._capabilities: Capabilities | None = None
        self._wants_fresh = False

    def start(self, is_unwanted: Callable[[], bool]) -> Capabilities:
        if self._capabilities is None:
            self._capabilities, _ = self._ask(None, None, is_unwanted)
        return self._capabilities

    def run(self, job: Job, timeout: float | None, is_unwanted: Callable[[], bool]) -> Outcome:
        first = self.start(is_unwanted)
        capabilities, outcome = self._ask(job, timeout, is_unwanted)
        self._wants_fresh = False
        if not capabilities.is_like(first):
            raise BisectError(
                f"The executor has both {first.description} and {capabilities.description}, or "
                "two drivers. Give it only machines that are alike."
            )
        assert outcome
        return outcome

    def stop(self) -> None:
        self._wants_fresh = True

    def _ask(
        self, job: Job | None, timeout: float | None, is_unwanted: Callable[[], bool]
    ) -> tuple[Capabilities, Outcome | None]:
        for _ in range(_ATTEMPTS):
            request = _Request(self._backend, self._number, job, timeout, self._wants_fresh)
            try:
                answer: tuple[Capabilities, Outcome | None] = self._wait(request, is_unwanted)
                return answer
            except (Abandoned, BisectError):
                raise
            except Exception as error:  # Each executor has its own for a lost machine.
                logger.info("The executor lost a job: %r", error)
                reason = repr(error)
        raise BisectError(
            f"The executor failed {_ATTEMPTS} times: {reason}. Check that it is running, and that "
            "its workers have this version of trt_bisect."
        )

    def _wait(self, request: "_Request", is_unwanted: Callable[[], bool]) -> Any:
        # Dask runs equal calls only once, but a repeat must be another build.
        future = self._executor.submit(_serve, request, uuid.uuid4().hex)
        while not future.done():
            if is_unwanted():
                future.cancel()
                raise Abandoned
            time.sleep(POLL_SECONDS)
        return future.result()


class _Request:
    """Not a dataclass, which Dask would take apart to look for futures."""

    def __init__(
        self, backend: bytes, number: int, job: Job | None, timeout: float | None, fresh: bool
    ) -> None:
        self.backend, self.number, self.job = backend, number, job
        self.timeout, self.fresh = timeout, fresh


class _Warm(threading.local):
    """Each of the executor's threads keeps its last worker for a while."""

    backend: bytes | None = None
    worker: LocalWorker
    timer: threading.Timer


_warm = _Warm()


def _serve(request: _Request, _: str) -> tuple[Capabilities, Outcome | None]:
    if _warm.backend is not None:
        _warm.timer.cancel()
        _warm.timer.join()
        if request.fresh or _warm.backend != request.backend:
            _warm.worker.stop()
    if _warm.backend != request.backend:
        _warm.backend, _warm.worker = request.backend, LocalWorker(request.backend, request.number)
    try:
        capabilities = _warm.worker.start(lambda: False)
        if request.job is None:
            return capabilities, None
        return capabilities, _warm.worker.run(request.job, request.timeout, lambda: False)
    finally:
        _warm.timer = threading.Timer(_IDLE_SECONDS, _warm.worker.stop)
        _warm.timer.daemon = True
        _warm.timer.start()
