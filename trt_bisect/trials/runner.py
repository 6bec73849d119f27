"""Run models on one backend, within the budget, and never twice.

A search is written as if builds ran one at a time. It may submit those that it is likely to
need, and idle workers then start on them. Only a build that is asked for reaches the cache or
the search, so the answer does not depend on which build ends first.
"""

import concurrent.futures
import math
import pickle
import time
import weakref
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from onnx import ModelProto

from trt_bisect.backends import identity
from trt_bisect.backends.base import ONCE, Backend, Capabilities, Job, Options
from trt_bisect.backends.state.gather import gather
from trt_bisect.backends.trt import TensorRT
from trt_bisect.backends.trt_settings import as_command
from trt_bisect.errors import BisectError
from trt_bisect.graph import external
from trt_bisect.portable.stopwatch import Timed
from trt_bisect.tensors import Profile, Tensors
from trt_bisect.trials.budget import Budget, MachineFault
from trt_bisect.trials.cache import Cache
from trt_bisect.trials.counts import Counts
from trt_bisect.trials.executor import Cluster, ExecutorWorker
from trt_bisect.trials.link.link import Link
from trt_bisect.trials.link.worker import LinkedWorker
from trt_bisect.trials.local import LocalWorker
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.pool import Pool, Task
from trt_bisect.trials.progress import Progress
from trt_bisect.trials.reruns import MOST_RUNS
from trt_bisect.trials.waiting import Abandoned
from trt_bisect.trials.workers import Workers

_BUDGET_POLL_SECONDS = 0.05
_FIRST = concurrent.futures.FIRST_COMPLETED
_KEPT_WARM = 2
_FEW_RUNS = 3
_TRIES_ON_A_FAULTY_MACHINE = 3


class Build:
    """One job. If nothing refers to it any more, it is cancelled."""

    def __init__(self, model: ModelProto, task: Task) -> None:
        self.files = external.fingerprint(model)
        self.task = task
        self.key: str | None = None
        self.is_asked_for = False
        self.recalled: Outcome | None = None
        weakref.finalize(self, task.drop)

    @property
    def so_far(self) -> Outcome | None:
        """Its outcome, if that takes no waiting."""
        future = self.task.outcome
        return self.recalled or (
            future.result() if future.done() and not future.exception() else None
        )


