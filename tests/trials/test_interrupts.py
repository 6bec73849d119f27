import signal

import pytest

from trt_bisect.trials.interrupts import ignoring_repeats


def test_only_the_first_of_two_quick_interrupts_counts():
    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with ignoring_repeats():
            with pytest.raises(KeyboardInterrupt):
                signal.raise_signal(signal.SIGINT)
            signal.raise_signal(signal.SIGINT)
        assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    finally:
        signal.signal(signal.SIGINT, before)
