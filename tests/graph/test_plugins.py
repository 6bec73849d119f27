"""Our definitions of the standard plugins, against plain NumPy ones from their documentation."""

import itertools

import numpy as np
import onnx
import pytest
from onnx import helper

from tests.models import normal
from tests.plugins import attention_case, detector_case, greedy, plugin_model
from tests.targets import healthy
from trt_bisect.graph import plugins, types


def run(model, inputs):
    spelled = plugins.spelled_out(model)
    onnx.shape_inference.infer_shapes(spelled, check_type=True, strict_mode=True)
    return list(healthy(spelled, inputs, None).values())


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-5, strict=True)


@pytest.mark.parametrize("seed", range(40))
def test_efficient_nms(seed):
    model, inputs, expected = detector_case(seed)
    assert_same(run(model, inputs), expected)


def test_efficient_nms_keeps_a_score_at_its_threshold_and_drops_such_an_overlap():
    boxes = np.float32([[[0, 0, 2, 2], [0, 0, 2, 1], [5, 5, 6, 6]]])
    inputs = {"boxes": boxes, "scores": np.float32([[[0.9], [0.8], [0.25]]])}
    model = plugin_model(
        "EfficientNMS_TRT",
        inputs,
        4,
        score_threshold=0.25,
        iou_threshold=0.5,
        max_output_boxes=5,
        background_class=-1,
        score_activation=0,
        box_coding=0,
    )
    count, _, scores, _ = run(model, inputs)
    assert (
        count.tolist() == [[2]] and scores.tolist() == np.float32([[0.9, 0.25, 0, 0, 0]]).tolist()
    )


@pytest.mark.parametrize("op", ["BatchedNMS_TRT", "BatchedNMSDynamic_TRT"])
@pytest.mark.parametrize(("each", "top"), [(1, 30), (3, 6)])
def test_batched_nms(op, each, top):
    rng = np.random.default_rng(each)
    boxes, scores = rng.uniform(-0.1, 1.1, (2, 20, each, 4)), rng.random((2, 20, 3))
    inputs = {"boxes": boxes.astype("f"), "scores": scores.astype("f")}
    settings = {"topK": top, "keepTopK": 6, "scoreThreshold": 0.8, "iouThreshold": 0.2}
    model = plugin_model(op, inputs, 4, backgroundLabelId=1, isNormalized=1, **settings)
    scores = np.where((-scores).argsort(1).argsort(1) < top, inputs["scores"], 0)
    count, boxes, scores, classes = greedy(inputs["boxes"], scores, 0.8, 0.2, 6, 1, False)
    classes = np.where(scores > 0, classes, -1).astype("f")
    count = count if "Dynamic" in op else count[:, 0]
    assert_same(run(model, inputs), [count, boxes.clip(0, 1), scores, classes])


@pytest.mark.parametrize("changed", [{"isNormalized": 0}, {"scoreBits": 8}, {"topK": None}])
def test_a_setting_that_cannot_be_stated_exactly_has_no_definition(changed):
    settings = {"topK": 5, "keepTopK": 5, "scoreThreshold": 0.1, "iouThreshold": 0.5}
    settings |= {"backgroundLabelId": -1, "isNormalized": 1} | changed
    inputs = {"boxes": normal(1, 9, 1, 4), "scores": normal(1, 9, 2)}
    model = plugin_model("BatchedNMS_TRT", inputs, 4, **settings)
    assert plugins.spelled_out(model).graph.node == model.graph.node


def test_group_normalisation():
    inputs = {"x": normal(2, 6, 3, 5), "scale": normal(6, seed=1), "bias": normal(6, seed=2)}
    groups = inputs["x"].reshape(2, 3, -1)
    groups = (groups - groups.mean(2, keepdims=True)) / np.sqrt(groups.var(2, keepdims=True) + 0.1)
    scale, bias = (inputs[name][:, None, None] for name in ("scale", "bias"))
    model = plugin_model("GroupNormalizationPlugin", inputs, 1, num_groups=3, eps=0.1)
    assert_same(run(model, inputs), [groups.reshape(2, 6, 3, 5) * scale + bias])


def test_deformable_attention_samples_as_pytorch_does():
    torch = pytest.importorskip("torch")
    model, inputs = attention_case()
    value, shapes, starts, places, weights = map(torch.from_numpy, inputs.values())
    total = torch.zeros(2, 5, 3, 4)
    for (level, (height, width)), head in itertools.product(enumerate(shapes), range(3)):
        image = value[:, starts[level] :][:, : height * width, head].unflatten(1, (height, width))
        grid = 2 * places[:, :, head, level] - 1
        taken = torch.grid_sampler(image.permute(0, 3, 1, 2), grid, 0, 0, False)
        total[:, :, head] += (taken * weights[:, None, :, head, level]).sum(3).transpose(1, 2)
    assert_same(run(model, inputs), [total.numpy()])


def test_types_are_inferred_past_a_plugin_in_fp16():
    model, inputs, _ = detector_case(0)
    for value in (*model.graph.input, *model.graph.output[1:3]):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    known = types.infer(model, {name: x.astype("f2") for name, x in inputs.items()})
    found = [helper.tensor_dtype_to_np_dtype(known[f"out{n}"].element).name for n in range(4)]
    assert found == ["int32", "float16", "float16", "int32"]
