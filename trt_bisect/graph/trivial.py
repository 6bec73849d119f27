"""The simplest models there are, to tell a broken runtime from a fault in the user's model."""

from collections.abc import Sequence

from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from trt_bisect.tensors import Tensors

TRIVIAL_SHAPE = (2, 4)
_FIRST_IR_WITH_PLAIN_WEIGHTS = 4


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


def copying(model: ModelProto, copied: Sequence[ValueInfoProto]) -> ModelProto:
    """It has the inputs of `model`, and only copies some of them to its outputs."""
    results = [helper.make_value_info(f"probe_out_{n}", x.type) for n, x in enumerate(copied)]
    nodes = [
        helper.make_node("Identity", [source.name], [result.name], result.name)
        for source, result in zip(copied, results, strict=True)
    ]
    return _with_inputs_of(model, nodes, results)


def returning(model: ModelProto, outputs: Tensors) -> ModelProto:
    """It has the inputs of `model`, no node, and these of its outputs as weights."""
    result = _with_inputs_of(model, [], [x for x in model.graph.output if x.name in outputs])
    result.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in outputs.items())
    result.ir_version = max(result.ir_version, _FIRST_IR_WITH_PLAIN_WEIGHTS)
    return result


def behind_copies(model: ModelProto) -> ModelProto:
    """A model from `returning`, with an Identity between each weight and its output."""
    result = ModelProto()
    result.CopyFrom(model)
    for number, weight in enumerate(result.graph.initializer):
        output, weight.name = weight.name, f"probe_weight_{number}"
        copy = helper.make_node("Identity", [weight.name], [output], f"probe_{number}")
        result.graph.node.append(copy)
    return result


def _with_inputs_of(
    model: ModelProto, nodes: Sequence[NodeProto], outputs: Sequence[ValueInfoProto]
) -> ModelProto:
    weights = {weight.name for weight in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    graph = helper.make_graph(nodes, "probe", inputs, outputs)
    return helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
