"""A build that was made on a guess, and is then not needed, leaves no trace."""

import time

import pytest

from tests import targets
from tests.models import chain, locate, text
from trt_bisect.trials.pool import Pool


def lacks_memory():
    raise MemoryError("out of memory")


@pytest.mark.parametrize("trouble", [dict, lacks_memory], ids=["refusal", "memory"])
def test_trouble_that_only_a_guess_meets_is_not_reported(trouble, monkeypatch):
    def target(model, inputs, profile):
        if not (targets.find(model, "T0") and targets.find(model, "T1")):
            return targets.healthy(model, inputs, profile)
        if targets.find(model, "T8") and not targets.find(model, "T9"):
            return trouble()
        time.sleep(0.2)
        raise RuntimeError("internal error")

    monkeypatch.delattr(Pool, "narrow")
    report = locate(chain(12), target=target, workers=3)
    assert (report.culprit.name, report.is_complete) == ("T1", True)


def test_a_run_that_fails_once_on_a_guess_is_not_reported(tmp_path):
    def fault(model, inputs, profile):
        names = [node.name for node in model.graph.node]
        if names == ["T4", "T5", "T6"] and not (tmp_path / "once").exists():
            (tmp_path / "once").touch()
            raise RuntimeError("a hiccup")
        time.sleep(0.5 * (names == ["T5"]))
        return targets.Planted("T5")(model, inputs, profile)

    report = locate(chain(12), target=targets.Compiled(fault, phase="run"), workers=3)
    assert (report.culprit.name, report.is_complete) == ("T5", True)
    assert "hiccup" not in text(report)
