"""Write a Scan as a Loop, so that whatever opens a Loop's body opens a Scan's too."""

from collections.abc import Mapping
from typing import Any

from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trt_bisect.graph import edit, walk
from trt_bisect.graph.emitter import Emitter
from trt_bisect.tensors import literal

GLUE = "Added by trt_bisect."
"""The doc string of a node that only joins the user's nodes."""
FIRST_OPSET = 10
"""Before it, a Slice cannot reverse an axis, and a Scan may have a batch axis of its own."""


def scan_as_loop(node: NodeProto, model: ModelProto, ranks: Mapping[str, int]) -> None:
    """Turn a Scan of the main graph, with results of these ranks, into a Loop of the same name."""
    glue = Emitter(edit.unused_prefix(model, "scan"), GLUE)
    body, count = walk.attribute(node, "body"), walk.attribute(node, "num_scan_inputs")
    states = len(node.input) - count
    sequences, stacks = node.input[states:], node.output[states:]

    def each(name: str, tensors: list[str]) -> list[int]:
        return list(walk.attribute(node, name, [0] * len(tensors)))

    def constant(value: Any) -> str:
        name = glue.fresh()
        model.graph.initializer.append(numpy_helper.from_array(literal(value), name))
        return name

    def backwards(tensor: str, axis: int) -> str:
        return glue.emit("Slice", tensor, *map(constant, ([-1], [-(2**31)], [axis], [-1])))

    axes = each("scan_input_axes", sequences)
    turns = glue.emit("Gather", glue.emit("Shape", sequences[0]), constant(axes[0]))
    ordered = [
        backwards(name, axis) if is_reversed else name
        for name, axis, is_reversed in zip(
            sequences, axes, each("scan_input_directions", sequences), strict=True
        )
    ]
    before, number, goes_on = glue.take(), glue.fresh(), glue.fresh()
    for value, source, axis in zip(body.input[states:], ordered, axes, strict=True):
        glue.emit("Gather", source, number, axis=axis, result=value.name)
    again = glue.emit("Identity", goes_on)
    for position, inner in enumerate(glue.take()):
        body.node.insert(position, inner)
    del body.input[states:]
    body.input.insert(0, helper.make_tensor_value_info(goes_on, TensorProto.BOOL, []))
    body.input.insert(0, helper.make_tensor_value_info(number, TensorProto.INT64, []))
    body.output.insert(0, helper.make_tensor_value_info(again, TensorProto.BOOL, []))
    results = list(node.output[:states])
    ways = zip(
        stacks,
        each("scan_output_axes", stacks),
        each("scan_output_directions", stacks),
        strict=True,
    )
    for name, axis, is_reversed in ways:
        results.append(stacked := glue.fresh() if name and (axis or is_reversed) else name)
        if stacked != name:
            order = list(range(1, ranks[name]))
            order.insert(axis % (len(order) + 1), 0)
            source = backwards(stacked, 0) if is_reversed else stacked
            glue.emit("Transpose", source, perm=order, result=name)
    operands = [turns, constant(True), *node.input[:states]]
    position = list(model.graph.node).index(node)
    node.CopyFrom(helper.make_node("Loop", operands, results, node.name, body=body))
    for offset, added in enumerate(glue.take(), position + 1):
        model.graph.node.insert(offset, added)
    for offset, added in enumerate(before, position):
        model.graph.node.insert(offset, added)
