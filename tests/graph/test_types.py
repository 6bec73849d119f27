from onnx import TensorProto, helper

from tests.models import normal, parse
from trt_bisect.graph import types


def test_shapes_are_inferred_past_a_weight_that_is_declared_too():
    model = parse(
        """(float[n, 2] x) => (float[n, m] y) <float[2, 3] w = {1, 2, 3, 4, 5, 6}>
        { y = MatMul(x, w) }"""
    )
    # As the dynamo exporter does.
    model.graph.value_info.append(helper.make_tensor_value_info("w", TensorProto.FLOAT, (2, 3)))
    assert types.infer(model, {"x": normal(4, 2)})["y"].dims == (4, 3)
