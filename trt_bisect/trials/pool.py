"""Hand jobs to workers, by rank. Each worker has one thread, which only waits for it."""

import contextlib
import itertools
import logging
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass, field
from typing import TypeAlias

from trt_bisect.backends.base import Capabilities, Job
from trt_bisect.errors import BisectError
from trt_bisect.trials.executor import ExecutorWorker
from trt_bisect.trials.link.worker import LinkedWorker
from trt_bisect.trials.local import LocalWorker
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.strands import Rank
from trt_bisect.trials.waiting import Abandoned

logger = logging.getLogger(__name__)

Worker: TypeAlias = LocalWorker | ExecutorWorker | LinkedWorker

# Ending a build that is no longer wanted costs a new worker: its start, and a slow first build.
_LEAST_RESTART_SECONDS, _RESTART_IN_STARTS = 2.0, 2
# Workers that start together slow each other, and the first few are needed first.
_STARTING_AT_ONCE = 3
# If the spare came last, the first confirmation would wait for all the others to start.
_BEFORE_THE_SPARE = 3


@dataclass(eq=False)
class Task:
    job: Job
    timeout: float | None
    nodes: int
    rank: Callable[[], Rank]
    """It may change while the task is queued."""
    fresh: bool = False
    """Whether it needs a worker that has built nothing."""
    is_lone: bool = False
    """Whether it needs a GPU to itself, if the target times its kernels there."""
    outcome: "Future[Outcome]" = field(default_factory=Future)
    started: float | None = None
    had_company: bool = False
    dropped: float | None = None
    """When it was given up."""

    @property
    def is_dropped(self) -> bool:
        return self.dropped is not None


@dataclass(eq=False)
class _Seat:
    worker: Worker
    number: int
    is_spare: bool
    """A spare is kept fresh, so that a task that needs such a worker does not wait for one."""
    task: Task | None = None
    is_new: bool = True
    is_used: bool = False
    is_stale: bool = False
    is_closed: bool = False


