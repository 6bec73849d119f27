"""A far side that stalls outlasts no limit, blames no node and leaves no process."""

import sys
import threading
import time
from concurrent.futures import Future
from dataclasses import dataclass

import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, locate, normal, text
from tests.pythons import left_running, through_shell, upset
from tests.trials.link.test_other_python import HEALTHY, heavy
from trt_bisect.trials import waiting
from trt_bisect.trials.budget import Budget, BudgetSpent, MachineFault
from trt_bisect.trials.link import connection
from trt_bisect.trials.runner import Runner
from trt_bisect.trials.workers import Workers

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a POSIX shell and /proc")

# Passes on the first 500 kB, and then reads no more. With the file $1 gone, it passes on all.
RELAY = """import os, sys, time
left = 500_000 if os.path.exists(sys.argv[1]) else float("inf")
while left > 0 and (data := os.read(0, 2**16)):
    left -= os.write(1, data)
if left <= 0:
    sys.argv[2:] and os.remove(sys.argv[1])
    time.sleep(60)
"""


@pytest.fixture(autouse=True)
def ends_soon_and_leaves_nothing(tmp_path, monkeypatch):
    monkeypatch.setattr(connection, "_LEAST_PATIENCE", 1.0)
    started = time.monotonic()
    yield
    assert time.monotonic() - started < 45  # Each stall lasts 60 s.
    assert left_running(tmp_path) == []


@dataclass(frozen=True)
class HangsAtItsStart(targets.Compiled):
    def _start(self, worker):
        time.sleep(60)


class NeverAnswers:
    def submit(self, *_):
        return Future()


class BlocksInSubmit:
    def submit(self, *_):
        threading.Event().wait(60)


def hung_runner(kind, folder, **limits):
    if kind == "python":
        python = through_shell(f"export TMPDIR={folder}; sleep 60 & exec sleep 60")
        return Runner(tb.TensorRT(python=python), **limits)
    return Runner(HangsAtItsStart(targets.healthy), workers=Workers(1, kind and kind()), **limits)


@pytest.mark.parametrize("kind", [None, "python", NeverAnswers, BlocksInSubmit])
def test_a_start_that_hangs_honours_each_limit(kind, tmp_path, monkeypatch):
    monkeypatch.setattr(waiting, "SECONDS_TO_START", 0.1)
    for limits, words in (
        ({"budget": Budget(0.3)}, "max_seconds=0.3"),
        ({"timeout": 0.2}, "timeout=0.2 allows"),
    ):
        with pytest.raises(BudgetSpent, match=words), hung_runner(kind, tmp_path, **limits) as hung:
            hung.run(chain(1), [{"x": normal(2, 8)}])


class FreezesWhenIdle:
    """Its worker stops after the first job, and so never reads the next."""

    def __call__(self, model, inputs, profile):
        import os
        import signal

        threading.Timer(0.1, os.kill, [os.getpid(), signal.SIGSTOP]).start()
        return targets.healthy(model, inputs, profile)


def test_a_worker_that_stops_reading_times_out():
    with Runner(tb.Custom(FreezesWhenIdle())) as runner:
        assert runner.run(chain(1), [{"x": normal(2, 8)}]).failure is None
        time.sleep(0.5)
        runner.timeout = 0.3
        failure = runner.run(chain(1, "512, 4096"), [{"x": normal(512, 4096)}]).failure
    assert failure.stage == "timeout"


def stalling(folder, *flags):
    (folder / "relay.py").write_text(RELAY)
    (folder / "stalls").touch()
    relay = f'"$1" -S {folder}/relay.py {folder}/stalls {" ".join(flags)}'
    return tb.TensorRT(python=through_shell(f'export TMPDIR={folder}; {relay} | "$@"'))


def test_a_link_that_stops_reading_is_no_finding(rtx, tmp_path):
    report = locate(heavy(), target=stalling(tmp_path), timeout=1)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "a lost connection" in text(report)


def test_a_link_that_stalls_once_is_made_again(rtx, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(connection, "_MOST_PATIENCE", 3.0)
    assert locate(heavy(), target=stalling(tmp_path, "once")).verdict in HEALTHY
    assert "it read nothing for 3 s" in caplog.text


@pytest.mark.parametrize(
    ("process", "words"), [("os.getpid()", "its worker froze"), ("os.getppid()", "no answer")]
)
def test_a_frozen_far_side_is_no_time_out(rtx, tmp_path, process, words, monkeypatch, caplog):
    monkeypatch.setattr("trt_bisect.trials.runner._TRIES_ON_A_FAULTY_MACHINE", 1)
    python = ["env", f"TMPDIR={tmp_path}", sys.executable]
    target = upset(tmp_path, f"os.kill({process}, signal.SIGSTOP)", python)
    with pytest.raises(MachineFault, match="a lost connection"), Runner(target, 1) as runner:
        runner.run(chain(1), [{"x": normal(2, 8)}])
    assert words in caplog.text
