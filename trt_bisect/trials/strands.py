"""Threads that take turns, so that steps can wait side by side and still share plain objects.

One strand runs at a time, and gives up its turn only in `wait`. So code between two waits needs no
lock. What is computed across a wait, and shared, needs `lazy` or `Lock` from here: a lock of
Python's own would block the strand that has the turn, and with it all the others.
"""

import contextvars
import itertools
import math
import threading
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, Generic, TypeAlias, TypeVar, overload

_Result = TypeVar("_Result")
Rank: TypeAlias = tuple[int, float, int]
# Called many times a second during a wait. It may raise, which ends the wait.
Tick: TypeAlias = Callable[[], None]

_TICK_SECONDS = 0.05
_WORTH_A_THREAD = 2**22
_serials = itertools.count()
_here = threading.local()


class Cancelled(BaseException):
    """Ends a strand whose result is no longer wanted, by being raised in it."""


class Strand:
    """Runs one thread of a search. The caller's own thread is the one with no parent."""

    def __init__(self, parent: "Strand | None" = None, *, tier: int = 0, place: int = 0) -> None:
        self.parent, self._serial = parent, next(_serials)
        self.turns: _Turns = parent.turns if parent else _Turns(self)
        self.tier: int = tier + (parent.tier if parent else 0)
        self.place = place
        """How many other results may yet make this one needless."""
        self.waiters: list[Strand] = []
        """Those that need a lock which it holds."""
        self.is_cancelled = False
        self.is_ready: Callable[[], bool] = lambda: True
        self.tick: Tick | None = None
        self.has_turn = threading.Event()

    def rank(self) -> Rank:
        """Give the key by which strands get their turn, and their builds a worker. Least first."""
        return self.tier, self.doubt(), self._serial

    def doubt(self, asking: tuple["Strand", ...] = ()) -> float:
        """Say how far it is from being needed for sure, which is 0."""
        if self in asking:
            return math.inf
        asking = (*asking, self)
        own = self.place + (self.parent.doubt(asking) if self.parent else 0)
        return min([own, *(each.doubt(asking) for each in tuple(self.waiters))]) if own else 0

    def start(self, step: Callable[[], _Result]) -> Future[_Result]:
        """Run the step in a new thread. It begins once the caller waits."""
        outcome = Future[_Result]()

        def work() -> None:
            _here.strand = self
            self.has_turn.wait()
            try:
                if self.is_cancelled:
                    raise Cancelled
                outcome.set_result(step())
            except BaseException as error:
                outcome.set_exception(error)
            self.turns.hand_over()

        threading.Thread(target=contextvars.copy_context().run, args=[work], daemon=True).start()
        self.turns.enter(self)
        return outcome


class _Turns:
    """Gives the turn to the ready strand of least rank, whenever none has it."""

    def __init__(self, holder: Strand) -> None:
        self._lock = threading.RLock()
        self.holder: Strand | None = holder
        self._waiting: set[Strand] = set()

    def enter(self, strand: Strand) -> None:
        with self._lock:
            self._waiting.add(strand)

    def hand_over(self, waiter: Strand | None = None) -> None:
        with self._lock:
            if waiter:
                waiter.has_turn.clear()
                self._waiting.add(waiter)
            self.holder = None
            self.wake()

    def wake(self) -> None:
        """Look again for a strand that is ready. Any thread may call it."""
        with self._lock:
            ready = [] if self.holder else [each for each in self._waiting if each.is_ready()]
            if ready:
                self.holder = min(ready, key=Strand.rank)
                self._waiting.remove(self.holder)
                self.holder.has_turn.set()

    def tick(self, own: Tick | None) -> None:
        with self._lock:
            tick = own or next(filter(None, (each.tick for each in self._waiting)), None)
        if tick:
            tick()
        self.wake()

    def take_back(self, strand: Strand) -> None:
        """Get the turn for a strand whose wait has been interrupted at any point."""
        with self._lock:
            if self.holder:
                self._waiting.discard(self.holder)
                self.holder.has_turn.set()
            if self.holder is strand:
                return
            strand.is_ready = lambda: True
            self.wake()
        strand.has_turn.wait()


