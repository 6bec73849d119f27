"""Run models on one backend, within the budget, and never twice."""

import contextlib
import hashlib
import math
import pickle
import re
import tempfile
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from dataclasses import replace
from functools import partial
from pathlib import Path

from onnx import ModelProto

from trt_bisect.backends import identity
from trt_bisect.backends.base import ONCE, Backend, Capabilities, Job, Options, Phase, Through
from trt_bisect.backends.earlier import Earlier
from trt_bisect.backends.state.gather import gather
from trt_bisect.backends.trt import TensorRT
from trt_bisect.backends.trt_settings import as_command
from trt_bisect.errors import BisectError
from trt_bisect.graph import external
from trt_bisect.portable.stopwatch import Timed
from trt_bisect.tensors import Profile, Tensors
from trt_bisect.trials import strands
from trt_bisect.trials.budget import Budget, MachineFault
from trt_bisect.trials.cache import Cache
from trt_bisect.trials.counts import Counts
from trt_bisect.trials.executor import Cluster, ExecutorWorker
from trt_bisect.trials.kept import local_pool
from trt_bisect.trials.link.link import Link
from trt_bisect.trials.link.worker import LinkedWorker
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.pool import Pool, Task
from trt_bisect.trials.progress import Progress
from trt_bisect.trials.reruns import MOST_RUNS
from trt_bisect.trials.schedule import Scheduler
from trt_bisect.trials.waiting import Abandoned
from trt_bisect.trials.workers import Workers

_KEPT_WARM = 2
_FEW_RUNS = 3
_TRIES_ON_A_FAULTY_MACHINE = 3
# From this many bytes of weights and inputs, one build's timing of kernels fills a GPU.
_LARGE_BYTES = 2**23
# TensorRT 8.5 can fail to read back its own timings, in a source file such as myelinCache.h.
_BLAMES_A_CACHE = re.compile(r"Cache\.(h|cpp):")


_time_limits: ContextVar["dict[Runner, float]"] = ContextVar("time_limits")


