"""`python=` from Windows to Windows, on the real TensorRT-RTX."""

import sys

import psutil

from tests.models import chain, normal
from tests.pythons import upset
from tests.trials.link.test_other_python import with_weights_in_a_file
from trt_bisect.backends.trt_settings import as_command
from trt_bisect.trials.runner import Runner


def test_commands_as_people_type_them():
    assert as_command(r"C:\trt\python.exe -I") == [r"C:\trt\python.exe", "-I"]
    assert as_command(r'"C:\Program Files\python.exe"') == [r"C:\Program Files\python.exe"]


def test_it_builds_crashes_and_hangs_there_and_leaves_nothing(temporary, tmp_path, monkeypatch):
    large = with_weights_in_a_file(tmp_path, monkeypatch)
    # A batch file, as conda is.
    (tmp_path / "other.bat").write_text(f'@echo Welcome\n@"{sys.executable}" %*\n')
    action = (
        'count == 3 and __import__("faulthandler")._read_null(); count == 4 and time.sleep(600)'
    )
    before = set(psutil.Process().children(recursive=True))
    monkeypatch.setenv("PATH", str(tmp_path), prepend=";")
    with Runner(upset(tmp_path, action, "other -I")) as runner:
        for _ in range(2):
            assert runner.run(large, [{"t0": normal(1, 256)}]).failure is None
        assert "Access violation" in runner.run(chain(1), [{"x": normal(2, 8)}]).failure.message
        runner.timeout = 2
        assert runner.run(chain(2), [{"x": normal(2, 8)}]).failure.stage == "timeout"
    assert set(psutil.Process().children(recursive=True)) == before
    assert list(temporary.iterdir()) == []
