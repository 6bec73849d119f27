"""The model and the trigger, as the bug report gives them."""

import numpy as np
import pytest
from onnx import numpy_helper

import trt_bisect as tb
from tests import targets
from tests.models import bisect_case, locate, parse, text


def said(report, folder):
    return (report.reproducer.save(folder / "saved") / "bug_report.md").read_text()


def test_a_real_crash_names_the_tensor_that_is_several_operands(rtx, tmp_path):
    graph = "(float16[1, 4, 32, 64] x) => (float16[1, 4, 32, 64] y) { y = Attention(x, x, x) }"
    report = locate(parse(graph, opset=23))
    if report.stage != "crash":
        pytest.skip("this TensorRT does not have that crash")
    words = said(report, tmp_path)
    assert "y = Attention(x, x, x)  # Y -> float16[1,4,32,64]" in words
    assert "One tensor, 'x', is 3 of its operands: Q, K, V." in words
    assert "several of the culprit's operands, and goes away with copies" in text(report)


@pytest.mark.parametrize(("operands", "is_shared"), [("x, z, x", True), ("x, z", False)])
def test_it_claims_a_shared_operand_only_where_there_is_one(tmp_path, operands, is_shared):
    model = parse(f"(float[2] x, float[2] z) => (float[?] y) {{ y = Concat<axis=0>({operands}) }}")
    words = said(
        locate(model, target=targets.AtEach(targets.is_op("Concat"), targets.refuse)), tmp_path
    )
    assert ("'x', is 2 of its operands: input 0, input 2." in words) == is_shared
    assert "It sets axis=0." in words and "no build has shown" in words
    assert "with copies" not in " ".join(words.split())


def test_small_constants_have_their_values_and_large_ones_only_a_type(tmp_path):
    graph = "(float[n, 9] x) => (float[n, 9] y) { a = Mul(x, w) y = Clip(a, , high) }"
    model = parse(graph, w=np.full(9, 1.375, np.float32), high=np.float32(6.5))
    profile = {"x": ((1, 9), (2, 9), (4, 9))}
    words = said(locate(model, profile=profile, target=targets.fused("A", "Y")), tmp_path)
    assert "input x: float32[?,9], fed" in words and "min/opt/max 1x9/2x9/4x9" in words
    assert "weight w: float32[9]\n" in words and "weight high: float32[] = 6.5" in words
    assert "y = Clip(a, _, high)" in words


def test_the_nodes_of_a_body_are_listed(rtx, tmp_path):
    words = said(bisect_case("if_transpose_resize", workaround=False), tmp_path)
    assert "\n  then_branch():\n    " in words and "input flag: bool[] = " in words


@pytest.mark.parametrize("node", ["", "w = Constant<value = float[1] {1.375}>()"])
def test_a_weight_that_a_neutral_model_had_to_keep_is_not_in_the_text(tmp_path, node):
    def has_the_weight(node, model, _):
        held = [*model.graph.initializer, *(x.t for n in model.graph.node for x in n.attribute)]
        arrays = (numpy_helper.to_array(each) for each in held if each.data_type)
        return node.op_type == "Mul" and any((each == 1.375).any() for each in arrays)

    weights = {} if node else {"w": np.float32([1.375])}
    model = parse(f"(float[2] x) => (float[2] y) {{ {node} y = Mul(x, w) }}", **weights)
    target = targets.AtEach(has_the_weight, targets.refuse)
    report = tb.bisect(model, target=target, neutral=True, workaround=False)
    assert any(each.startswith("the values of") for each in report.reproducer.kept)
    words = said(report, tmp_path)
    assert "float32[1]" in words and "1.375" not in words
