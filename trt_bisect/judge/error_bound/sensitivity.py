"""Work out, with no draw, how far a node's result moves for noise on its operands.

It is the root of the sum of squares of each operand element's effect, at a relative noise of 1.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, helper, numpy_helper

from trt_bisect.graph import Graph, cut, edit, walk
from trt_bisect.judge.error_bound.partial_sums import ORDERS, PLACES, PartialSum

_BILINEAR = ("Conv", "ConvTranspose", "Gemm", "MatMul")
_UNARY = """Celu Cos Elu Erf Exp Gelu HardSigmoid HardSwish LeakyRelu Log Mish Pow Reciprocal Selu
Sigmoid Sin Softplus Softsign Sqrt Tanh"""
# And how many operands of each get noise.
_ELEMENTWISE = dict.fromkeys(_UNARY.split(), 1) | dict.fromkeys(("Add", "Div", "Mul", "Sub"), 2)
# Large beside FP32's own rounding, and no larger than the noise of a narrow type.
_NUDGE = 2.0**-10
_FIRST_OPSET = 13  # Before it, Softmax flattens its operand.


def has_rule(node: NodeProto, opset: int) -> bool:
    op = walk.op(node)
    return op in (*_BILINEAR, *_ELEMENTWISE) or (op == "Softmax" and opset >= _FIRST_OPSET)


def model_for(graph: Graph, sums: Mapping[str, PartialSum | None]) -> ModelProto:
    """Make a widened model that gives, in turn, each of these FP32 results and its sensitivity.

    One with a partial sum gets two more: the largest error of a sum in FP16, and its typical norm.
    """
    writer, outputs = _Writer(graph, list(sums)), list[str]()
    for name, each in sums.items():
        outputs += name, writer.sensitivity(name), *(writer.of_sums(name, each) if each else ())
    return writer.giving(outputs)


class _Writer:
    def __init__(self, graph: Graph, names: Sequence[str]) -> None:
        self._model = model = edit.widen(cut.prune(graph, names))
        self._graph, self._prefix = model.graph, edit.unused_prefix(model, "sensitivity")
        self._nodes = {node.output[0]: node for node in model.graph.node if node.output}

    def giving(self, results: Sequence[str]) -> ModelProto:
        declared = {name: ValueInfoProto(name=name) for name in results}
        return cut.prune(Graph(self._model), results, declared)

    def sensitivity(self, name: str) -> str:
        node = self._nodes[name]
        if node.op_type in _BILINEAR:
            return self._of_product(node)
        return self._of_softmax(node) if node.op_type == "Softmax" else self._by_nudging(node)

    def of_sums(self, name: str, partial: PartialSum) -> tuple[str, str]:
        node, emit, sizes, squares = self._nodes[name], self._emit, [], []
        for order in range(ORDERS if partial.depends_on_order else 1):
            errors = []
            for draw in range(order, PLACES * ORDERS, ORDERS):
                operands, shares = node.input[:2], self._constant(partial.shares(draw, 1.0))
                operands[partial.slot] = emit("Mul", operands[partial.slot], shares)
                errors.append(self._again(node, *operands))
            sizes += [emit("Abs", each) for each in errors]
            squares.append(emit("Sum", *(emit("ReduceSumSquare", each) for each in errors)))
        mean = emit("Div", emit("Max", *squares), self._constant(PLACES))
        return emit("Max", *sizes), emit("Sqrt", mean)

    def _of_product(self, node: NodeProto) -> str:
        """Write a product's sensitivity.

        Each term has the noise of two operands. The bias is left out.
        """
        left, right = (self._emit("Mul", name, name) for name in node.input[:2])
        gain = self._constant(2 * walk.attribute(node, "alpha", 1.0))
        squares = self._again(node, left, self._emit("Mul", right, gain))
        return self._emit("Sqrt", self._emit("Abs", squares))

    def _of_softmax(self, node: NodeProto) -> str:
        """Write a Softmax's sensitivity.

        For a score s and its result y, that is y * sqrt(s^2 * (1 - 2y) + sum((y * s)^2)).
        """
        emit, result = self._emit, node.output[0]
        # A masked score is huge, and its result is 0.
        scores = emit("Clip", node.input[0], self._constant(-1e9), self._constant(1e9))
        weighted = emit("Mul", scores, result)
        axes = self._constant([walk.attribute(node, "axis", -1)], np.int64)
        others = emit("ReduceSum", emit("Mul", weighted, weighted), axes)
        own = emit("Mul", scores, emit("Sub", scores, emit("Add", weighted, weighted)))
        return emit("Mul", result, emit("Sqrt", emit("Abs", emit("Add", own, others))))

    def _by_nudging(self, node: NodeProto) -> str:
        emit, moves = self._emit, []
        for slot in range(_ELEMENTWISE[node.op_type]):
            operands = list(node.input)
            operands[slot] = emit("Mul", operands[slot], self._constant(1 + _NUDGE))
            moves.append(emit("Abs", emit("Sub", self._again(node, *operands), node.output[0])))
        return emit("Mul", emit("Max", *moves), self._constant(1 / _NUDGE))

    def _again(self, node: NodeProto, *operands: str) -> str:
        name = self._emit(node.op_type, *operands)
        self._graph.node[-1].attribute.extend(node.attribute)
        return name

    def _emit(self, op_type: str, *operands: str) -> str:
        name = f"{self._prefix}{len(self._graph.node)}"
        self._graph.node.append(helper.make_node(op_type, operands, [name], name))
        return name

    def _constant(self, value: Any, dtype: type = np.float32) -> str:
        name = f"{self._prefix}constant{len(self._graph.initializer)}"
        self._graph.initializer.append(numpy_helper.from_array(np.array(value, dtype), name))
        return name
