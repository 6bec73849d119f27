"""Run models on one backend, in a worker that is reused until it fails."""

import logging
import time
from collections.abc import Sequence

import cloudpickle
from onnx import ModelProto

from trt_bisect.backends import identity
from trt_bisect.backends.base import VERBOSE, Backend, Capabilities, Job, Options, Phase
from trt_bisect.errors import BisectError
from trt_bisect.graph import external
from trt_bisect.tensors import Profile, Tensors
from trt_bisect.trials.budget import Budget
from trt_bisect.trials.cache import Cache
from trt_bisect.trials.outcome import Failure, Outcome
from trt_bisect.trials.process import Process, WorkerDied

logger = logging.getLogger(__name__)


class Runner:
    def __init__(
        self,
        backend: Backend,
        timeout: float | None = None,
        budget: Budget | None = None,
        cache: Cache | None = None,
    ) -> None:
        try:
            self._backend: bytes = cloudpickle.dumps(backend)
        except Exception as error:
            raise BisectError(
                f"The backend cannot be sent to a worker process ({error}). "
                "Create sessions, locks and open files inside the function, not outside it."
            ) from None
        self.timeout, self._budget = timeout, budget or Budget()
        self._process: Process | None = None
        self._ready = False
        self._capabilities: Capabilities | None = None
        functions = backend._functions()
        # A function can change through what it imports or reads, so the user must opt in.
        may_cache = cache is not None and (cache.is_chosen or not functions)
        self._code = [identity.of_function(each) for each in functions] if may_cache else []
        self._cache = cache if may_cache and all(self._code) else None
        self.builds = 0
        self.recalled = 0
        """How many builds the cache saved."""

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    @property
    def capabilities(self) -> Capabilities:
        if self._capabilities is None:
            self._wait_until_ready()
        assert self._capabilities
        return self._capabilities

    @property
    def as_started(self) -> Capabilities:
        """As `capabilities`, but never waits for a worker."""
        return self._capabilities or Capabilities("not started")

    @property
    def trials(self) -> int:
        """What a search must count, so that it takes the same path with the cache as without."""
        return self.builds + self.recalled

    def start(self) -> Process:
        """Start the worker, without waiting for it."""
        if self._process is None:
            self._process = Process()
            self._process.send(self._backend)
        return self._process

    def stop(self) -> None:
        """End the worker. The next run starts a fresh one."""
        if self._process is not None:
            self._process.kill()
        self._process, self._ready = None, False

    def run(
        self,
        model: ModelProto,
        samples: Sequence[Tensors],
        profiles: Sequence[Profile] = (),
        options: Options | None = None,
        *,
        timed: bool = False,
    ) -> Outcome:
        """Build the model and run every sample. Whatever goes wrong is in the outcome.

        Raises BudgetSpent in place of a build that the budget does not cover.
        """
        builds = 1 if self.capabilities.builds_once else len(samples)
        plain, folder = external.detached(model)
        job = Job(plain.SerializeToString(), samples, profiles, options or {}, timed, folder)
        if not self._cache or not self.capabilities.identity or timed:
            return self._build(job, builds, len(model.graph.node))
        facts = (self.capabilities.identity, self._code, self.timeout, external.fingerprint(model))
        key = self._cache.key(repr(facts), job)
        if outcome := self._cache.get(key):
            self.recalled += builds
            return outcome
        outcome = self._build(job, builds, len(model.graph.node))
        # How much memory is free depends on what else is running.
        if not (outcome.failure and outcome.failure.is_out_of_memory):
            self._cache.put(key, outcome)
        return outcome

    def run_each(
        self,
        model: ModelProto,
        samples: Sequence[Tensors],
        profiles: Sequence[Profile] = (),
        *,
        timed: bool = False,
    ) -> list[Outcome]:
        """An outcome for each sample. Builds again only to go on past a sample that fails."""
        outcomes: list[Outcome] = []
        while left := samples[len(outcomes) :]:
            batch = left if self.capabilities.builds_once else left[:1]
            outcome = self.run(model, batch, profiles, timed=timed)
            ran = zip(outcome.results or outcome.before_failure, outcome.latencies, strict=True)
            outcomes += (Outcome([result], latencies=[seconds]) for result, seconds in ran)
            if not outcome.results:
                only_this_one = outcome.failure and outcome.failure.phase == "run"
                count = 1 if only_this_one else len(left)
                outcomes += [Outcome(failure=outcome.failure, log=outcome.log)] * count
        return outcomes

    def _build(self, job: Job, builds: int, nodes: int) -> Outcome:
        self._budget.check(self.builds + builds)
        process = self._wait_until_ready()
        self.builds += builds
        started = time.monotonic()
        try:
            process.send(job)
            outcome = self._await_outcome(process, self.timeout and started + self.timeout * builds)
        except BisectError:
            raise
        except BaseException:
            self.stop()  # It is still busy with this job.
            raise
        failure = outcome.failure
        logger.debug(
            "%s: %d nodes, %.2f s, %s",
            self.capabilities.description,
            nodes,
            time.monotonic() - started,
            failure or "ran",
        )
        if failure and not self._is_sound(failure, outcome.log):
            self.stop()
        return outcome

    def _is_sound(self, failure: Failure, log: str) -> bool:
        """A CUDA error poisons the context, and would fail the innocent models that follow."""
        if failure.stage == "run":
            return self.capabilities.survives_errors
        lines = (line for line in log.splitlines() if not line.startswith(VERBOSE))
        return failure.stage in ("parse", "build") and not any("cuda" in x.lower() for x in lines)

    def _await_outcome(self, process: Process, deadline: float | None) -> Outcome:
        phase: Phase = "parse"
        results, latencies, failure = [], [], None
        deadline = min(filter(None, (deadline, self._budget.deadline)), default=None)
        try:
            while (reply := process.receive(deadline))[0] != "done":
                kind, content = reply
                if kind == "misuse":
                    raise BisectError(content)
                if kind == "failed":
                    failure = Failure(phase, phase, *content)
                    break
                if kind == "phase":
                    phase = content
                else:
                    results.append(content[0])
                    latencies.append(content[1])
        except TimeoutError:
            self._budget.check()
            failure = Failure("timeout", phase, f"no result within {self.timeout:g} s")
        except WorkerDied as death:
            failure = Failure("crash", phase, str(death))
        if failure:
            return Outcome([], failure, process.new_log(), latencies, before_failure=results)
        return Outcome(results, None, process.new_log(), latencies)

    def _wait_until_ready(self) -> Process:
        process = self.start()
        if not self._ready:
            try:
                kind, content = process.receive()
            except WorkerDied as death:
                last_words = " ".join(process.new_log().strip().splitlines()[-3:])
                raise BisectError(
                    f"A worker could not start: {death}. {last_words} "
                    "Check that the backend's modules import in a new Python process."
                ) from None
            if kind == "misuse":
                raise BisectError(content)
            self._capabilities, self._ready = content, True
            process.new_log()
        return process
