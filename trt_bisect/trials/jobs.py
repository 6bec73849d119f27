"""The course of one job, wherever it runs.

It sends any number of ("phase", name), ("result", (outputs, seconds)) and
("reruns", (sample's number, Reruns)).
"""

from collections.abc import Callable
from functools import partial
from typing import Any

from trt_bisect.backends.base import ONCE, VERBOSE, Capabilities, EnterPhase, Job, Phase, Run
from trt_bisect.portable.stopwatch import Stopwatch
from trt_bisect.tensors import Tensors
from trt_bisect.trials import reruns
from trt_bisect.trials.outcome import Failure, Outcome

_MOST_REVISITED = 8
# One for each of TensorRT-RTX's sets of kernels.
_RUNS_IN_A_REVISIT = 2


def run_job(
    build: Callable[[EnterPhase], Run | None], job: Job, send: Callable[[str, Any], None]
) -> None:
    if not (run := build(lambda phase: send("phase", phase))) or job.until != "run":
        return
    send("phase", "run")
    revisited, visits, untimed = _revisited(job), {}, Stopwatch(enabled=False)
    for number, sample in enumerate(job.samples):
        for call in job.earlier[number] if job.earlier else ():
            run(call, untimed)
        stopwatch = Stopwatch(job.timed)
        once = partial(_once, run, stopwatch)
        outputs = job.through(once, sample) if job.through else once(sample)
        send("result", (outputs, stopwatch.seconds))
        if job.runs != ONCE:
            again = partial(reruns.rerun, partial(run, sample, untimed), outputs)
            send("reruns", (number, found := again(job.runs, reruns.SECONDS / len(job.samples))))
            if number in revisited:
                visits[number] = again, found
    for number in revisited:
        again, found = visits.pop(number)
        runs = found.runs + min(job.runs.start, _RUNS_IN_A_REVISIT)
        send("reruns", (number, again(range(runs, runs + 1), 0, found)))


def _revisited(job: Job) -> list[int]:
    """Choose the samples to run again: the first, and then the last ones, backwards.

    Made-up samples come last and grow, so the shapes then shrink.
    """
    count = len(job.samples) if job.revisits and job.runs != ONCE else 0
    return [0, *range(count - 2, 0, -1)][:_MOST_REVISITED] if count > 1 else []


def _once(run: Run, stopwatch: Stopwatch, sample: Tensors) -> Tensors:
    return run(sample, stopwatch)


def longest(job: Job, timeout: float) -> float:
    """Give the most seconds that a job can take without timing out."""
    if job.runs == ONCE:
        return timeout * max(len(job.samples), 1)
    runs = len(job.samples) * (1 + job.runs.start) + _RUNS_IN_A_REVISIT * len(_revisited(job))
    return timeout * runs + reruns.SECONDS


class Replies:
    """Collects what a job sends, and makes an outcome of it."""

    def __init__(self, job: Job, timeout: float | None) -> None:
        self._job, self._timeout = job, timeout
        self._phase: Phase = "parse"
        self._results: list[Tensors] = []
        self._latencies: list[float | None] = []
        self._reruns: list[reruns.Reruns] = []
        self.failure: Failure | None = None

    def add(self, kind: str, content: Any) -> float:
        """Record a reply, and give the seconds that it adds to the time limit of one run."""
        if kind == "failed":
            self.failure = Failure(self._phase, self._phase, *content)
        elif kind == "phase":
            self._phase = content
        elif kind == "reruns":
            number, found = content
            self._reruns[number : number + 1] = [found]
            if self._timeout and self._job.revisits and len(self._reruns) == len(self._job.samples):
                return self._timeout * _RUNS_IN_A_REVISIT
        else:
            self._results.append(content[0])
            self._latencies.append(content[1])
            if self._timeout and (job := self._job).runs != ONCE:
                return self._timeout * job.runs.start + reruns.SECONDS / len(job.samples)
            if self._timeout and len(self._results) < len(self._job.samples):
                return self._timeout
        return 0

    def time_out(self) -> None:
        self.failure = Failure("timeout", self._phase, f"no result within {self._timeout:g} s")

    def crash(self, message: str) -> None:
        self.failure = Failure("crash", self._phase, message)

    def outcome(self, log: str) -> Outcome:
        results, latencies, again = self._results, self._latencies, self._reruns
        if self.failure:
            done = len(results if self._job.runs == ONCE else again)
            return Outcome([], self.failure, log, latencies[:done], results[:done], again)
        return Outcome(results, None, log, latencies, reruns=again)


def needs_new_worker(capabilities: Capabilities, outcome: Outcome) -> bool:
    failure = outcome.failure
    return capabilities.leaks or bool(failure and not _is_sound(capabilities, failure, outcome.log))


def _is_sound(capabilities: Capabilities, failure: Failure, log: str) -> bool:
    """Say whether a worker can be trusted after a failure.

    A CUDA error poisons the context, and would fail the innocent models that follow.
    """
    if failure.stage == "run":
        return capabilities.survives_errors
    lines = (line for line in log.splitlines() if not line.startswith(VERBOSE))
    return failure.stage in ("parse", "build") and not any("cuda" in x.lower() for x in lines)
