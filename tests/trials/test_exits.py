"""How a process ended is put in the same words wherever the search is led from."""

import itertools
import signal
import sys

import pytest

from trt_bisect.judge.failures import same_failure
from trt_bisect.trials.exits import describe_exit
from trt_bisect.trials.outcome import Failure, Outcome


def crash(status):
    return Failure("crash", "build", describe_exit(status))


def test_crashes_on_windows_are_told_apart():
    crashes = map(crash, (0xC0000005, 0xC00000FD, 0xC0000409, 0xC0000374, 0xE06D7363, 3))
    assert not any(same_failure(*pair, []) for pair in itertools.combinations(crashes, 2))
    assert describe_exit(0xC0001234).endswith("0xC0001234")


def test_ctrl_c_and_a_lack_of_memory_on_windows_blame_no_node():
    assert "from outside" in Outcome(failure=crash(0xC000013A)).machine_fault
    assert crash(0xC0000017).is_out_of_memory and not crash(0xC0000005).is_out_of_memory


@pytest.mark.skipif(sys.platform != "linux", reason="other systems have other numbers")
@pytest.mark.parametrize("name", ["SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL", "SIGKILL"])
def test_signals_keep_the_words_that_saved_failures_have(name):
    number = signal.Signals[name]
    assert describe_exit(-number) == f"{signal.strsignal(number)} ({name})"