class Pool:
    def __init__(self, make_worker: Callable[[int], Worker], timeout: float | None) -> None:
        self._make_worker = make_worker
        self.timeout = timeout
        """That of a build, by which the start of a worker is limited too."""
        self._changed = threading.Condition()
        self._starting = threading.Semaphore(_STARTING_AT_ONCE)
        self._queue: list[Task] = []
        self._seats: list[_Seat] = []
        self._threads: dict[_Seat, threading.Thread] = {}
        self.capabilities: Future[Capabilities] = Future()
        self.most = float("inf")
        """Lowered for good when a worker cannot start, or builds get in each other's way."""
        self._restart_seconds = _LEAST_RESTART_SECONDS
        self.sizes: list[int] = []
        """The number of nodes in each build that was started."""

    def grow(self, width: int, *, with_spare: bool = True) -> None:
        """Start workers up to this many, without waiting for them."""
        with self._changed:
            self._add_seats(min(width, _BEFORE_THE_SPARE))
            has_room = with_spare and width > 2 and max(width, len(self._seats)) < self.most
            if has_room and not any(x.is_spare for x in self._seats):
                self._add_seat(is_spare=True)
            self._add_seats(width)

    def put(self, task: Task, width: int) -> None:
        """Queue a task, and start as many workers as there is work for."""
        with self._changed:
            self._queue = [*(each for each in self._queue if not each.is_dropped), task]
            busy = sum(seat.task is not None for seat in self._seats)
            self.grow(min(width, busy + len(self._queue)))
            self._changed.notify_all()

    def drop(self, task: Task) -> None:
        """Give up a task. One that is running gets as long to end as a new worker would cost."""
        with self._changed:
            task.dropped = time.monotonic()
            self._changed.notify_all()

    def release_idle(self, keep: int) -> None:
        """End the idle workers beyond the first few, without waiting for them."""
        with self._changed:
            for seat in self._seats[keep:]:
                seat.is_closed = seat.task is None
            self._seats = [seat for seat in self._seats if not seat.is_closed]
            self._changed.notify_all()

    def renew(self) -> None:
        """Replace each worker that has built something, before its next task."""
        with self._changed:
            for seat in self._seats:
                seat.is_stale = seat.is_used
            self._changed.notify_all()

    def narrow(self) -> None:
        """Go on with one worker. Any others are ended, which gives their memory back."""
        if self.most > 1 or len(self._seats) > 1:
            self.most = 1
            self.close()

    def close(self) -> None:
        """End every worker. Tasks that were running or queued end in Abandoned."""
        self._end_beyond(0)

    def reset(self, keep: int) -> bool:
        """Get ready for another search with up to `keep` idle workers. Say if any is left."""
        self._end_beyond(keep)
        self.most, self.sizes = float("inf"), []
        started = self.capabilities
        return bool(self._seats) and started.done() and not started.exception()

    def _end_beyond(self, keep: int) -> None:
        """End the workers past the first few or from the first busy one, and wait for that."""
        with self._changed:
            idle = list(itertools.takewhile(lambda x: x.task is None, self._seats[:keep]))
            for seat in self._seats[len(idle) :]:
                seat.is_closed = True
            self._seats = idle
            for task in self._queue:
                task.outcome.set_exception(Abandoned())
            self._queue.clear()
            self._changed.notify_all()
        for seat in [each for each in list(self._threads) if each.is_closed]:
            self._threads[seat].join()
            del self._threads[seat]

    def _add_seats(self, width: int) -> None:
        while sum(not seat.is_spare for seat in self._seats) < min(width, self.most):
            self._add_seat(is_spare=False)

    def _add_seat(self, *, is_spare: bool) -> None:
        seat = _Seat(self._make_worker(len(self._seats)), len(self._seats), is_spare)
        for other in self._seats:
            if task := other.task:
                task.had_company = True
        self._seats.append(seat)
        self._threads[seat] = threading.Thread(target=self._serve, args=[seat], daemon=True)
        self._threads[seat].start()

    def _serve(self, seat: _Seat) -> None:
        try:
            while not seat.is_closed:
                if seat.is_stale or (seat.is_spare and seat.is_used):
                    seat.worker.stop()
                    seat.is_stale = seat.is_used = False
                error = self._start(seat)
                if task := self._take(seat):
                    self._run(seat, task, error)
        except Abandoned:
            pass
        finally:
            seat.worker.stop()

    def _start(self, seat: _Seat) -> Exception | None:
        """Start a worker, and give its error. Only the last that cannot start ends the search."""
        try:
            with self._starting if seat.is_new else contextlib.nullcontext():
                if seat.is_closed:
                    raise Abandoned
                seat.is_new, started = False, time.monotonic()
                capabilities = seat.worker.start(lambda: seat.is_closed, self.timeout)
            with self._changed:
                if not self.capabilities.done():
                    seconds = _RESTART_IN_STARTS * (time.monotonic() - started)
                    self._restart_seconds = max(self._restart_seconds, seconds)
                    self.capabilities.set_result(capabilities)
            if not capabilities.is_like(self.capabilities.result()):
                raise BisectError(
                    f"A new worker has {capabilities.description}, unlike the first. "
                    "Check the GPU and its free memory."
                )
        except Abandoned:
            raise
        except Exception as error:
            seat.worker.stop()
            with self._changed:
                others = [x for x in self._seats if x is not seat and not x.is_spare]
                if others and not seat.is_closed:
                    logger.info("Going on with %d workers: %s", len(others), error)
                    self._seats.remove(seat)
                    self.most, seat.is_closed = len(others), True
                    self._changed.notify_all()
                elif not self.capabilities.done():
                    self.capabilities.set_exception(error)
            return error
        return None

    def _take(self, seat: _Seat) -> Task | None:
        with self._changed:
            while not seat.is_closed and not seat.is_stale:
                if task := self._next_for(seat):
                    self._queue.remove(task)
                    self._assign(seat, task)
                    return task
                self._changed.wait()
        return None

    def _next_for(self, seat: _Seat) -> Task | None:
        """Choose the task of least rank that suits the seat, if it may start now."""
        has_spare = any(each.is_spare for each in self._seats)
        wanted = sorted((x for x in self._queue if not x.is_dropped), key=lambda x: x.rank())
        running = [x.task for x in self._seats if x.task and self._share_timings(x, seat)]
        if any(each.is_lone for each in running):
            return None
        for task in wanted:
            # Later tasks wait too, or the GPU might never be free.
            if task.is_lone and running:
                return None
            if task.fresh == seat.is_spare or not has_spare:
                return task
        return None

    def _share_timings(self, first: _Seat, second: _Seat) -> bool:
        """Say whether both workers time their kernels on the same GPU."""
        started = self.capabilities
        gpus = started.result().timing_gpus if started.done() and not started.exception() else 0
        return bool(gpus) and (first.number - second.number) % gpus == 0

    def _assign(self, seat: _Seat, task: Task) -> None:
        seat.task, task.started = task, time.monotonic()
        task.had_company = len(self._seats) > 1

    def _run(self, seat: _Seat, task: Task, error: Exception | None) -> None:
        def is_unwanted() -> bool:
            waited = 0 if task.dropped is None else time.monotonic() - task.dropped
            return seat.is_closed or waited > self._restart_seconds

        try:
            if error:
                raise error
            seat.is_used, capabilities = True, self.capabilities.result()
            with self._changed:
                self.sizes += [task.nodes] * capabilities.builds_for(task.job)
            outcome: Outcome | Exception = seat.worker.run(
                task.job, task.timeout, is_unwanted, fresh=task.fresh
            )
        except Exception as raised:
            outcome = raised
        with self._changed:
            seat.task = None
            self._changed.notify_all()
        if not error:
            ending = outcome.failure or "ran" if isinstance(outcome, Outcome) else repr(outcome)
            seconds = time.monotonic() - (task.started or 0)
            logger.debug(
                "%s: %d nodes, %.2f s, %s", capabilities.description, task.nodes, seconds, ending
            )
        if isinstance(outcome, Outcome):
            task.outcome.set_result(outcome)
        else:
            task.outcome.set_exception(outcome)