def current() -> Strand:
    if not hasattr(_here, "strand"):
        _here.strand = Strand()
    strand: Strand = _here.strand
    return strand


def wait(until: Callable[[], bool], tick: Tick | None = None, *, is_firm: bool = False) -> None:
    """Let other strands run until that holds. Raises Cancelled, unless the wait `is_firm`.

    Any thread may call `until`, so it must only read. Ticks are made by the caller's own thread,
    which is also the one that gets Ctrl-C.
    """
    strand = current()
    strand.is_ready = until if is_firm else lambda: strand.is_cancelled or until()
    strand.tick = tick
    try:
        strand.turns.hand_over(strand)
        while not strand.has_turn.wait(None if strand.parent or is_firm else _TICK_SECONDS):
            strand.turns.tick(tick)
    except BaseException:
        strand.turns.take_back(strand)
        raise
    finally:
        strand.is_ready, strand.tick = lambda: True, None
    if strand.is_cancelled and not is_firm:
        raise Cancelled


def wait_for(future: Future[_Result], tick: Tick | None = None) -> _Result:
    """Give the result of work that is done outside the strands, and let them run until then."""
    turns = current().turns
    future.add_done_callback(lambda _: turns.wake())
    wait(future.done, tick)
    return future.result()


def aside(work: Callable[[], _Result], nbytes: int) -> _Result:
    """Do arithmetic on so many bytes, and let other strands run meanwhile if that takes long.

    NumPy lets go of Python's lock, so they share the cores. The work must not wait, and no other
    strand may change what it reads. It always runs to its end.
    """
    if nbytes < _WORTH_A_THREAD:
        return work()
    turns = current().turns
    with ThreadPoolExecutor(1) as thread:
        done = thread.submit(work)
        done.add_done_callback(lambda _: turns.wake())
        wait(done.done, is_firm=True)
    return done.result()


class Lock:
    """Keeps other strands out of a block that waits. Its holder may enter again."""

    def __init__(self) -> None:
        self._holders: list[Strand] = []

    def __enter__(self) -> None:
        strand = current()
        while self._holders and (holder := self._holders[0]) is not strand:
            holder.waiters.append(strand)
            try:
                wait(lambda: self._holders[:1] != [holder])
            finally:
                holder.waiters.remove(strand)
        self._holders.append(strand)

    def __exit__(self, *_: object) -> None:
        self._holders.pop()


class Once(Generic[_Result]):
    """Holds a value that the first strand to ask computes.

    If that strand is cancelled, the next one does.
    """

    def __init__(self, compute: Callable[[], _Result]) -> None:
        self._compute: Callable[[], _Result] | None = compute
        self._lock = Lock()
        self.so_far: _Result | None = None

    def __call__(self) -> _Result:
        with self._lock:
            if self._compute:
                self.so_far, self._compute = self._compute(), None
        return self.so_far  # type: ignore[return-value]


class lazy(Generic[_Result]):
    """Stands in for `functools.cached_property`, which holds one of Python's locks up to 3.11."""

    def __init__(self, compute: Callable[[Any], _Result]) -> None:
        self._compute, self.__doc__ = compute, compute.__doc__
        self._locks: dict[int, Lock] = {}

    @overload
    def __get__(self, instance: None, owner: type) -> "lazy[_Result]": ...
    @overload
    def __get__(self, instance: object, owner: type) -> _Result: ...
    def __get__(self, instance: object, owner: type) -> Any:
        if instance is None:
            return self
        known, name = vars(instance), self._compute.__name__
        with self._locks.setdefault(id(instance), Lock()):
            if name not in known:
                known[name] = self._compute(instance)
        self._locks.pop(id(instance), None)
        return known[name]
