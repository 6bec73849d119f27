"""Long work shows its progress to a person, and to nothing else."""

import contextlib
import os
import re
import subprocess
import sys

import pytest

from tests.models import ROOT

SCRIPT = """
import logging, multiprocessing, time, warnings
import numpy as np
import trt_bisect as tb
from tests import models, targets

def settings():
    loggers = logging.root, logging.getLogger("trt_bisect")
    start = multiprocessing.get_start_method(allow_none=True)
    return [(x.level, x.handlers[:]) for x in loggers], np.geterr(), np.get_printoptions(), start

def slow(model, inputs, profile):
    time.sleep(1.5 * (len(model.graph.output) > 1))
    return targets.healthy(model, inputs, profile)

before = settings()
report = tb.bisect(models.chain(3), target=slow)
report._repr_html_()
assert settings() == before
"""
LINE = r"\w[\w ]+(?: \(\d+ of \d+ [\w ]+ left\))?: builds \d+, nodes left 3, \d+ s"


def test_a_pipe_gets_nothing():
    done = subprocess.run([sys.executable, "-c", SCRIPT], cwd=ROOT, capture_output=True)
    assert (done.returncode, done.stdout, done.stderr) == (0, b"", b"")


def test_a_terminal_gets_one_line_that_goes():
    ours, theirs = pytest.importorskip("pty").openpty()
    shown = b""
    with subprocess.Popen([sys.executable, "-c", SCRIPT], cwd=ROOT, stderr=theirs) as process:
        os.close(theirs)
        with contextlib.suppress(OSError):
            while chunk := os.read(ours, 4096):
                shown += chunk
    os.close(ours)
    assert process.returncode == 0
    assert re.search(LINE, shown.decode())
    assert b"\n" not in shown and shown.endswith(b" \r")


def test_a_notebook_gets_one_line_that_goes():
    manager, kernel = pytest.importorskip("jupyter_client.manager").start_new_kernel(cwd=ROOT)
    messages = []
    try:
        reply = kernel.execute_interactive(SCRIPT, output_hook=messages.append, timeout=120)
    finally:
        kernel.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok"
    assert [each["msg_type"] for each in messages].count("display_data") == 1
    *lines, last = (x["content"]["data"]["text/plain"] for x in messages if "data" in x["content"])
    assert re.fullmatch(LINE, lines[-1]) and last == ""
