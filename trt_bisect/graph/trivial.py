"""The simplest model there is, to tell a broken runtime from a fault in the user's model."""

import math

import numpy as np
from onnx import ModelProto, TensorProto, helper

from trt_bisect.graph import walk
from trt_bisect.tensors import Profile, Tensors

TRIVIAL_SHAPE = (2, 4)


def trivial_model(
    op_type: str = "Neg", opset: int = 13, element: int = TensorProto.FLOAT, dynamic: bool = False
) -> ModelProto:
    """One node from "probe_in" to "probe_out"."""
    dims: list[int | str] = ["probe_rows" if dynamic else TRIVIAL_SHAPE[0], TRIVIAL_SHAPE[1]]
    source, result = (
        helper.make_tensor_value_info(name, element, dims) for name in ("probe_in", "probe_out")
    )
    node = helper.make_node(op_type, [source.name], [result.name], "probe")
    graph = helper.make_graph([node], "probe", [source], [result])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", opset)])


def like(
    other: ModelProto, inputs: Tensors, dynamic: bool
) -> tuple[ModelProto, Tensors, list[Profile]]:
    """With the other's opset and float type but none of its ops, and with inputs and profiles."""
    half = any(array.dtype == np.float16 for array in inputs.values())
    op_type = "Abs" if any(node.op_type == "Neg" for node in other.graph.node) else "Neg"
    element = TensorProto.FLOAT16 if half else TensorProto.FLOAT
    model = trivial_model(op_type, walk.opset(other), element, dynamic)
    model.ir_version = other.ir_version
    name, (rows, width) = model.graph.input[0].name, TRIVIAL_SHAPE
    values = np.linspace(-2, 1, math.prod(TRIVIAL_SHAPE)).reshape(TRIVIAL_SHAPE)
    profile: Profile = {name: ((1, width), (rows, width), (2 * rows, width))}
    fed = {name: values.astype(np.float16 if half else np.float32)}
    return model, fed, [profile] if dynamic else []
