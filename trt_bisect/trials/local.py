"""A worker on this machine: one process, which is reused until it fails."""

import time
from collections.abc import Callable
from dataclasses import replace

from trt_bisect.backends.base import ONCE, VERBOSE, Capabilities, Job, Phase
from trt_bisect.errors import BisectError
from trt_bisect.tensors import FEW_SAMPLES
from trt_bisect.trials import reruns
from trt_bisect.trials.messages import AskedFor
from trt_bisect.trials.outcome import Failure, Outcome
from trt_bisect.trials.process import Process, WorkerDied


class LocalWorker:
    """Its process dies with the thread that started it, so one thread must make every call."""

    def __init__(self, backend: bytes, number: int) -> None:
        self._backend, self._number = backend, number
        self._process: Process | None = None
        self._capabilities: Capabilities | None = None
        self._has_built = False

    def start(self, is_unwanted: Callable[[], bool]) -> Capabilities:
        if self._capabilities is None:
            self._process = process = Process()
            try:
                self._capabilities = self._greet(process, is_unwanted)
            except BaseException:
                self.stop()
                raise
        return self._capabilities

    def run(
        self, job: Job, timeout: float | None, is_unwanted: Callable[[], bool], *, fresh: bool
    ) -> Outcome:
        if fresh and self._has_built:
            self.stop()
        capabilities, self._has_built = self.start(is_unwanted), True
        assert self._process
        builds = 1 if capabilities.builds_once else len(job.samples)
        deadline = timeout and time.monotonic() + timeout * builds
        try:
            self._process.send(_with_few_samples(job))
            outcome = _await_outcome(self._process, job, timeout, deadline, is_unwanted)
        except BisectError:
            raise
        except BaseException:
            self.stop()  # It is still busy with this job.
            raise
        if outcome.failure and not _is_sound(capabilities, outcome.failure, outcome.log):
            self.stop()
        return outcome

    def stop(self) -> None:
        if self._process is not None:
            self._process.kill()
        self._process, self._capabilities, self._has_built = None, None, False

    def _greet(self, process: Process, is_unwanted: Callable[[], bool]) -> Capabilities:
        process.send((self._backend, self._number))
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
    """The worker asks for those of a validation set one at a time."""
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
    phase: Phase = "parse"
    results, latencies, again, failure = [], [], [], None
    try:
        while (reply := process.receive(is_unwanted, deadline))[0] != "done":
            kind, content = reply
            if kind == "misuse":
                raise BisectError(content)
            if kind == "failed":
                failure = Failure(phase, phase, *content)
                break
            if kind == "sample":
                process.send(job.samples[content])
            elif kind == "phase":
                phase = content
            elif kind == "reruns":
                again.append(content)
            else:
                results.append(content[0])
                latencies.append(content[1])
                if deadline and timeout and job.runs != ONCE:  # The limit is for one run.
                    deadline += timeout * job.runs.start + reruns.SECONDS / len(job.samples)
    except TimeoutError:
        failure = Failure("timeout", phase, f"no result within {timeout:g} s")
    except WorkerDied as death:
        failure = Failure("crash", phase, str(death))
    if failure:
        done = len(results if job.runs == ONCE else again)
        return Outcome([], failure, process.new_log(), latencies[:done], results[:done], again)
    return Outcome(results, None, process.new_log(), latencies, reruns=again)


def _is_sound(capabilities: Capabilities, failure: Failure, log: str) -> bool:
    """A CUDA error poisons the context, and would fail the innocent models that follow."""
    if failure.stage == "run":
        return capabilities.survives_errors
    lines = (line for line in log.splitlines() if not line.startswith(VERBOSE))
    return failure.stage in ("parse", "build") and not any("cuda" in x.lower() for x in lines)
