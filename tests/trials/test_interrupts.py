import _thread
import signal
import threading
import time

import pytest

from trt_bisect.trials.interrupts import handling_ctrl_c


@pytest.fixture(autouse=True)
def pythons_own_handler():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    signal.signal(signal.SIGINT, before)


def test_only_the_first_of_two_quick_interrupts_counts():
    with handling_ctrl_c():
        with pytest.raises(KeyboardInterrupt):
            signal.raise_signal(signal.SIGINT)
        signal.raise_signal(signal.SIGINT)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_ctrl_c_just_as_a_condition_is_entered_leaves_its_lock_free():
    lock = threading.Lock()
    lock.acquire()

    def press_and_let_in():
        _thread.interrupt_main()  # Like Ctrl-C on Windows, this does not end a wait for a lock.
        lock.release()

    with handling_ctrl_c(), pytest.raises(KeyboardInterrupt):
        threading.Timer(0.2, press_and_let_in).start()
        with threading.Condition(lock):
            pass
        for _ in range(3000):
            time.sleep(0.01)
    assert not lock.locked()
