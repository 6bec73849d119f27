"""The unfused tensors aim the first cuts. Only a cut may blame a node."""

import numpy as np
import pytest

from benchmarks.attention import attention_model
from tests import targets
from tests.fusing import Fusing
from tests.models import locate, node_names

MODEL, INPUTS = attention_model(4, 8, 16, 2, np.float32)
HIDDEN = targets.fused("b2/gate", "b2/gated")


@pytest.mark.parametrize("workers", [1, 4])
def test_a_fault_that_marking_hides_is_found_without_windows(workers):
    target = Fusing(HIDDEN.plant, fused=("b2/gate",), turned=("b0/up", "b1/scores", "b2/down"))
    report = locate(MODEL, INPUTS, target=target, workers=workers)
    assert (report.verdict, report.culprit.name) == ("wrong", "b2/gated")
    assert node_names(report) == ["b2/gate", "b2/gated"]
    assert not report._counts.builds["step_into_windows"]


def test_a_fault_too_small_for_the_moments_is_found_all_the_same():
    small = targets.Planted("b1/down", scale=1.002, shift=0)
    report = locate(MODEL, INPUTS, target=Fusing(small.plant), workers=4)
    assert (report.verdict, node_names(report)) == ("wrong", ["b1/down"])


def test_a_healthy_model_costs_one_build_more_than_the_two_that_it_needs():
    report = locate(MODEL, INPUTS, target=Fusing(targets.Planted("none").plant), workers=4)
    assert (report.verdict, report.kernels) == ("match", [])
    assert report.builds <= 3
