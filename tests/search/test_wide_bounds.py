"""A model so sensitive that its bound allows anything still has its faults found and mended."""

import pytest

import trt_bisect as tb
from tests import targets
from tests.models import normal, parse, text


def bisect(target):
    layers = " ".join(f"m{n} = MatMul(t{n}, w) t{n + 1} = Sin(m{n})" for n in range(16))
    model = parse(f"(float[8, 32] t0) => (float[8, 32] t16) {{ {layers} }}", w=normal(32, 32))
    options = {"shrink_nodes": False, "shrink_tensors": False}
    return tb.bisect(model, normal(8, 32, seed=1), target=tb.Custom(target, "tf32"), **options)


def test_with_no_fault_it_is_rounding():
    report = bisect(targets.tf32)
    assert (report.verdict, report.culprit) == ("rounding", None)


@pytest.mark.parametrize("layer", [2, 7, 13])
def test_a_fault_that_marking_hides_is_found_and_its_workaround_proven_on_its_subgraph(layer):
    report = bisect(targets.fused(f"M{layer}", f"T{layer + 1}", base=targets.tf32))
    assert (report.verdict, report.culprit.name) == ("wrong", f"T{layer + 1}")
    assert f"m{layer}" in targets.outputs(report.workaround.model)
    assert "the subgraphs that had the fault are right" in text(report)


def test_a_change_that_mends_only_the_first_place_is_no_workaround():
    report = bisect(targets.AtEach(is_faulty, base=targets.tf32))
    assert list(report.causes[0].nodes) == ["T3", "T9", "T12"]
    assert report.workaround is None


def is_faulty(node, model, _):
    """Each of three nodes needs the one before it. Only the first is mended by a change there."""
    source = next((x for x in model.graph.node if node.input[:1] == x.output[:1]), None)
    if not source or node.op_type != "Sin":
        return False
    return node.name in ("T9", "T12") or (node.name == "T3" and source.input[1:] == ["w"])
