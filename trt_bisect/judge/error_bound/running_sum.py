"""Write the ONNX nodes that really add up a product's terms in FP16.

Once a running sum is large, terms below half its last place are lost, all of them the same way. So
the error grows with their count, and not with its root as noise does. Attention has such sums: one
large probability, and then a thousand tiny ones.
"""

import math
from collections.abc import Callable, Container, Mapping
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper

from trt_bisect.graph import external, types, walk
from trt_bisect.graph.emitter import Emitter
from trt_bisect.graph.types import TensorType
from trt_bisect.judge.error_bound.weights import LARGE
from trt_bisect.rewrites import Known, inside, rewritten
from trt_bisect.rewrites.ops import bodies, einsum
from trt_bisect.tensors import Array, cast

FIRST_OPSET = 11
USUALLY_AT_ONCE = 16
"""How many terms TensorRT 8.5 and TensorRT-RTX were seen to add before they round, on Hopper."""
HOLDERS = {"Attention": bodies.standard_body, "Einsum": einsum.einsum_by_mat_mul}
"""The ops that hold MatMuls, each with the rewrite that brings those out."""
# Fewer terms lose no more than noise allows for.
FEWEST_TERMS = 256
# The share of a column's magnitudes that its sum keeps, from which it counts as of one sign.
_ONE_SIGN = 0.5
# Veltkamp's splitting by this factor rounds FP32 to 11 bits.
_SPLITTER = 2.0**13 + 1


class Summing(NamedTuple):
    """Says which of a model's long sums a run makes in FP16, and how."""

    at_once: int
    """How many terms are added before each rounding."""
    first: int = 0
    step: int = 1

    def of(self, number: int) -> int:
        """Give the terms at once for the sum of that number, or 0 if it is left exact."""
        return self.at_once if number % self.step == self.first else 0


def with_mat_muls(model: ModelProto, inputs: Mapping[str, Array]) -> ModelProto:
    """Spell out the ops that hold MatMuls, in bodies too, so that their sums can be reached."""
    for op, form in HOLDERS.items():
        nodes = (x for x in model.graph.node if op in map(walk.op, walk.nested_nodes([x])))
        if forms := {x.name: form if walk.op(x) == op else inside(form, op) for x in nodes}:
            model = rewritten(model, forms, Known(types.infer(model, inputs).get, lambda _: None))
    return model


def summed_axes(node: NodeProto) -> tuple[int, int]:
    """Give the axis of each operand along which a MatMul, a Gemm or a Conv sums."""
    op = walk.op(node)
    if op == "Gemm":
        is_left_turned, is_right_turned = (walk.attribute(node, x) for x in ("transA", "transB"))
        return -2 if is_left_turned else -1, -1 if is_right_turned else -2
    return (1, 1) if op == "Conv" else (-1, -2)


def may_lose_terms(
    node: NodeProto,
    known: Mapping[str, TensorType],
    fixed: Container[str],
    weights: Mapping[str, TensorProto],
) -> bool:
    """Say whether a node is a product that may have many terms of one sign.

    If its second operand is `fixed`, it must be one of the `weights`, and have such a column.
    """
    if walk.op(node) not in ("Conv", "Gemm", "MatMul") or (walk.attribute(node, "group") or 1) != 1:
        return False
    if any(name not in known for name in node.input[:2]):
        return False
    axes = summed_axes(node)
    left, right = (known[name].dims or (None, None) for name in node.input[:2])
    if len(right) < 2 or (left[axes[0]] or right[axes[1]] or FEWEST_TERMS) < FEWEST_TERMS:
        return False
    weight = weights.get(node.input[1])
    return node.input[1] not in fixed or (weight is not None and _has_one_sign(weight, axes[1]))


def _has_one_sign(weight: TensorProto, axis: int) -> bool:
    """Say whether some column is mostly of one sign. In most weights, what is lost would cancel."""
    if math.prod(weight.dims) >= LARGE:
        return False
    values = cast(external.to_array(weight), np.float32)
    return bool((abs(values.sum(axis)) > _ONE_SIGN * abs(values).sum(axis)).any())


def running_sum(
    out: Emitter, product: NodeProto, again: Callable[[list[str]], str], size: str, turns: str
) -> str:
    """Compute a product again, in `turns` that each add `size` terms and round the sum.

    `again` writes the product of some terms, with no bias. The sum has FP16's digits and not its
    range, so nothing overflows or becomes subnormal.
    """
    emit, constant = out.emit, out.emit_constant
    turn, goes_on, before = out.fresh(), out.fresh(), out.fresh()
    axes = [constant([axis]) for axis in summed_axes(product)]
    splitter = constant(_SPLITTER, "float32")
    zeros = emit("ConstantOfShape", emit("Shape", product.output[0]))
    outer, out.nodes = out.nodes, []
    start = emit("Mul", turn, size)
    ends = start, emit("Add", start, size)
    terms = [emit("Slice", x, *ends, axis) for x, axis in zip(product.input[:2], axes, strict=True)]
    exact = emit("Add", before, again(terms))
    scaled = emit("Mul", exact, splitter)
    after = emit("Sub", scaled, emit("Sub", scaled, exact))
    still_goes_on, value = emit("Identity", goes_on), helper.make_tensor_value_info
    inputs = [value(turn, TensorProto.INT64, []), value(goes_on, TensorProto.BOOL, [])]
    body = helper.make_graph(
        out.nodes,
        out.fresh(),
        [*inputs, value(before, TensorProto.FLOAT, None)],
        [value(still_goes_on, TensorProto.BOOL, []), value(after, TensorProto.FLOAT, None)],
    )
    out.nodes = outer
    return emit("Loop", turns, constant(True, bool), zeros, body=body)
