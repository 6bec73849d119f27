"""A worker on this machine: one process, which is reused until it fails."""

import time
from collections.abc import Callable
from dataclasses import replace

from trt_bisect.backends.base import Capabilities, Job
from trt_bisect.errors import BisectError
from trt_bisect.tensors import FEW_SAMPLES
from trt_bisect.trials.jobs import Replies, needs_new_worker
from trt_bisect.trials.messages import AskedFor
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.process import Process, WorkerDied
from trt_bisect.trials.waiting import starting


class LocalWorker:
    """Runs jobs in a process on this machine.

    The process dies with the thread that started it, so one thread must make every call.
    """

    def __init__(self, backend: bytes, number: int) -> None:
        self._backend, self._number = backend, number
        self._process: Process | None = None
        self._capabilities: Capabilities | None = None
        self._has_built = False

    def start(self, is_unwanted: Callable[[], bool], timeout: float | None) -> Capabilities:
        if self._capabilities is None:
            self._process = process = Process()
            try:
                with starting(is_unwanted, timeout) as gives_up:
                    self._capabilities = self._greet(process, gives_up)
            except BaseException:
                self.stop()
                raise
        return self._capabilities

    def run(
        self, job: Job, timeout: float | None, is_unwanted: Callable[[], bool], *, fresh: bool
    ) -> Outcome:
        if fresh and self._has_built:
            self.stop()
        capabilities, self._has_built = self.start(is_unwanted, timeout), True
        assert self._process
        builds = 1 if capabilities.builds_once else len(job.samples)
        deadline = timeout and time.monotonic() + timeout * builds
        try:
            self._process.send(_with_few_samples(job), is_unwanted, deadline)
            outcome = _await_outcome(self._process, job, timeout, deadline, is_unwanted)
        except BisectError:
            raise
        except BaseException:
            self.stop()  # It is still busy with this job.
            raise
        if needs_new_worker(capabilities, outcome):
            self.stop()
        # Our own TensorRT has read the cause from its logger, which sees more than is printed.
        return outcome if capabilities.settings else outcome.with_logged_cause()

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
        self._process, self._capabilities, self._has_built = None, None, False

    def _greet(self, process: Process, is_unwanted: Callable[[], bool]) -> Capabilities:
        process.send((self._backend, self._number), is_unwanted)
        try:
            kind, content = process.receive(is_unwanted)
        except WorkerDied as death:
            last_words = " ".join(process.new_log().strip().splitlines()[-3:])
            raise BisectError(
                f"A worker could not start: {death}. {last_words} "
                "Check that the backend's modules import in a new Python process."
            ) from None
        if kind == "misuse":
            raise BisectError(content)
        process.new_log()
        assert isinstance(content, Capabilities)
        return content


def _with_few_samples(job: Job) -> Job:
    """Take a validation set out of a job. The worker asks for its samples one at a time."""
    return (
        job if len(job.samples) <= FEW_SAMPLES else replace(job, samples=AskedFor(len(job.samples)))
    )


def _await_outcome(
    process: Process,
    job: Job,
    timeout: float | None,
    deadline: float | None,
    is_unwanted: Callable[[], bool],
) -> Outcome:
    replies = Replies(job, timeout)
    try:
        while (
            not replies.failure and (reply := process.receive(is_unwanted, deadline))[0] != "done"
        ):
            kind, content = reply
            if kind == "misuse":
                raise BisectError(content)
            if kind == "sample":
                process.send(job.samples[content], is_unwanted, deadline)
            elif (more := replies.add(kind, content)) and deadline:
                deadline += more
    except TimeoutError:
        replies.time_out()
    except WorkerDied as death:
        replies.crash(str(death))
    return replies.outcome(process.new_log())
