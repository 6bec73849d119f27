"""Models as exporters write them go through with no options."""

import numpy as np
import onnx
import pytest
from onnx import helper

import trt_bisect as tb
from tests import targets
from tests.models import TESTS, chain, locate, node_names, normal, parse

EXPORTS = sorted(TESTS.glob("exports/*.onnx"))


@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
def test_a_real_export(path):
    with np.load(path.with_suffix(".npz")) as saved:
        tb.assert_match(tb.compare(path, saved["x"], outputs=saved["y"]))
    (node,) = (each for each in onnx.load(path).graph.node if each.op_type == "Tanh")
    report = tb.bisect(path, target=targets.Planted(node.name), shrink_tensors=False)
    assert (report.verdict, node_names(report)) == ("wrong", [node.name])


@pytest.mark.parametrize("path", EXPORTS, ids=lambda path: path.stem)
def test_a_real_export_on_tensorrt(rtx, path):
    assert tb.bisect(path).verdict == ("unchecked" if "no GPU" in rtx else "match")


def old_opset(model):
    model.opset_import[0].version, model.ir_version = 7, 3


def older_than_the_reference(model):
    model.opset_import[0].version, model.ir_version = 6, 3


def weights_as_inputs(model):
    model.ir_version = 3
    model.graph.input.append(helper.make_tensor_value_info("w", 1, [8]))


def no_shapes(model):
    model.graph.output[0].type.tensor_type.ClearField("shape")


def no_output_type(model):
    model.graph.output[0].ClearField("type")


def stale_shapes(model):
    model.graph.value_info.extend(helper.make_tensor_value_info(n, 1, [5, 5, 5]) for n in "abz")
    model.graph.output[0].type.tensor_type.shape.dim[0].dim_value = 9


def stale_types(model):
    model.graph.value_info.append(helper.make_tensor_value_info("b", 7, [2, 8]))


def unsorted(model):
    model.graph.node.reverse()


def duplicate_names(model):
    model.graph.node[3].name = model.graph.node[0].name


def minus_one(model):
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.shape.dim[0].dim_value = -1


def future_ir(model):
    model.ir_version = onnx.IR_VERSION + 5


def unused_parts(model):
    model.opset_import.append(helper.make_opsetid("ai.onnx.ml", 2))
    model.graph.input.append(helper.make_tensor_value_info("unused", 7, [1]))


def tolerant(model, inputs, profile):
    """As TensorRT does, it takes no notice of the IR version or of what tensors are said to be."""
    model.ir_version = 9
    model.opset_import[0].version = max(7, model.opset_import[0].version)
    del model.graph.value_info[:]
    for value in model.graph.output:
        value.ClearField("type")
    return targets.healthy(model, inputs, profile)


@pytest.mark.parametrize(
    "quirk",
    [
        *(old_opset, older_than_the_reference, weights_as_inputs, no_shapes, no_output_type),
        *(stale_shapes, stale_types, unsorted, duplicate_names, minus_one, future_ir, unused_parts),
    ],
)
def test_a_quirk_does_not_move_the_blame(quirk, tmp_path):
    model = parse(
        "(float[2, 8] x) => (float[2, 8] y) { a = Neg(x) b = Tanh(a) c = PRelu(b, w) y = Exp(c) }",
        w=normal(8),
    )
    quirk(model)
    report = locate(model, target=targets.Planted("B", base=tolerant))
    assert (report.verdict, report.culprit.name) == ("wrong", "B")
    saved = onnx.load(report.reproducer.save(tmp_path) / "model.onnx")
    saved.ir_version = min(saved.ir_version, onnx.IR_VERSION)
    onnx.checker.check_model(saved, full_check=True)


def test_a_repeated_name_is_told_apart_by_its_position():
    model = chain(3)
    for node in model.graph.node:
        node.name = "same"
    assert locate(model, target=targets.Planted("same_2")).culprit.op_type == "Asinh"
