"""The scheduler gives what a plain loop would, however the work beneath it is timed."""

import random
import threading
import time
from concurrent.futures import Future

import pytest

from trt_bisect.trials import strands
from trt_bisect.trials.budget import BudgetSpent
from trt_bisect.trials.schedule import Scheduler


def scheduler(width, tick=lambda: None):
    return Scheduler(lambda: width, tick)


def after(seconds, result=None):
    """Wait as for a build, which ends in another thread."""
    future = Future()
    timer = threading.Timer(seconds, future.set_result, [result])
    timer.start()
    try:
        return strands.wait_for(future)
    finally:
        timer.cancel()


@pytest.mark.parametrize("seed", range(8))
def test_nested_steps_give_what_loops_would(seed):
    rng = random.Random(seed)
    rows = [[rng.random() < 0.2 for _ in range(rng.randrange(6))] for _ in range(6)]

    def search(schedule):
        def in_row(row):
            return schedule.position(row, lambda x: after(rng.random() / 200, x or None))

        kept = []
        schedule.least(
            range(40), lambda n: after(0.001, n if n % 7 > seed % 6 else None), kept.append
        )
        return schedule.each(rows, in_row), schedule.position(rows, in_row), kept

    assert search(scheduler(1)) == search(scheduler(3)) == search(scheduler(8))


def test_no_more_run_at_once_than_there_are_workers():
    running, seen = set(), []

    def step(number):
        running.add(number)
        seen.append(len(running))
        after(0.02)
        running.remove(number)

    scheduler(3).each(range(9), step)
    assert max(seen) == 3


def test_the_losers_have_unwound_when_the_first_is_known():
    begun, ended = [], []

    def test(number):
        begun.append(number)
        try:
            while not number and len(begun) < 4:  # On a busy machine, a loser may start late.
                after(0.01)
            return after(60 if number else 0.01, number)
        finally:
            ended.append(number)

    assert scheduler(4).first(range(100), test) == 0
    assert sorted(ended) == [0, 1, 2, 3]


def test_an_error_counts_only_if_the_loop_would_have_come_to_it():
    def test(number):
        return after(0.02, number or None) if number < 2 else 1 / 0

    assert scheduler(4).first([0, 1, 2], test) == 1
    with pytest.raises(ZeroDivisionError):
        scheduler(4).first([0, 2, 1], test)


@pytest.mark.parametrize(("width", "calls"), [(1, []), (2, ["started"])])
def test_a_step_beside_is_taken_unasked_only_with_workers_to_spare(width, calls):
    made = []
    with scheduler(width).beside(lambda: made.append("started") or after(60)):
        after(0.01)
    assert made == calls


def test_the_first_of_two_steps_outranks_the_second_even_with_its_guesses():
    schedule, ranks = scheduler(4), {}

    def note(name):
        ranks[name] = strands.current().rank()
        after(0.01)

    schedule.together(lambda: schedule.first(["sure", "guess"], note), lambda: note("second"))
    assert sorted(ranks, key=ranks.get) == ["sure", "guess", "second"]


def test_a_shared_value_is_computed_once_and_survives_a_cancelled_first_try():
    tries = []

    class Shared:
        @strands.lazy
        def value(self):
            tries.append(len(tries))
            return after(0.05, len(tries))

    schedule, shared = scheduler(4), Shared()
    with schedule.beside(lambda: shared.value):
        after(0.001)
    assert schedule.each(range(3), lambda _: shared.value) == [2, 2, 2]


def test_a_guess_is_no_longer_one_when_a_sure_step_waits_for_its_value():
    def when_needed():
        strand = strands.current()
        strands.wait(lambda: not strand.doubt())
        return "value"

    value = strands.Once(when_needed)
    with scheduler(2).beside(value):
        after(0.001)
        assert value() == "value"


@pytest.mark.parametrize("width", [1, 4])
@pytest.mark.parametrize("stop", [BudgetSpent, KeyboardInterrupt])
def test_a_stop_ends_steps_that_never_wait_and_leaves_no_thread(width, stop):
    end, before = time.monotonic() + 0.1, set(threading.enumerate())

    def tick():
        if time.monotonic() > end:
            raise stop

    with pytest.raises(stop):
        scheduler(width, tick).first(iter(int, 1), lambda _: None)
    for thread in set(threading.enumerate()) - before:
        thread.join(5)
        assert not thread.is_alive()


def test_long_arithmetic_of_several_steps_runs_at_once():
    both = threading.Barrier(2, timeout=30)
    places = scheduler(2).each(range(2), lambda _: strands.aside(both.wait, 2**30))
    assert sorted(places) == [0, 1]


def test_a_cancelled_step_finishes_its_arithmetic_first():
    begun, finished = threading.Event(), []

    def work():
        begun.set()
        time.sleep(0.1)
        finished.append(True)

    with scheduler(2).beside(lambda: strands.aside(work, 2**30)):
        while not begun.is_set():
            after(0.01)
    assert finished
