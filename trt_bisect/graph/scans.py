"""Write a Scan as a Loop, so that whatever opens a Loop's body opens a Scan's too."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trt_bisect.graph import edit, walk

GLUE = "Added by trt_bisect."
"""The doc string of a node that only joins the user's nodes."""
FIRST_OPSET = 10
"""Before it, a Slice cannot reverse an axis, and a Scan may have a batch axis of its own."""


def scan_as_loop(node: NodeProto, model: ModelProto, ranks: Mapping[str, int]) -> None:
    """Turn a Scan of the main graph, with results of these ranks, into a Loop of the same name."""
    glue = _Glue(edit.unused_prefix(model, "scan"), model)
    body, count = walk.attribute(node, "body"), walk.attribute(node, "num_scan_inputs")
    states = len(node.input) - count
    sequences, stacks = node.input[states:], node.output[states:]

    def each(name: str, tensors: list[str]) -> list[int]:
        return list(walk.attribute(node, name, [0] * len(tensors)))

    axes = each("scan_input_axes", sequences)
    turns = glue.add("Gather", glue.add("Shape", sequences[0]), glue.constant(axes[0]))
    ordered = [
        glue.reversed(name, axis) if is_reversed else name
        for name, axis, is_reversed in zip(
            sequences, axes, each("scan_input_directions", sequences), strict=True
        )
    ]
    before, number, goes_on = glue.take(), glue.name(), glue.name()
    for value, source, axis in zip(body.input[states:], ordered, axes, strict=True):
        glue.add("Gather", source, number, axis=axis, result=value.name)
    again = glue.add("Identity", goes_on)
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
        results.append(stacked := glue.name() if name and (axis or is_reversed) else name)
        if stacked != name:
            order = list(range(1, ranks[name]))
            order.insert(axis % (len(order) + 1), 0)
            source = glue.reversed(stacked, 0) if is_reversed else stacked
            glue.add("Transpose", source, perm=order, result=name)
    operands = [turns, glue.constant(True), *node.input[:states]]
    position = list(model.graph.node).index(node)
    node.CopyFrom(helper.make_node("Loop", operands, results, node.name, body=body))
    for offset, added in enumerate(glue.take(), position + 1):
        model.graph.node.insert(offset, added)
    for offset, added in enumerate(before, position):
        model.graph.node.insert(offset, added)


class _Glue:
    """Collects new nodes, and gives the model their constants."""

    def __init__(self, prefix: str, model: ModelProto) -> None:
        self._prefix, self._model, self._count = prefix, model, 0
        self._nodes: list[NodeProto] = []

    def name(self) -> str:
        self._count += 1
        return f"{self._prefix}{self._count}"

    def constant(self, value: Any) -> str:
        self._model.graph.initializer.append(
            numpy_helper.from_array(np.array(value), name := self.name())
        )
        return name

    def add(self, op: str, *operands: str, result: str = "", **attributes: Any) -> str:
        name = self.name()
        self._nodes.append(
            helper.make_node(op, operands, [result or name], name, GLUE, **attributes)
        )
        return result or name

    def reversed(self, tensor: str, axis: int) -> str:
        return self.add("Slice", tensor, *map(self.constant, ([-1], [-(2**31)], [axis], [-1])))

    def take(self) -> list[NodeProto]:
        """The nodes that were added since the last call."""
        nodes, self._nodes = self._nodes, []
        return nodes
