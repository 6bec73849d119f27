import numpy as np
import onnx
import pytest

from benchmarks.random_graphs import random_graph
from tests import targets
from tests.search.accuracy.test_repair import cast_pairs
from tests.search.locate.test_properties import SEEDS
from trt_bisect.graph import edit, patch, types


def in_fp16(model):
    for weight in model.graph.initializer:
        is_scales = any(x.op_type == "Resize" and weight.name in x.input for x in model.graph.node)
        if weight.data_type == onnx.TensorProto.FLOAT and not is_scales:
            half = onnx.numpy_helper.to_array(weight).astype(np.float16)
            weight.CopyFrom(onnx.numpy_helper.from_array(half, weight.name))
    for value in (*model.graph.input, *model.graph.output):
        value.type.tensor_type.elem_type = onnx.TensorProto.FLOAT16
    return model


@pytest.mark.parametrize("seed", [*SEEDS, *range(100, 120)])
def test_any_nodes_in_fp32_give_the_same_model(seed):
    model, inputs, _ = random_graph(seed)
    model, rng = in_fp16(model), np.random.default_rng(seed)
    names = [node.name for node in model.graph.node if rng.random() < 0.5]
    patched = patch.in_fp32(model, names, types.infer(model, {}))
    onnx.checker.check_model(patched, full_check=True)
    assert (patched.graph.input, patched.graph.output) == (model.graph.input, model.graph.output)
    assert cast_pairs(patched) == []
    expected, actual = (targets.healthy(edit.widen(x), inputs, None) for x in (model, patched))
    np.testing.assert_equal(actual, expected)
