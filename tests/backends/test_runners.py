"""A Polygraphy runner as a backend."""

import itertools

import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, locate, text
from trt_bisect.portable import stopwatch

onnxrt = pytest.importorskip("polygraphy.backend.onnxrt")


def runner(model):
    return onnxrt.OnnxrtRunner(onnxrt.SessionFromOnnx(model.SerializeToString()))


def test_a_function_that_makes_runners_is_bisected():
    def make(model, inputs, profile):
        from polygraphy.backend.onnxrt import OnnxrtRunner, SessionFromOnnx

        return OnnxrtRunner(SessionFromOnnx(model.SerializeToString()))

    report = locate(chain(), target=targets.Planted("T2", base=make), reference=make)
    assert (report.verdict, report.culprit.name) == ("wrong", "T2")


def test_a_runner_of_one_model_is_only_compared():
    tb.assert_match(tb.bisect(chain(), target=runner(chain())))
    targets.corrupt(other := chain(), "T2")
    report = tb.bisect(chain(), target=runner(other))
    assert (report.verdict, report.culprit) == ("wrong", None)
    assert "makes a runner for any model" in text(report)
    with pytest.raises(tb.BisectError, match="holds one model"):
        tb.bisect(chain(), target=targets.healthy, reference=runner(chain()))


def test_the_fastest_run_is_not_disturbed_by_slow_ones(monkeypatch):
    clock, costs = [0.0], itertools.cycle([0.004, 0.004, 0.001])
    monkeypatch.setattr(stopwatch.time, "perf_counter", lambda: clock[-1])
    watches = stopwatch.Stopwatch(True), stopwatch.Stopwatch("fastest")
    for watch in watches:
        watch(lambda: clock.append(clock[-1] + next(costs)))
    assert [watch.seconds for watch in watches] == pytest.approx([0.004, 0.001])
