"""Hand jobs to workers. Each worker has one thread, which only waits for it."""

import contextlib
import logging
import threading
import time
from collections import deque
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
from trt_bisect.trials.waiting import Abandoned

logger = logging.getLogger(__name__)

Worker: TypeAlias = LocalWorker | ExecutorWorker | LinkedWorker

# Ending a build that is no longer wanted costs a new worker, which takes about this long.
_RESTART_SECONDS = 2.0
# Workers that start together slow each other, and the first few are needed first.
_STARTING_AT_ONCE = 3
# If the spare came last, the first confirmation would wait for all the others to start.
_BEFORE_THE_SPARE = 3


@dataclass(eq=False)
class Task:
    job: Job
    timeout: float | None
    nodes: int
    fresh: bool = False
    """Whether it needs a worker that has built nothing."""
    outcome: "Future[Outcome]" = field(default_factory=Future)
    started: float | None = None
    had_company: bool = False
    is_dropped: bool = False

    def drop(self) -> None:
        """Takes no lock, since the garbage collector may call it anywhere."""
        self.is_dropped = True


@dataclass(eq=False)
class _Seat:
    worker: Worker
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
        self._queue: deque[Task] = deque()
        self._seats: list[_Seat] = []
        self._threads: list[threading.Thread] = []
        self.capabilities: Future[Capabilities] = Future()
        self.most = float("inf")
        """Lowered for good when a worker cannot start, or builds get in each other's way."""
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

    def put(self, task: Task, width: int, *, first: bool) -> None:
        """With `first`, a task that is already queued moves to the front."""
        with self._changed:
            if task.started is not None or task.outcome.done():
                return
            self._queue = deque(x for x in self._queue if x is not task and not x.is_dropped)
            self._queue.insert(0 if first else len(self._queue), task)
            busy = sum(seat.task is not None for seat in self._seats)
            self.grow(min(width, busy + len(self._queue)))
            self._changed.notify_all()

    def release_idle(self, keep: int) -> None:
        """Does not wait for them to end."""
        with self._changed:
            for seat in self._seats[keep:]:
                seat.is_closed = seat.task is None
            self._seats = [seat for seat in self._seats if not seat.is_closed]
            self._changed.notify_all()

    def renew(self) -> None:
        """No later task runs in a process that has built something by now."""
        with self._changed:
            for seat in self._seats:
                seat.is_stale = seat.is_used
            self._changed.notify_all()

    def close(self) -> None:
        """End every worker. Tasks that were running or queued end in Abandoned."""
        with self._changed:
            for seat in self._seats:
                seat.is_closed = True
            self._seats.clear()
            for task in self._queue:
                task.outcome.set_exception(Abandoned())
            self._queue.clear()
            self._changed.notify_all()
        while self._threads:
            self._threads[-1].join()
            self._threads.pop()

    def _add_seats(self, width: int) -> None:
        while sum(not seat.is_spare for seat in self._seats) < min(width, self.most):
            self._add_seat(is_spare=False)

    def _add_seat(self, *, is_spare: bool) -> None:
        seat = _Seat(self._make_worker(len(self._seats)), is_spare)
        for other in self._seats:
            if task := other.task:
                task.had_company = True
        self._seats.append(seat)
        self._threads.append(threading.Thread(target=self._serve, args=[seat], daemon=True))
        self._threads[-1].start()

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
        """A worker that cannot start leaves the others to it. The last one reports why."""
        try:
            with self._starting if seat.is_new else contextlib.nullcontext():
                if seat.is_closed:
                    raise Abandoned
                seat.is_new = False
                capabilities = seat.worker.start(lambda: seat.is_closed, self.timeout)
            with self._changed:
                if not self.capabilities.done():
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
                has_spare = any(each.is_spare for each in self._seats)
                for task in self._queue:
                    if not task.is_dropped and (task.fresh == seat.is_spare or not has_spare):
                        self._queue.remove(task)
                        self._assign(seat, task)
                        return task
                self._changed.wait()
        return None

    def _assign(self, seat: _Seat, task: Task) -> None:
        seat.task, task.started = task, time.monotonic()
        task.had_company = len(self._seats) > 1

    def _run(self, seat: _Seat, task: Task, error: Exception | None) -> None:
        def is_unwanted() -> bool:
            is_long = time.monotonic() - (task.started or 0) > _RESTART_SECONDS
            return seat.is_closed or (task.is_dropped and (is_long or len(self._seats) == 1))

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
        seat.task = None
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