class Runner:
    """Runs all of a backend's builds, as their one gate. Steps share it through `schedule`."""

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
        self._maps_weights = backend._maps_weights()
        self.custom_ops, self.with_scales = backend._custom_ops(), backend._with_scales
        self._cluster: Cluster | None = None
        self._link: Link | None = None
        executor, self._ending = self._workers.executor, contextlib.ExitStack()
        if isinstance(backend, TensorRT) and backend.python is not None:
            if executor is not None:
                raise BisectError("python and executor both say where to build. Drop one.")
            self._link = Link(as_command(backend.python))
            self._pool = Pool(partial(LinkedWorker, backend, self._link), timeout)
            self._ending.callback(self._pool.close)
        elif executor is None:
            pool = local_pool(type(backend), pickled, timeout, backend._first_workers())
            self._pool = self._ending.enter_context(pool)
        else:
            self._cluster = Cluster(executor, pickled, self._budget.deadline)
            self._pool = Pool(partial(ExecutorWorker, self._cluster), timeout)
            self._ending.callback(self._pool.close)
        # Python code can change through the files or libraries it uses, so the user must opt in.
        may_cache = cache is not None and (cache.is_chosen or not backend._runs_users_code())
        self._code = [identity.of_function(each) for each in functions] if may_cache else []
        self._cache = cache if may_cache and all(self._code) else None
        self._is_replaying = self._cache is not None
        """Whether the cache has answered every request so far."""
        self.schedule = Scheduler(lambda: self.workers, self._tick)
        self.counts_builds = self._budget.counts_builds
        self.without_deadline = self._budget.without_deadline
        is_alone = self.counts_builds or self._workers.count == 1 or self._cluster
        self._first_workers = 1 if is_alone else backend._first_workers()
        self.weight_bytes, self.nodes = 0, math.inf
        """The size of the largest model to come, which limits the number of workers."""
        self.family = ""
        """Names the models that have their kernels in common, as those with the same ops do."""
        self._folder: tempfile.TemporaryDirectory[str] | None = None
        self.fault_shows_late = False
        """Whether a model's first run was right and a later one wrong, as a cut's may then be."""
        self.earlier: Earlier | None = None
        """The calls that come before each run, once the model's fault is known to need them."""
        self.counts = Counts(self._pool.sizes)
        self.recalled = 0
        """How many builds the cache saved."""

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *_: object) -> None:
        try:
            self._ending.close()
        finally:
            if self._link:
                self._link.close()
            if self._folder:
                self._folder.cleanup()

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
            strands.wait_for(self._pool.capabilities, self._tick)
        return self._pool.capabilities.result()

    @property
    def as_started(self) -> Capabilities:
        """Give the capabilities as far as they are known, without waiting for a worker."""
        started = self._pool.capabilities
        is_known = started.done() and not started.exception()
        return started.result() if is_known else Capabilities("not started")

    @property
    def builds(self) -> int:
        """Count the builds that were started, wanted or not."""
        return len(self.counts.sizes)

    @property
    def builds_left(self) -> float:
        return self._budget.most_builds - self.builds

    @property
    def seconds_left(self) -> float:
        return (self._budget.deadline or math.inf) - time.monotonic()

    @property
    def workers(self) -> int:
        """Say how many builds may run at once."""
        if self.counts_builds or self._workers.count == 1:
            return 1
        chosen = self._workers.choose(self.capabilities, self.weight_bytes, self.nodes)
        return int(min(chosen, self._pool.most))

    @property
    def builds_slowly(self) -> bool:
        """Say whether a build of most of the model times so many kernels that it needs the GPU."""
        return bool(self.capabilities.timing_gpus) and self.weight_bytes >= _LARGE_BYTES

    @property
    def few_runs(self) -> range:
        """Say how often to run a subgraph. That is cheap, and shows faults that come and go."""
        return self.many_runs if self.fault_shows_late else self.many_runs[:1]

    @property
    def many_runs(self) -> range:
        """Say how often to run a build on which a `match` may rest."""
        return range(_FEW_RUNS, MOST_RUNS + 1) if self.capabilities.builds_once else ONCE

    def start(self) -> None:
        """Start the first workers, without waiting for them."""
        self._pool.grow(self._first_workers, with_spare=False)

    def warm_up(self, most: int | None = None) -> None:
        """Start more workers, or all, unless the cache may still make them needless."""
        if not self._is_replaying:
            self._pool.grow(min(self.workers, most or self.workers))

    def wind_down(self) -> None:
        """End most idle workers now, since that takes a while. They start again if needed."""
        self._pool.release_idle(keep=_KEPT_WARM)

    def renew(self) -> None:
        """Replace each worker that has built something, before its next build."""
        self._pool.renew()
        if self._cluster:
            self._cluster.renew()

    @contextlib.contextmanager
    def time_limit(self, seconds: float) -> Iterator[None]:
        """Set another time-out for the builds of this block, and of no step beside it."""
        token = _time_limits.set({**_time_limits.get({}), self: seconds})
        try:
            yield
        finally:
            _time_limits.reset(token)

    def run(
        self,
        model: ModelProto,
        samples: Sequence[Tensors],
        profiles: Sequence[Profile] = (),
        options: Options | None = None,
        *,
        timed: Timed = False,
        warm: bool | None = None,
        fresh: bool = False,
        runs: range = ONCE,
        survey: bool = False,
        unfused: bool = False,
        until: Phase = "run",
        is_whole: bool = False,
        through: Through | None = None,
        revisits: bool = False,
        earlier: Earlier | None = None,
    ) -> Outcome:
        """Build the model and run every sample. See Task for `fresh`, and Job for most others.

        What goes wrong with the model is in the outcome, and nothing else is. A model that
        `is_whole` must get the kernels that the user's build would, so nothing may disturb that.
        """
        model = model if self._maps_weights else external.self_contained(model)
        capabilities, (plain, folder) = self.capabilities, external.detached(model)
        data, is_spilled = plain.SerializeToString(), external.has_spill(model)
        # Only timings can lead a build to other kernels than it would choose by itself.
        warm = not fresh and (not capabilities.timing_gpus if warm is None else warm)
        earlier = (earlier or self.earlier) if until == "run" else None
        job = Job(
            data,
            samples,
            profiles,
            options or {},
            timed,
            folder,
            is_spilled,
            warm,
            runs=runs,
            survey=survey,
            unfused=unfused,
            until=until,
            kernels=self._kernels_file(),
            specialised=self.fault_shows_late and capabilities.specialises and bool(profiles),
            through=through,
            earlier=[earlier.calls(model, x, profiles) for x in samples] if earlier else (),
            revisits=revisits,
        )
        timeout = _time_limits.get({}).get(self, self.timeout)
        is_heavy = until != "parse" and (timed or is_whole or _is_large(model, job))
        # An executor chooses the GPU for each build, and has one thread for each.
        is_lone = bool(capabilities.timing_gpus and is_heavy and not self._cluster)
        strand = strands.current()
        task = Task(job, timeout, len(model.graph.node), strand.rank, fresh, is_lone)
        self._is_replaying &= bool(capabilities.identity)
        # On a guess, a build must not keep others from the GPU. And a call that repeats an earlier
        # one must build nothing, also for a step that it drops.
        strands.wait(lambda: not (is_lone or self._is_replaying) or not strand.doubt(), self._tick)
        if not self._cache or not capabilities.identity or through:
            return self._built(task)
        facts = (capabilities.identity, self._code, timeout, fresh, external.fingerprint(model))
        key = self._cache.key(repr(facts), job)
        if outcome := self._cache.take(key):
            self.recalled += capabilities.builds_for(job)
            return outcome
        self._is_replaying = False
        outcome = self._built(task)
        # How much memory is free depends on what else is running.
        if not (outcome.failure and outcome.failure.is_out_of_memory):
            self._cache.add(key, outcome)
        return outcome

    def run_each(
        self,
        model: ModelProto,
        samples: Sequence[Tensors],
        profiles: Sequence[Profile] = (),
        *,
        timed: bool = False,
        runs: range = ONCE,
    ) -> list[Outcome]:
        """Give an outcome for each sample. It builds again only to go past one that fails."""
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

    def _kernels_file(self) -> str | None:
        """Name the file in which TensorRT's workers on this machine share kernels or timings."""
        can = self.capabilities
        if can.settings is None or can.cannot_run or self._link or self._cluster:
            return None
        name = (
            f"kernels-{hashlib.sha256(repr((can.identity, self.family)).encode()).hexdigest()[:32]}"
        )
        if self._cache and can.identity:
            return str(self._cache.folder.absolute() / f"{name}.bin")
        self._folder = self._folder or tempfile.TemporaryDirectory(prefix="trt-bisect-")
        return str(Path(self._folder.name, f"{name}.bin"))

    def _tick(self) -> None:
        self._budget.check()
        self.progress.tick()

    def _built(self, task: Task) -> Outcome:
        """Run a task, and again where the machine, a cache or other builds may have spoilt it."""
        outcome, had_company = self._finished(task)
        if task.job.warm and outcome.failure and _BLAMES_A_CACHE.search(outcome.failure.message):
            if task.job.kernels:
                with contextlib.suppress(OSError):  # On Windows, a worker may be reading it.
                    Path(task.job.kernels).unlink()
            task = replace(task, job=replace(task.job, warm=False))
            outcome, had_company = self._finished(task)
        failure = outcome.failure
        # Other builds take memory and time, so only a build that ran alone can lack either.
        if failure and had_company and (failure.is_out_of_memory or failure.stage == "timeout"):
            self.schedule.wait_until_needed()
            self._pool.narrow()
            outcome, _ = self._finished(task)
        elif _was_killed(outcome):
            outcome, _ = self._finished(task)
        tries = 1
        while cause := outcome.machine_fault:
            if tries == _TRIES_ON_A_FAULTY_MACHINE:
                raise MachineFault(f"was stopped {tries} times in a row by {cause}")
            (outcome, _), tries = self._finished(task), tries + 1
            if _was_killed(outcome):
                outcome, _ = self._finished(task)
        return outcome

    def _finished(self, wanted: Task) -> tuple[Outcome, bool]:
        """Queue a copy of the task, and give its outcome and whether other workers were there."""
        while True:
            self._budget.check(self.builds + self.capabilities.builds_for(wanted.job))
            task, started = replace(wanted, outcome=Future()), time.monotonic()
            if self._first_workers > self.workers:  # The model is too large for so many.
                self._pool.release_idle(keep=self.workers)
            self._pool.put(task, self.workers)
            try:
                outcome = strands.wait_for(task.outcome, self._tick)
                self.progress.tick()
                return outcome, task.had_company
            except Abandoned:  # Another task has narrowed the pool.
                continue
            finally:
                self._pool.drop(task)
                self.counts.waited += time.monotonic() - started


def _is_large(model: ModelProto, job: Job) -> bool:
    inputs = sum(array.nbytes for sample in job.samples[:1] for array in sample.values())
    return external.weight_bytes(model) + inputs >= _LARGE_BYTES


def _was_killed(outcome: Outcome) -> bool:
    """Say whether SIGKILL ended it, which may come from a person as well as from the kernel."""
    failure = outcome.failure
    return bool(failure and failure.stage == "crash" and failure.is_out_of_memory)
