"""Each call gives what it has, or a plain error, when its target never starts."""

import sys

import pytest

import trt_bisect as tb
from tests.models import chain, text
from trt_bisect.trials import waiting

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs a POSIX shell")
HUNG = tb.TensorRT(python=["sh", "-c", "exec sleep 60"])


@pytest.mark.parametrize("call", [tb.bisect, tb.sweep])
def test_max_seconds_gives_a_result(call):
    result = call(chain(1), target=HUNG, max_seconds=0.5)
    assert result.verdict == "inconclusive" and "max_seconds=0.5" in text(result)


def test_the_time_out_limits_the_start(monkeypatch):
    monkeypatch.setattr(waiting, "SECONDS_TO_START", 0.1)
    report = tb.bisect(chain(1), target=HUNG, timeout=0.2)
    assert (report.verdict, report.findings) == ("inconclusive", [])
    for call in (tb.sweep, tb.probe):
        with pytest.raises(tb.BisectError, match="in vain for a worker to start"):
            call(chain(1), target=HUNG, timeout=0.2)
