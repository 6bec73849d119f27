"""Whatever the target does, the user's process survives and nothing is left running."""

import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass

import numpy as np
import psutil
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import ROOT, chain, node_names, normal
from tests.targets import Planted
from trt_bisect.backends.base import Capabilities
from trt_bisect.trials.runner import Runner

pytestmark = pytest.mark.real_workers

SCRIPT = """
import os, subprocess, sys
from dataclasses import dataclass
from trt_bisect.backends.base import Capabilities
import trt_bisect as tb
from tests import targets
from tests.models import chain

def target(model, inputs, profile):
    print("chatter on standard output")
    if len(model.graph.node) <= 2 and sys.argv[1] == "hang":
        helper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"])
        with open("pids.tmp", "w") as file:
            file.write(f"{os.getpid()} {helper.pid}")
        os.rename("pids.tmp", "pids")
        targets.hang()
    return targets.fused("T5", "T6")(model, inputs, profile)

print("started", flush=True)
report = tb.bisect(chain(16), target=target)
size = len(report.reproducer.model.graph.node)
print(report.verdict, report.culprit and report.culprit.name, size)
"""


def start_script(folder, mode):
    (folder / "script.py").write_text(SCRIPT)
    path = os.pathsep.join([str(ROOT), os.environ.get("PYTHONPATH", "")])
    return subprocess.Popen(
        [sys.executable, "script.py", mode],
        cwd=folder,
        env=os.environ | {"PYTHONPATH": path},
        stdout=subprocess.PIPE,
        text=True,
        # A shell makes background jobs ignore Ctrl-C.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def wait_for(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.05)


def is_gone(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_script_with_no_main_guard(tmp_path):
    output, _ = start_script(tmp_path, "run").communicate(timeout=120)
    assert output == "started\nwrong T6 2\n"


def test_ctrl_c_keeps_the_best_result_and_leaves_no_process(tmp_path):
    script = start_script(tmp_path, "hang")
    wait_for((tmp_path / "pids").exists)
    children = psutil.Process(script.pid).children(recursive=True)
    assert len(children) >= 3
    script.send_signal(signal.SIGINT)
    verdict, culprit, size = script.communicate(timeout=60)[0].split()[1:]
    assert (verdict, culprit) == ("wrong", "None")
    assert int(size) < 16
    wait_for(lambda: all(map(is_gone, children)))


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux ends a child with its parent")
def test_workers_die_with_a_killed_parent(tmp_path):
    script = start_script(tmp_path, "hang")
    wait_for((tmp_path / "pids").exists)
    workers = psutil.Process(script.pid).children()
    helper = psutil.Process(int((tmp_path / "pids").read_text().split()[1]))
    script.kill()
    script.wait()
    helper.kill()
    assert workers
    wait_for(lambda: all(map(is_gone, workers)))


def test_a_hang_is_bisected():
    report = tb.bisect(chain(), target=Planted("T2", effect=targets.hang), timeout=1.5)
    assert (report.verdict, report.stage, report.culprit.name) == ("fails", "timeout", "T2")
    assert node_names(report) == ["T2"]


def test_an_exit_is_a_crash_and_its_log_is_kept():
    def last_words():
        print("last words")
        os._exit(3)

    before = set(psutil.Process().children())
    report = tb.bisect(chain(), target=Planted("T1", effect=last_words))
    assert (report.stage, report.culprit.name) == ("crash", "T1")
    assert "last words" in report.log
    assert set(psutil.Process().children()) == before


def test_a_poisoned_worker_is_replaced():
    def target(model, inputs, profile):
        if targets.find(model, "T3") or os.environ.get("POISONED"):
            os.environ["POISONED"] = "yes"
            raise RuntimeError("illegal address")
        return targets.healthy(model, inputs, profile)

    assert tb.bisect(chain(6), target=target).culprit.name == "T3"


def test_a_healthy_worker_is_reused(tmp_path):
    def target(model, inputs, profile):
        (tmp_path / str(os.getpid())).touch()
        return targets.healthy(model, inputs, profile)

    assert tb.bisect(chain(), target=target).builds == 2
    assert len(list(tmp_path.iterdir())) == 1


LOCK = threading.Lock()


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (lambda model, inputs, profile, lock=LOCK: {}, "cannot be sent to a worker"),
        (lambda model: {}, "three arguments"),
        (lambda *_: [1], "returned a list"),
        (lambda *_: {}, "nothing for 't3'"),
        (tb.TensorRT, "not a backend"),
    ],
)
def test_unusable_targets(target, message):
    with pytest.raises(tb.BisectError, match=message):
        tb.bisect(chain(), target=target)


@dataclass(frozen=True)
class Leaking(targets.Compiled):
    def _start(self, worker):
        return Capabilities("a runtime that frees nothing", leaks=True)


def test_a_runtime_that_leaks_gets_a_new_process_for_each_build():
    backend = Leaking(lambda model, inputs, profile: {"t0": np.array(os.getpid())})
    with Runner(backend) as runner:
        outcomes = [runner.run(chain(1), [{"x": normal(2, 8, seed=n)}]) for n in range(3)]
    assert len({int(each.first["t0"]) for each in outcomes}) == 3
