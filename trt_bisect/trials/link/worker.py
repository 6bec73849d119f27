"""A worker in another Python. The job is led from here, and only TensorRT's part is done there."""

import logging
from collections.abc import Callable
from dataclasses import replace
from typing import Any, cast

from trt_bisect.backends.base import Capabilities, Job
from trt_bisect.backends.trt import TensorRT
from trt_bisect.backends.trt_client import Client
from trt_bisect.errors import BisectError, RuntimeFailure
from trt_bisect.portable.library import Library
from trt_bisect.trials.budget import MachineFault
from trt_bisect.trials.jobs import Replies, needs_new_worker, run_job
from trt_bisect.trials.link.connection import Lost
from trt_bisect.trials.link.link import Link
from trt_bisect.trials.link.proxy import Proxy
from trt_bisect.trials.outcome import LOST, Outcome
from trt_bisect.trials.process import WorkerDied
from trt_bisect.trials.waiting import Abandoned, starting

logger = logging.getLogger(__name__)

_TRIES = 3
_SECONDS_TO_FREE = 60.0


class LinkedWorker:
    def __init__(self, backend: TensorRT, link: Link, number: int) -> None:
        self._backend, self._link, self._number = backend, link, number
        self._proxy: Proxy | None = None
        self._has_built = self._has_started = False

    def start(self, is_unwanted: Callable[[], bool], timeout: float | None) -> Capabilities:
        for _ in range(_TRIES):
            if self._proxy and not self._proxy.connection.is_lost:
                return self._client.capabilities
            self.stop()
            try:
                with starting(is_unwanted, timeout) as gives_up:
                    self._greet(Proxy(self._link.connection(gives_up), gives_up))
                return self._client.capabilities
            except Lost as lost:
                why = lost
            except BisectError as error:
                if self._has_started:  # It may be rebooting, and the result so far must be kept.
                    raise MachineFault(f"could not start another worker ({error})") from None
                raise
        if self._has_started:
            raise MachineFault(f"lost its connection {_TRIES} times in a row")
        raise BisectError(f"The connection to the other Python keeps failing: {why}. Check it.")

    def run(
        self, job: Job, timeout: float | None, is_unwanted: Callable[[], bool], *, fresh: bool
    ) -> Outcome:
        if fresh and self._has_built:
            self.stop()
        capabilities, self._has_built = self.start(is_unwanted, timeout), True
        proxy = self._proxy
        assert proxy
        proxy.is_unwanted, proxy.timeout, proxy.seconds_left = is_unwanted, timeout, timeout
        try:
            outcome = self._lead(proxy, job, Replies(job, timeout))
        except BaseException:
            self.stop()
            raise
        if needs_new_worker(capabilities, outcome):
            self.stop()
        return outcome

    def stop(self) -> None:
        if self._proxy:
            self._proxy.kill()
        self._proxy, self._has_built = None, False

    def _greet(self, proxy: Proxy) -> None:
        try:
            self._client = Client(cast(Library, proxy), self._backend, self._number, proxy.log)
            self._link.hold_to_first(self._client.capabilities.environment)
        except BaseException as error:
            proxy.kill()
            if isinstance(error, WorkerDied | RuntimeFailure):
                lines = proxy.new_log().strip().splitlines()[-3:]
                last_words = " ".join(x for x in lines if not x.startswith(" "))  # No frames.
                raise BisectError(
                    f"The other Python could not load TensorRT: {error} ({last_words}). "
                    "Check that numpy and tensorrt import there."
                ) from None
            if isinstance(error, BisectError):
                raise BisectError(f"In the other Python: {error}") from None
            raise
        proxy.new_log()
        self._proxy, self._has_started = proxy, True

    def _lead(self, proxy: Proxy, job: Job, replies: Replies) -> Outcome:
        def note(kind: str, content: Any) -> None:
            more = replies.add(kind, content)
            if proxy.seconds_left is not None:
                proxy.seconds_left += more

        settings = replace(self._backend, **job.options)
        try:
            run_job(lambda enter: self._client.build(settings, job, enter), job, note)
            self._free_the_engine(proxy)
        except RuntimeFailure as error:
            replies.add("failed", (str(error), error.node, error.refusals))
        except TimeoutError:
            replies.time_out()
        except WorkerDied as death:
            replies.crash(str(death))
        except Lost as lost:
            logger.warning("The connection to the other Python was lost: %s", lost)
            replies.crash(LOST)
        except (BisectError, Abandoned):
            raise
        except Exception as error:  # As in a worker of this Python.
            replies.add("failed", (f"{type(error).__name__}: {error}", None))
        return replies.outcome(proxy.new_log())

    def _free_the_engine(self, proxy: Proxy) -> None:
        """Free the engine, as a small board needs the memory. If that hangs, the results hold."""
        proxy.seconds_left = min(_SECONDS_TO_FREE, proxy.timeout or _SECONDS_TO_FREE)
        try:
            proxy.end()
        except TimeoutError:
            self.stop()
