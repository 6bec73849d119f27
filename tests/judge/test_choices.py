"""An index is judged by the value that it selects, and the rows that it gathers as a set."""

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.detectors import ENDINGS, detector, outputs_of
from tests.models import locate, normal, parse, text


def compared(model, x, outputs, **options):
    return tb.compare(model, x, outputs=outputs, precision="fp16", **options)


def rows_of(outputs, ending):
    """A view of the first output, with its rows along the first axis."""
    axis = -1 if ending == "columns first" else 0 if "NMS" in ending else 1
    return np.moveaxis(next(iter(outputs.values())), axis, 0)


@pytest.mark.parametrize("ending", ENDINGS)
def test_rows_that_near_ties_reorder_match_but_lost_ones_do_not(ending):
    model, x = detector(ending, anchors=400, k=40)
    outputs, exact = outputs_of(model, {"x": x}), outputs_of(model, {"x": x}, targets.healthy)
    assert max(np.abs(outputs[name] - exact[name]).max() for name in exact) > 2
    assert compared(model, x, outputs).verdict == "match"
    rows_of(outputs, ending)[-8:] = 0
    assert compared(model, x, outputs).verdict == "wrong"


@pytest.mark.parametrize("ending", ["indices", "boxes", "rows"])
@pytest.mark.parametrize("spoil", [lambda x: x[::-1], lambda x: x[np.r_[0:30, 29, 31:40]]])
def test_the_right_rows_are_wrong_in_another_order_or_twice(ending, spoil):
    model, x = detector(ending, anchors=400, k=40)
    outputs = outputs_of(model, {"x": x})
    rows_of(outputs, ending)[:] = spoil(rows_of(outputs, ending).copy())
    assert compared(model, x, outputs).verdict == "wrong"


def test_the_classes_of_an_nms_may_come_in_any_order():
    model, x = detector("NMS", anchors=200, k=40)
    assert compared(model, x, outputs_of(model, {"x": x})["kept"][::-1]).verdict == "match"


def test_a_set_is_said_to_be_one_and_counts_for_a_tolerance():
    model, x = detector("boxes", anchors=400, k=40)
    report = compared(model, x, outputs_of(model, {"x": x}), atol=2)
    assert report.verdict == "match" and "'boxes' was compared as a set" in text(report)


def test_only_the_output_that_is_wrong_by_itself_is_named():
    model, x = detector("boxes and scores", anchors=400, k=40)
    outputs = outputs_of(model, {"x": x})
    outputs["scores"] *= 0.9
    said = text(compared(model, x, outputs))
    assert "of 'scores' differ" in said and "of 'boxes' differ" not in said


def test_boxes_must_be_those_of_the_indices_beside_them():
    model, x = detector("indices and boxes", anchors=400, k=40)
    outputs = outputs_of(model, {"x": x})
    outputs["boxes"] = outputs_of(model, {"x": x}, targets.healthy)["boxes"]
    assert "of 'boxes' differ" in text(compared(model, x, outputs))


@pytest.mark.parametrize("after", ["y = Cast<to=6>(i)", "n = Add(i, one) y = Cast<to=6>(n)"])
@pytest.mark.parametrize(("op", "sign"), [("ArgMax", 1), ("ArgMin", -1)])
def test_an_index_between_two_that_tie_is_wrong(op, sign, after):
    graph = f"(float[1000] x) => (int32[1] y) {{ s = Tanh(x) i = {op}(s) {after} }}"
    model, x = parse(graph, one=np.array(1)), normal(1000) / 8
    x[[10, 900]] = sign, sign * 1.0001
    verdicts = [
        compared(model, x, np.int32([index + ("Add" in after)])).verdict for index in (900, 10, 400)
    ]
    assert verdicts == ["match", "match", "wrong"]


def test_any_of_many_equal_values_may_be_chosen():
    model = parse("(float[4000] x) => (int64[50] y) { s = Sigmoid(x) v, y = TopK(s, k) }", k=[50])
    x = np.where(np.arange(4000) % 2, 30, -1).astype(np.float32)
    assert compared(model, x, np.arange(3001, 3101, 2)).verdict == "match"
    assert compared(model, x, np.arange(3001, 3051)).verdict == "wrong"


def test_indices_that_rounding_alone_decides_cannot_be_shipped():
    graph = """(float[64, 16] x) => (int64[64, 1] y) {
        a = Add(x, k) s = Sub(a, k) y = ArgMax<axis=1>(s) }"""
    report = compared(parse(graph, k=np.float32(3e4)), normal(64, 16), np.zeros((64, 1), np.int64))
    assert report.verdict == "rounding" and "what 'y' selects" in text(report)


def test_a_fault_behind_an_unsorted_topk_is_no_undefined_order():
    graph = """(float[32] x, float[32, 4] rows) => (float[5, 4] y) {
        v, at = TopK<sorted=0>(x, k) y = Gather(rows, at) }"""
    model, inputs = parse(graph, k=[5]), {"x": normal(32), "rows": normal(32, 4, seed=1)}
    y = outputs_of(model, inputs, targets.healthy)["y"][::-1]
    assert compared(model, inputs, y).verdict == "undefined"
    assert compared(model, inputs, 2 * y).verdict == "wrong"


def zeroes_indices_when_fused(model, inputs, profile):
    results, node = targets.fp16(model, inputs, profile), targets.find(model, "SCORES")
    if node and "at" in results and targets.is_fused(model, "BEST", "SCORES"):
        results["at"][:, 10:] = 0
    return results


def test_a_fusion_that_loses_indices_is_traced_and_its_script_can_see_that():
    model, x = detector("indices", anchors=400, k=40)
    report = locate(model, x, target=tb.Custom(zeroes_indices_when_fused, "fp16"))
    assert (report.verdict, report.culprit.name) == ("wrong", "SCORES")
    assert "no tie between their values explains that" in text(report)
    saved = report.reproducer
    assert (np.abs(saved.actual["at"] - saved.expected["at"]) > saved.allowance["at"]).any()


@pytest.mark.parametrize("with_original", [False, True])
def test_a_healthy_detector_matches_in_a_search(with_original):
    model, x = detector("rows", anchors=400, k=40)
    original = model if with_original else None
    report = tb.bisect(model, x, target=tb.Custom(targets.fp16, "fp16"), original=original)
    assert report.verdict == "match"
