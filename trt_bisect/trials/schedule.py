"""The one scheduler: steps say what they need, and it runs as much of that at once as pays.

Every method gives what a plain loop would, and with one worker it is that loop. With more, later
items start early, each on a strand of its own, and are cancelled once they are not needed. An
error in a step is raised only when the loop would have come to it. The items are read early.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sized
from functools import partial
from typing import Generic, TypeVar

from trt_bisect.trials import strands
from trt_bisect.trials.strands import Strand, Tick

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Other = TypeVar("_Other")


class _Started(Generic[_Result]):
    def __init__(self, step: Callable[[], _Result], *, tier: int = 0, place: int = 0) -> None:
        self.strand = Strand(strands.current(), tier=tier, place=place)
        self._outcome = self.strand.start(step)
        self.is_done = self._outcome.done

    def has_something(self) -> bool:
        """Say whether it has ended in an error, or in a result other than None."""
        outcome = self._outcome
        return outcome.done() and bool(outcome.exception() or outcome.result() is not None)

    def result(self, tick: Tick) -> _Result:
        self.strand.place = 0
        if not self.is_done():
            strands.wait(self.is_done, tick)
        return self._outcome.result()


def _cancel(started: Iterable[_Started[_Result]]) -> None:
    """End these strands, and wait until they have unwound, so that none outlives its step."""
    left = [each for each in started if not each.is_done()]
    for each in left:
        each.strand.is_cancelled = True
    if left:
        strands.wait(lambda: all(each.is_done() for each in left), is_firm=True)


class Scheduler:
    """Runs the steps that share one backend's workers."""

    def __init__(self, width: Callable[[], int], tick: Tick) -> None:
        """Set up the scheduler.

        `width` gives the number of workers. `tick` raises once the budget is spent.
        """
        self._width, self._tick = width, tick

    def first(
        self, items: Iterable[_Item], test: Callable[[_Item], _Result | None]
    ) -> _Result | None:
        """Give the result for the first item whose result is not None."""
        found = self.position(items, test)
        return found and found[1]

    def position(
        self, items: Iterable[_Item], test: Callable[[_Item], _Result | None]
    ) -> tuple[int, _Result] | None:
        """Give what `first` does, after the number of items that came before."""
        results = self._in_order(items, test, stops=True)
        return None if not results or results[-1] is None else (len(results) - 1, results[-1])

    def each(self, items: Iterable[_Item], step: Callable[[_Item], _Result]) -> list[_Result]:
        """Give the result for every item."""
        return self._in_order(items, step, stops=False)

    def together(
        self, main: Callable[[], _Result], other: Callable[[], _Other]
    ) -> tuple[_Result, _Other]:
        """Run two independent steps. The second gets the workers that the first leaves."""
        with self._beside(other, tier=1, place=0) as second:
            return main(), second()

    def beside(
        self, step: Callable[[], _Result]
    ) -> contextlib.AbstractContextManager[Callable[[], _Result]]:
        """Run a step that the block may turn out to need, and give the call for its result.

        Until that call it has only idle workers. It is cancelled when the block ends.
        """
        return self._beside(step, tier=0, place=1)

    def least(
        self,
        numbers: range,
        test: Callable[[int], _Result | None],
        keep: Callable[[_Result], object],
    ) -> None:
        """Search by halves for the least number whose result is not None.

        Each such result on the way is kept, so the last is that of the least.
        """
        low, high = numbers.start, numbers.stop
        started: dict[int, _Started[_Result | None]] = {}
        try:
            while low < high:
                self._tick()
                middle, width = (low + high) // 2, self._width()
                _cancel([started.pop(n) for n in list(started) if not low <= n < high])
                for place, number in enumerate(itertools.islice(_midpoints(low, high), width)):
                    if number in started:
                        started[number].strand.place = place
                    elif width > 1:
                        started[number] = _Started(partial(test, number), place=place)
                result = started[middle].result(self._tick) if middle in started else test(middle)
                if result is not None:
                    keep(result)
                low, high = (middle + 1, high) if result is None else (low, middle)
        finally:
            _cancel(started.values())

    def wait_until_needed(self) -> None:
        """Wait until the caller's result is sure to be used, before doing what cannot be undone."""
        strand = strands.current()
        strands.wait(lambda: not strand.doubt(), self._tick)

    @contextlib.contextmanager
    def _beside(
        self, step: Callable[[], _Result], *, tier: int, place: int
    ) -> Iterator[Callable[[], _Result]]:
        if self._width() == 1:
            yield strands.Once(step)
            return
        started = _Started(step, tier=tier, place=place)
        try:
            yield partial(started.result, self._tick)
        finally:
            _cancel([started])

    def _in_order(
        self, items: Iterable[_Item], step: Callable[[_Item], _Result], *, stops: bool
    ) -> list[_Result]:
        """Give the results in order. If it `stops`, they end at the first that is not None."""
        steps, results = (partial(step, item) for item in items), list[_Result]()
        started, has_more = deque[_Started[_Result]](), True

        def has_room() -> bool:
            is_decided = stops and any(each.has_something() for each in started)
            return has_more and not is_decided and sum(not x.is_done() for x in started) < width

        try:
            while (has_more or started) and not (stops and results and results[-1] is not None):
                self._tick()
                width = 1 if isinstance(items, Sized) and len(items) <= 1 else self._width()
                if started and started[0].is_done():
                    results.append(started.popleft().result(self._tick))
                elif not has_room():
                    strands.wait(lambda: started[0].is_done() or has_room(), self._tick)
                elif not (call := next(steps, None)):
                    has_more = False
                elif width == 1 and not started:
                    results.append(call())
                else:
                    started.append(_Started(call))
                if stops:
                    for place, each in enumerate(x for x in started if not x.is_done()):
                        each.strand.place = place + started[0].is_done()
        finally:
            _cancel(started)
        return results


ONE_AT_A_TIME = Scheduler(lambda: 1, lambda: None)
"""For tests that change what later ones see."""


def _midpoints(low: int, high: int) -> Iterator[int]:
    """Yield the numbers at which a search by halves may look, the likeliest first."""
    ranges = deque([(low, high)])
    while ranges:
        low, high = ranges.popleft()
        if low < high:
            yield (middle := (low + high) // 2)
            ranges += ((low, middle), (middle + 1, high))
