"""Windows' own Python and TensorRT-RTX, under wine. No engine runs there."""

import subprocess

import pytest

import trt_bisect as tb
from tests.models import ROOT, TESTS, bisect_case, text
from tests.pythons import program

PYTEST = ("-m", "pytest", "-pno:cacheprovider")


def windows_python(folder, *arguments):
    """Give all that it prints, if it succeeds."""
    # Wine's services would hold a pipe for errors open for as long as any other test uses them.
    with (folder / "errors").open("wb") as errors:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
        done = subprocess.run([program("windows"), *arguments], cwd=ROOT, timeout=600, **streams)
    printed = (done.stdout + (folder / "errors").read_bytes()).decode(errors="replace")
    assert done.returncode == 0, printed
    return printed


@pytest.mark.parametrize("file", sorted(x.name for x in TESTS.glob("windows/test_*.py")))
def test_under_wine(file, tmp_path):
    assert "skipped" not in windows_python(tmp_path, *PYTEST, f"tests/windows/{file}")


def test_rewrites_hold_on_numpy_1_whose_integers_are_int32_there(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", ".pythons/windows/numpy-1")
    assert "int32" in windows_python(tmp_path, "-c", "import numpy; print(numpy.array(1).dtype)")
    files = (f"tests/rewrites/test_{x}.py" for x in ("einsum", "operands", "recurrent", "scatters"))
    assert "passed" in windows_python(tmp_path, *PYTEST, *files)


def test_a_search_is_led_from_here_on_the_windows_python():
    target = tb.TensorRT(python=program("windows"))
    report = bisect_case("axes_need_folding", target=target, shrink_tensors=False)
    assert (report.verdict, report.stage) == ("fails", "parse") and report.workaround
    assert "TensorRT-RTX 1.7" in text(report)
    assert report.reproducer._record.environment["os"].startswith("Windows")
