"""The simplest model there is, to tell a broken runtime from a fault in the user's model."""

from onnx import ModelProto, TensorProto, helper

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
