"""The simplest model there is, to tell a broken runtime from a fault in the user's model."""

from onnx import ModelProto, TensorProto, helper

TRIVIAL_SHAPE = (2, 4)


def trivial_model(op_type: str = "Neg") -> ModelProto:
    """One FP32 node from "probe_in" to "probe_out"."""
    source, result = (
        helper.make_tensor_value_info(name, TensorProto.FLOAT, TRIVIAL_SHAPE)
        for name in ("probe_in", "probe_out")
    )
    node = helper.make_node(op_type, [source.name], [result.name], "probe")
    graph = helper.make_graph([node], "probe", [source], [result])
    return helper.make_model(graph, ir_version=8, opset_imports=[helper.make_opsetid("", 13)])
