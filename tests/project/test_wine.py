"""Windows' own Python and TensorRT-RTX, under wine. No engine runs there."""

import subprocess

import pytest

import trt_bisect as tb
from tests.models import ROOT, TESTS, bisect_case, text
from tests.pythons import program


@pytest.mark.parametrize("file", sorted(x.name for x in TESTS.glob("windows/test_*.py")))
def test_under_wine(file, tmp_path):
    command = [program("windows"), "-m", "pytest", f"tests/windows/{file}", "-pno:cacheprovider"]
    # Wine's services would hold a pipe for errors open for as long as any other test uses them.
    with (tmp_path / "errors").open("wb") as errors:
        streams = {"stdin": subprocess.DEVNULL, "stdout": subprocess.PIPE, "stderr": errors}
        done = subprocess.run(command, cwd=ROOT, timeout=600, **streams)
    printed = (done.stdout + (tmp_path / "errors").read_bytes()).decode(errors="replace")
    assert (done.returncode, "skipped" in printed) == (0, False), printed


def test_a_search_is_led_from_here_on_the_windows_python():
    target = tb.TensorRT(python=program("windows"))
    report = bisect_case("axes_need_folding", target=target, shrink_tensors=False)
    assert (report.verdict, report.stage) == ("fails", "parse") and report.workaround
    assert "TensorRT-RTX 1.7" in text(report)
    assert report.reproducer._record.environment["os"].startswith("Windows")
