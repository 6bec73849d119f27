"""ONNX's evaluator stands in for ONNX Runtime, and gives a second opinion on it."""

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, locate, node_names, normal, parse, text
from tests.targets import Planted
from trt_bisect.graph import walk

X = normal(2, 5, 4)


def batch_first():
    return parse(
        """(float[2, 5, 4] x) => (float[2, 5, 1, 3] y)
        { a = Tanh(x) h = LSTM<hidden_size=3, layout=1>(a, w, r) y = Neg(h) }""",
        w=normal(1, 12, 4, seed=1),
        r=normal(1, 12, 3, seed=2),
    )


def sorted_first(model, inputs, profile):
    """The evaluator takes nodes in the order given, and a planted fault adds its own last."""
    nodes = list(model.graph.node)
    order = walk.topological_order(nodes)
    del model.graph.node[:]
    model.graph.node.extend(nodes[index] for index in order)
    return targets.strict_fp16(model, inputs, profile)


def test_the_evaluator_stands_in_for_a_node_that_onnx_runtime_refuses():
    model = batch_first()
    outputs = targets.strict_fp16(model, {"x": X}, None)
    for result in (
        tb.bisect(model, X, target=targets.strict_fp16),
        tb.compare(model, X, outputs=outputs),
        tb.sweep(model, target=targets.strict_fp16),
    ):
        assert result.verdict == "match", result
        assert "ONNX's own evaluator stood in" in text(result)
    assert tb.compare(model, X, outputs={"y": outputs["y"] * 1.05}).verdict == "wrong"


@pytest.mark.parametrize("node", ["A", "H", "Y"])
def test_a_fault_is_found_with_the_stand_in(node):
    report = locate(batch_first(), X, target=Planted(node, base=sorted_first))
    assert (report.verdict, report.culprit.name, node_names(report)) == ("wrong", node, [node])
    assert "evaluator agrees" not in text(report)


@pytest.mark.parametrize("more", ["", ", clip=0.5", ', direction="reverse"'])
def test_a_batch_first_lstm_keeps_its_attributes_and_states(more):
    def lstm(layout, x, start):
        node = f'y, h = LSTM<hidden_size=3, layout={layout}{more}>(x, w, r, "", "", start)'
        weights = {"w": normal(1, 12, 4, seed=1), "r": normal(1, 12, 3, seed=2), "start": start}
        return parse(f"(float{list(x.shape)} x) => (float[] y, float[] h) {{ {node} }}", **weights)

    start, steps = normal(2, 1, 3), X.swapaxes(0, 1)
    usual = targets.healthy(lstm(0, steps, start.swapaxes(0, 1)), {"x": steps}, None)
    outputs = {"y": usual["y"].transpose(2, 0, 1, 3), "h": usual["h"].swapaxes(0, 1)}
    assert tb.compare(lstm(1, X, start), X, outputs=outputs).verdict == "match"


def test_the_evaluator_runs_a_type_that_onnx_runtime_lacks():
    model = parse(
        "(double[1, 1, 3] x) => (double[1, 1, 2] y) { y = Conv(x, w) }", w=np.ones((1, 1, 2))
    )
    x = np.float64([[[1, 2, 4]]])
    verdicts = [tb.compare(model, x, outputs={"y": np.float64([[[3, n]]])}).verdict for n in (6, 7)]
    assert verdicts == ["match", "wrong"]


def test_an_opset_that_onnx_runtime_does_not_know():
    model, x = chain(), normal(2, 8)
    outputs = targets.healthy(model, {"x": x}, None)
    model.opset_import[0].version = onnx.defs.onnx_opset_version() + 1
    report = tb.compare(model, x, outputs=outputs)
    assert report.verdict == "match" and "stood in" in text(report), report


def test_the_evaluator_does_not_stack_the_turns_of_a_loop():
    model = parse(
        """(float x) => (float[3] y) {
            last, y = Loop(turns, "", x) <body = body (int64 n, bool go, float a)
                => (bool again, float b, float seen)
            { again = Identity(go) b = Add(a, a) seen = Identity(a) }> }""",
        turns=np.int64(3),
    )
    model.opset_import[0].version = onnx.defs.onnx_opset_version() + 1
    reports = [tb.compare(model, np.float32(1), outputs=np.float32([1, 2, n])) for n in (4, 5)]
    assert [each.verdict for each in reports] == ["match", "wrong"], reports[0]


def test_it_does_not_stand_in_for_an_invalid_model():
    model = parse("(float[2] x) => (float[2] y) { y = Add(x, w) }", w=np.float64([1, 2]))
    report = tb.compare(model, np.float32([1, 2]), outputs={"y": np.float32([2, 4])})
    assert report.verdict == "inconclusive" and "stood in" not in text(report)


def test_agreement_with_only_one_reference_is_no_match():
    model, x, spoilt = chain(), normal(2, 8), Planted("T1")
    outputs = spoilt(chain(), {"x": x}, None)
    reports = (
        tb.bisect(model, x, target=spoilt, reference=spoilt),
        tb.compare(model, x, outputs=outputs, reference=spoilt),
        tb.sweep(model, target=spoilt, reference=spoilt),
    )
    for report in reports:
        assert report.verdict == "inconclusive", report
        assert "gives another result at 'T1' (Softplus)" in text(report)


def test_agreement_with_only_the_evaluator_is_not_wrong():
    model, x = chain(), normal(2, 8)
    outputs = targets.healthy(model, {"x": x}, None)
    assert tb.compare(model, x, outputs=outputs, reference=Planted("T1")).verdict == "inconclusive"
    swept = tb.sweep(model, target=targets.healthy, reference=Planted("T1"))
    assert swept.verdict == "inconclusive"


@pytest.mark.parametrize(
    "node",
    [
        'Resize<mode="linear", coordinate_transformation_mode="align_corners">(x, "", scales)',
        'Resize<mode="nearest", coordinate_transformation_mode="asymmetric">(x, "", scales)',
        "MaxPool<kernel_shape=[3, 3], strides=[2, 2], ceil_mode=1>(x)",
    ],
)
def test_ops_on_which_they_agree_stay_a_match(node):
    graph = f"(float[1, 2, 8, 8] x) => (float[1, 2, h, w] y) {{ y = {node} }}"
    model = parse(graph, scales=np.float32([1, 1, 2, 2]))
    assert tb.bisect(model, target=targets.healthy).verdict == "match"
