"""A failure that comes and goes does not hide wrong values."""

import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, locate, normal, text


def failing_now_and_then(file, node, fails, base):
    def target(model, inputs, profile):
        if targets.find(model, node):
            with file.open("a") as calls:
                calls.write("x")
            if fails(file.stat().st_size):
                raise RuntimeError("launch failure")
        return base(model, inputs, profile)

    return target


@pytest.mark.parametrize("node", ["T0", "T1", "T2"])
def test_both_faults_are_listed(node, tmp_path):
    target = failing_now_and_then(tmp_path / "calls", node, lambda n: n % 2, targets.Planted("T1"))
    report = locate(chain(3), normal(2, 8), target=target)
    found = [(each.verdict, each.culprit.name) for each in report.findings]
    assert found == [("fails", node), ("wrong", "T1")]


def test_both_are_listed_though_no_run_of_all_shapes_gets_through(tmp_path):
    target = failing_now_and_then(tmp_path / "calls", "T2", lambda n: n % 2, targets.Planted("T1"))
    report = locate(chain(3, "n, 8"), normal(2, 8), profile={"n": (1, 2, 9)}, target=target)
    assert [each.culprit.name for each in report.findings] == ["T2", "T1"]


def test_a_failure_that_shows_several_times_in_a_row_is_not_taken_for_steady(tmp_path):
    target = failing_now_and_then(tmp_path / "calls", "T2", lambda n: n % 9, targets.Planted("T1"))
    report = locate(chain(3), normal(2, 8), target=target)
    assert [each.culprit.name for each in report.findings] == ["T2", "T1"]


def test_the_values_behind_it_may_be_right(tmp_path):
    target = failing_now_and_then(tmp_path / "calls", "T1", lambda n: n % 2, targets.healthy)
    report = locate(chain(3), normal(2, 8), target=target)
    assert (report.verdict, len(report.findings), report.is_complete) == ("fails", 1, True)


def test_the_remedy_avoids_both(tmp_path):
    def has_softplus(model, inputs, profile):
        is_there = any(node.op_type == "Softplus" for node in model.graph.node)
        return (flaky if is_there else wrong)(model, inputs, profile)

    wrong = targets.AtEach(targets.is_op("Asinh"))
    flaky = failing_now_and_then(tmp_path / "calls", "T1", lambda n: n % 2, wrong)
    report = tb.bisect(chain(3), normal(2, 8), target=has_softplus, shrink_tensors=False)
    # A part could keep a failure that comes and goes, and still pass its samples.
    assert "Run 'T1', 'T2' on ONNX Runtime" in report.fallback.description


def test_a_failure_during_the_search_loses_no_culprit_and_is_said(tmp_path):
    target = failing_now_and_then(
        tmp_path / "calls", "T1", lambda n: n % 3 == 0, targets.Planted("T1")
    )
    report = locate(chain(3), normal(2, 8), target=target)
    assert (report.verdict, report.culprit.name, report.is_complete) == ("wrong", "T1", False)
    assert "launch failure" in text(report) and "It failed in 4 of 4 builds" in text(report)
