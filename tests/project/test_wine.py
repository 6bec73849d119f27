"""Windows' own Python and TensorRT-RTX, under wine. No engine runs there."""

import subprocess

import pytest

import trt_bisect as tb
from tests.models import ROOT, TESTS, bisect_case, text
from tests.pythons import program


@pytest.mark.parametrize("file", sorted(x.name for x in TESTS.glob("windows/test_*.py")))
def test_under_wine(file, tmp_path):
    command = [program("windows"), "-m", "pytest", f"tests/windows/{file}", "-pno:cacheprovider"]
    # Wine's services would hold a pipe open for as long as any other test uses them.
    with (tmp_path / "log").open("wb") as log:
        streams = {"stdin": subprocess.DEVNULL, "stdout": log, "stderr": log}
        status = subprocess.call(command, cwd=ROOT, timeout=600, **streams)
    printed = (tmp_path / "log").read_text(errors="replace")
    assert (status, "skipped" in printed) == (0, False), printed


def test_a_search_is_led_from_here_on_the_windows_python():
    target = tb.TensorRT(python=program("windows"))
    report = bisect_case("axes_need_folding", target=target, shrink_tensors=False)
    assert (report.verdict, report.stage) == ("fails", "parse") and report.workaround
    assert "TensorRT-RTX 1.7" in text(report)
    assert report.reproducer._record.environment["os"].startswith("Windows")
