"""Models that have the inputs of another, and none of its nodes."""

from collections.abc import Container, Sequence

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from trt_bisect.tensors import Tensors

_FIRST_IR_WITH_PLAIN_WEIGHTS = 4
_FIRST_OPSET_WITH_EXPAND = 8


def copying(model: ModelProto, names: Container[str]) -> ModelProto:
    """It has the inputs of `model`, and only copies some of them to its outputs."""
    copied = [value for value in model.graph.input if value.name in names]
    results = [helper.make_value_info(f"probe_out_{n}", x.type) for n, x in enumerate(copied)]
    nodes = [
        helper.make_node("Identity", [source.name], [result.name], result.name)
        for source, result in zip(copied, results, strict=True)
    ]
    return _with_inputs_of(model, nodes, results)


def returning(model: ModelProto, outputs: Tensors) -> ModelProto:
    """It has the inputs of `model`, no node, and these of its outputs as weights."""
    result = _with_inputs_of(model, [], [x for x in model.graph.output if x.name in outputs])
    return _with_weights(result, outputs)


def behind_copies(model: ModelProto) -> ModelProto:
    """A model from `returning`, with an Identity between each weight and its output."""
    result = ModelProto()
    result.CopyFrom(model)
    for number, weight in enumerate(result.graph.initializer):
        output, weight.name = weight.name, f"probe_weight_{number}"
        copy = helper.make_node("Identity", [weight.name], [output], f"probe_{number}")
        result.graph.node.append(copy)
    return result


def measuring(model: ModelProto, inputs: Tensors) -> ModelProto:
    """For each of these inputs, it gives zeros of that shape only if it is fed that shape.

    Every element says by how much the shape is off, so cropping the output cannot hide it.
    """
    nodes, results, shapes = [], [], {}
    for number, (name, array) in enumerate(inputs.items()):
        shape, fed, right, gaps, sizes, most, result = (
            f"probe_{step}_{number}"
            for step in ("shape", "fed", "right", "gaps", "sizes", "most", "out")
        )
        shapes[right] = np.array(array.shape, np.float32)
        nodes += [
            helper.make_node("Shape", [name], [shape], shape),
            helper.make_node("Cast", [shape], [fed], fed, to=TensorProto.FLOAT),
            helper.make_node("Sub", [fed, right], [gaps], gaps),
            helper.make_node("Abs", [gaps], [sizes], sizes),
            helper.make_node("ReduceMax", [sizes], [most], most),
            helper.make_node("Expand", [most, shape], [result], result),
        ]
        dims = [None] * array.ndim
        results.append(helper.make_tensor_value_info(result, TensorProto.FLOAT, dims))
    measure = _with_weights(_with_inputs_of(model, nodes, results), shapes)
    for each in measure.opset_import:
        if not each.domain:
            each.version = max(each.version, _FIRST_OPSET_WITH_EXPAND)
    return measure


def with_inputs_as_weights(model: ModelProto, inputs: Tensors) -> ModelProto:
    """It takes the same inputs as `model`, but its nodes read these values as weights."""
    result, held = ModelProto(), {}
    result.CopyFrom(model)
    for node in result.graph.node:
        for slot, name in enumerate(node.input):
            if name in inputs:
                node.input[slot] = f"probe_held_{name}"
                held[node.input[slot]] = inputs[name]
    return _with_weights(result, held)


def _with_weights(model: ModelProto, weights: Tensors) -> ModelProto:
    model.graph.initializer.extend(numpy_helper.from_array(x, name) for name, x in weights.items())
    model.ir_version = max(model.ir_version, _FIRST_IR_WITH_PLAIN_WEIGHTS)
    return model


def _with_inputs_of(
    model: ModelProto, nodes: Sequence[NodeProto], outputs: Sequence[ValueInfoProto]
) -> ModelProto:
    weights = {weight.name for weight in model.graph.initializer}
    inputs = [value for value in model.graph.input if value.name not in weights]
    graph = helper.make_graph(nodes, "probe", inputs, outputs)
    return helper.make_model(graph, ir_version=model.ir_version, opset_imports=model.opset_import)
