"""On a real Python 3.6, which has NumPy and no TensorRT."""

import subprocess

import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, locate
from tests.pythons import program
from trt_bisect.report.scripts import script


def test_all_that_is_sent_starts_and_answers():
    with pytest.raises(tb.BisectError, match=r"other Python: TensorRT is not installed"):
        tb.bisect(chain(1), target=tb.TensorRT(python=program("3.6")))


def test_a_reproducer_loads_its_arrays(tmp_path):
    folder = locate(chain(2), target=targets.Planted("T1")).reproducer.save(tmp_path / "r")
    done = subprocess.run([program("3.6"), folder / "reproduce.py"], capture_output=True, text=True)
    assert (done.returncode, done.stdout) == (3, "Install tensorrt or tensorrt-rtx.\n")
    command = [program("3.6"), folder / "run_with.py", "trtexec"]
    done = subprocess.run(command, capture_output=True, text=True, env={"PATH": str(tmp_path)})
    assert (done.returncode, "Cannot run trtexec" in done.stderr) == (3, True)


def test_the_script_for_a_model_in_parts_starts(tmp_path):
    (tmp_path / "run.py").write_bytes(script("run_parts"))
    assert b"--plugins" in subprocess.check_output([program("3.6"), tmp_path / "run.py", "--help"])
