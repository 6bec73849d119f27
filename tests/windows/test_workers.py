"""Crashes are told apart, and however a search ends, nothing is left running."""

import faulthandler
import os
import subprocess
import sys

import psutil

from tests import targets
from tests.models import chain, locate, normal, text
from tests.trials.test_workers import wait_for
from trt_bisect import Custom, machine
from trt_bisect.portable.processes import Transcript, start_worker
from trt_bisect.trials.runner import Runner

CHATTY = "import sys; [print(n, file=sys.stderr) for n in range(3000)]"
SCRIPT = """
import ctypes, os, pathlib, subprocess, sys, threading, time
import trt_bisect as tb
from tests import targets
from tests.models import chain

def target(model, inputs, profile):
    if len(model.graph.node) < 4:
        subprocess.Popen([sys.executable, "-c", "import time; time.sleep(600)"])
        pathlib.Path("hung").touch()
        targets.hang()
    return targets.fused("T1", "T2")(model, inputs, profile)

def press_ctrl_c():
    while not os.path.exists("press"):
        time.sleep(0.05)
    ctypes.windll.kernel32.GenerateConsoleCtrlEvent(0, 0)  # To all that share this console.

ctypes.windll.kernel32.SetConsoleCtrlHandler(None, False)
threading.Thread(target=press_ctrl_c, daemon=True).start()
report = tb.bisect(chain(4), target=target)
print(report.verdict, report.is_complete, len(report.findings))
"""


def hung_search(folder):
    """A search in a console of its own, and its processes, once a worker and its helper hang."""
    script = subprocess.Popen(
        [sys.executable, "-c", SCRIPT],
        cwd=folder,
        stdout=subprocess.PIPE,
        text=True,
        creationflags=subprocess.CREATE_NO_WINDOW,
    )
    wait_for((folder / "hung").exists)
    children = psutil.Process(script.pid).children(recursive=True)
    assert len(children) >= 3
    return script, children


def test_ctrl_c_keeps_the_best_result_and_leaves_no_process(tmp_path):
    script, children = hung_search(tmp_path)
    (tmp_path / "press").touch()
    assert script.communicate(timeout=60)[0] == "wrong False 1\n"
    wait_for(lambda: not any(each.is_running() for each in children))


def test_workers_and_their_helpers_die_with_a_killed_parent(tmp_path):
    script, children = hung_search(tmp_path)
    script.kill()
    script.communicate()
    wait_for(lambda: not any(each.is_running() for each in children))


def test_a_crash_is_traced():
    # ctypes would turn an access violation of its own into an exception.
    report = locate(chain(2), target=targets.Planted("T1", effect=faulthandler._read_null))
    assert (report.stage, report.culprit.name) == ("crash", "T1")
    assert "Access violation (STATUS_ACCESS_VIOLATION)" in text(report)


def test_an_abort_is_no_plain_exit_and_its_log_is_kept():
    def target(model, inputs, profile):
        print("last words: Ł")
        os.abort()

    with Runner(Custom(target)) as runner:
        outcome = runner.run(chain(1), [{"x": normal(2, 8)}])
    assert ("Aborted" in outcome.failure.message, outcome.log) == (True, "last words: Ł\n")


def test_a_hang_is_traced_and_leaves_no_process():
    before = set(psutil.Process().children(recursive=True))
    report = locate(chain(2), target=targets.Planted("T1", effect=targets.hang), timeout=2)
    assert (report.stage, report.culprit.name) == ("timeout", "T1")
    assert set(psutil.Process().children(recursive=True)) == before


def test_reading_a_log_does_not_move_its_writer():
    log = Transcript()
    with start_worker([sys.executable, "-uc", CHATTY], log.file) as worker:
        read = b""
        while worker.poll() is None:
            read += log.new()
    assert (read + log.new()).split() == [b"%d" % n for n in range(3000)]
    log.close()


def test_the_memory_is_this_machines():
    assert machine.memory() == psutil.virtual_memory().total