class Runner:
    def __init__(
        self,
        backend: Backend,
        timeout: float | None = None,
        budget: Budget | None = None,
        cache: Cache | None = None,
        workers: Workers | None = None,
        progress: Progress | None = None,
    ) -> None:
        functions = backend._functions()
        try:
            pickled = pickle.dumps(gather(backend, functions))
        except Exception as error:
            raise BisectError(
                f"The backend cannot be sent to a worker process ({error}). "
                "Create sessions, locks and open files inside the function, not outside it."
            ) from None
        self._budget = budget or Budget()
        self._workers, self.progress = workers or Workers(1), progress or Progress()
        self._cluster: Cluster | None = None
        self._link: Link | None = None
        executor = self._workers.executor
        if isinstance(backend, TensorRT) and backend.python is not None:
            if executor is not None:
                raise BisectError("python and executor both say where to build. Drop one.")
            self._link = Link(as_command(backend.python))
            self._pool = Pool(partial(LinkedWorker, backend, self._link), timeout)
        elif executor is None:
            self._pool = Pool(partial(LocalWorker, pickled), timeout)
        else:
            self._cluster = Cluster(executor, pickled, self._budget.deadline)
            self._pool = Pool(partial(ExecutorWorker, self._cluster), timeout)
        # Python code can change through the files or libraries it uses, so the user must opt in.
        may_cache = cache is not None and (cache.is_chosen or not backend._runs_users_code())
        self._code = [identity.of_function(each) for each in functions] if may_cache else []
        self._cache = cache if may_cache and all(self._code) else None
        self._is_replaying = self._cache is not None
        self.counts_builds = self._budget.counts_builds
        is_alone = self.counts_builds or self._workers.count == 1 or self._cluster
        self._first_workers = 1 if is_alone else backend._first_workers()
        self.weight_bytes, self.nodes = 0, math.inf
        """The size of the largest model to come, which limits the number of workers."""
        self.fault_shows_late = False
        """Whether a model's first run was right and a later one wrong, as a cut's may then be."""
        self.counts = Counts(self._pool.sizes)
        self.trials = 0
        """Builds asked for. Unlike `builds`, it leaves out the unwanted and counts the recalled."""
        self.recalled = 0
        """How many builds the cache saved."""

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._pool.close()
        finally:
            if self._link:
                self._link.close()

    @property
    def timeout(self) -> float | None:
        return self._pool.timeout

    @timeout.setter
    def timeout(self, seconds: float | None) -> None:
        self._pool.timeout = seconds

    @property
    def capabilities(self) -> Capabilities:
        """Wait for the first worker to start. Raises BudgetSpent if the time runs out first."""
        if not self._pool.capabilities.done():
            self.start()
            self._wait(self._pool.capabilities)
        return self._pool.capabilities.result()

    @property
    def as_started(self) -> Capabilities:
        """As `capabilities`, but never waits for a worker."""
        started = self._pool.capabilities
        is_known = started.done() and not started.exception()
        return started.result() if is_known else Capabilities("not started")

    @property
    def builds(self) -> int:
        """All that were started, wanted or not."""
        return len(self._pool.sizes)

    @property
    def builds_left(self) -> float:
        return self._budget.most_builds - self.builds

    @property
    def workers(self) -> int:
        """How many builds may run at once. Unlike `width`, it is the same with any cache."""
        if self.counts_builds:
            return 1
        chosen = self._workers.choose(self.capabilities, self.weight_bytes, self.nodes)
        return int(min(chosen, self._pool.most))

    @property
    def width(self) -> int:
        """How many builds are worth submitting at once. At 1, none starts before it is needed."""
        return 1 if self._is_replaying else self.workers

    @property
    def few_runs(self) -> range:
        """Running a built engine again is cheap, and shows faults that come and go."""
        return self.many_runs if self.fault_shows_late else self.many_runs[:1]

    @property
    def many_runs(self) -> range:
        """For a build on which a `match` may rest."""
        return range(_FEW_RUNS, MOST_RUNS + 1) if self.capabilities.builds_once else ONCE

    def start(self) -> None:
        """Start the first workers, without waiting for them."""
        self._pool.grow(self._first_workers, with_spare=False)

    def warm_up(self, most: int | None = None) -> None:
        """Start more, or all."""
        self._pool.grow(min(self.width, most or self.width))

    def wind_down(self) -> None:
        """End most idle workers now, since that takes a while. They start again if needed."""
        self._pool.release_idle(keep=_KEPT_WARM)

    def renew(self) -> None:
        """No later build runs in a process that has built something by now."""
        self._pool.renew()
        if self._cluster:
            self._cluster.renew()

    def submit(
        self,
        model: ModelProto,
        samples: Sequence[Tensors],
        profiles: Sequence[Profile] = (),
        options: Options | None = None,
        *,
        timed: Timed = False,
        quick: bool = False,
        fresh: bool = False,
        runs: range = ONCE,
        survey: bool = False,
        unfused: bool = False,
    ) -> Build:
        """A build that may be needed. See Task for `fresh`, and Job for the rest."""
        plain, folder = external.detached(model)
        data, is_spilled = plain.SerializeToString(), external.has_spill(model)
        job = Job(data, samples, profiles, options or {}, timed, folder, is_spilled, quick)
        job = replace(job, runs=runs, survey=survey, unfused=unfused)
        build = Build(model, Task(job, self.timeout, len(model.graph.node), fresh))
        if (width := self.width) > 1:
            self._pool.put(build.task, width, first=False)
        elif self._first_workers > self.workers:  # The model has turned out too large for several.
            self._pool.release_idle(keep=1)
        return build

    def ask_for(self, build: Build) -> None:
        """Read it from the cache, or start it. Raises BudgetSpent if it is not covered."""
        if build.is_asked_for:
            return
        task, capabilities = build.task, self.capabilities
        builds = capabilities.builds_for(task.job)
        if self._cache and capabilities.identity:
            facts = (capabilities.identity, self._code, task.timeout, build.files)
            build.key = self._cache.key(repr(facts), task.job)
            build.recalled = self._cache.get(build.key)
        if build.recalled:
            self.recalled += builds
            task.drop()
        else:
            self._budget.check(self.builds + builds)
            self._is_replaying = False
            self._pool.put(task, self.width, first=True)
        build.is_asked_for = True
        self.trials += builds

    def wait_for_any(self, *tasks: Task) -> None:
        """Of some that have been started. It asks for none of them."""
        started = time.monotonic()
        try:
            self._wait(*(each.outcome for each in tasks))
        finally:
            self.counts.waited += time.monotonic() - started

    def outcome(self, build: Build) -> Outcome:
        """Wait for it. What went wrong with the model is in the outcome, and nothing else is."""
        self.ask_for(build)
        if build.recalled:
            return build.recalled
        task = build.task
        try:
            outcome = self._finish(task)
        except Abandoned:
            outcome = self._alone(task)
        failure = outcome.failure
        # Other builds take memory and time, so only a build that ran alone can lack either.
        if (
            failure
            and task.had_company
            and (failure.is_out_of_memory or failure.stage == "timeout")
        ):
            self._pool.most = 1
            self._pool.close()
            outcome = self._alone(task)
        elif _was_killed(outcome):
            outcome = self._alone(task)
        tries = 1
        while cause := outcome.machine_fault:
            if tries == _TRIES_ON_A_FAULTY_MACHINE:
                raise MachineFault(f"was stopped {tries} times in a row by {cause}")
            outcome, tries = self._alone(task), tries + 1
            if _was_killed(outcome):
                outcome = self._alone(task)
        # How much memory is free depends on what else is running.
        if self._cache and build.key and not (outcome.failure and outcome.failure.is_out_of_memory):
            self._cache.put(build.key, outcome)
        return outcome

    def run(
        self,
        model: ModelProto,
        samples: Sequence[Tensors],
        profiles: Sequence[Profile] = (),
        options: Options | None = None,
        *,
        timed: bool = False,
        runs: range = ONCE,
    ) -> Outcome:
        """Build the model and run every sample."""
        return self.outcome(self.submit(model, samples, profiles, options, timed=timed, runs=runs))

    def run_each(
        self,
        model: ModelProto,
        samples: Sequence[Tensors],
        profiles: Sequence[Profile] = (),
        *,
        timed: bool = False,
        runs: range = ONCE,
    ) -> list[Outcome]:
        """An outcome for each sample. Builds again only to go on past a sample that fails."""
        outcomes: list[Outcome] = []
        while left := samples[len(outcomes) :]:
            batch = left if self.capabilities.builds_once else left[:1]
            outcome = self.run(model, batch, profiles, timed=timed, runs=runs)
            outcomes += map(outcome.of_sample, range(len(outcome.latencies)))
            if not outcome.results:
                only_this_one = outcome.failure and outcome.failure.phase == "run"
                count = 1 if only_this_one else len(left)
                outcomes += [Outcome(failure=outcome.failure, log=outcome.log)] * count
        return outcomes

    def _wait(self, *futures: concurrent.futures.Future[Any]) -> None:
        """Wait until one of them is done, within the budget."""
        while not concurrent.futures.wait(futures, _BUDGET_POLL_SECONDS, _FIRST).done:
            self._budget.check()
            self.progress.tick()

    def _alone(self, task: Task) -> Outcome:
        self._budget.check(self.builds + self.capabilities.builds_for(task.job))
        again = Task(task.job, task.timeout, task.nodes, task.fresh)
        self._pool.put(again, 1, first=True)
        return self._finish(again)

    def _finish(self, task: Task) -> Outcome:
        try:
            self.wait_for_any(task)
            self.progress.tick()
            return task.outcome.result()
        finally:
            task.drop()


def _was_killed(outcome: Outcome) -> bool:
    """SIGKILL may have come from a person, and not from the kernel for lack of memory."""
    failure = outcome.failure
    return bool(failure and failure.stage == "crash" and failure.is_out_of_memory)
