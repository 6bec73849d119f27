"""Wait for a worker, a link or an executor in a way that can always be given up."""

import contextlib
import math
import threading
import time
from collections.abc import Callable, Iterator
from concurrent import futures
from typing import TypeVar

from trt_bisect.trials.budget import MachineFault

_Result = TypeVar("_Result")

POLL_SECONDS = 0.02
# Loading a runtime is no part of a build, and may take longer than a short time-out.
SECONDS_TO_START = 10.0


class Abandoned(Exception):
    """Ends a wait for something that is no longer wanted."""


def start_limit(timeout: float | None) -> float:
    """Give the seconds that a worker may take to start."""
    return math.inf if timeout is None else timeout + SECONDS_TO_START


@contextlib.contextmanager
def starting(
    is_unwanted: Callable[[], bool], timeout: float | None
) -> Iterator[Callable[[], bool]]:
    """Yield an `is_unwanted` that also gives up on a start that hangs, which is no node's fault."""
    limit = start_limit(timeout)
    end = time.monotonic() + limit
    try:
        yield lambda: is_unwanted() or time.monotonic() > end
    except Abandoned:
        if is_unwanted():
            raise
        raise MachineFault(
            f"waited {limit:g} s in vain for a worker to start, which is all that "
            f"timeout={timeout:g} allows"
        ) from None


def abandonable(call: Callable[[], _Result], is_unwanted: Callable[[], bool]) -> _Result:
    """Make a call that may block for good in a thread, which is left behind if it is unwanted."""
    outcome = futures.Future[_Result]()

    def work() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    while not futures.wait([outcome], POLL_SECONDS).done:
        if is_unwanted():
            raise Abandoned
    return outcome.result()
