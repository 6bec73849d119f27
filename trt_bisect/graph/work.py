"""Count the arithmetic of nodes, which says where a model spends its time."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from onnx import NodeProto

from trt_bisect.graph import walk
from trt_bisect.graph.index import SHAPE_OPS
from trt_bisect.tensors import Shape

# These only move or describe data.
_IDLE = SHAPE_OPS | {
    *("Constant", "ConstantOfShape", "Identity", "Cast", "CastLike", "Expand", "Tile", "Range"),
    *("Reshape", "Flatten", "Squeeze", "Unsqueeze", "Transpose", "Concat", "Split", "Slice"),
    *("Gather", "GatherElements", "GatherND", "Pad", "If", "Loop", "Scan"),
}
# The operand that holds the filters.
_CONVOLUTIONS = {"Conv": 1, "ConvInteger": 1, "DeformConv": 1, "QLinearConv": 3}
_CONVOLUTIONS |= {"com.microsoft.FusedConv": 1}
_MATRIX_PRODUCTS = ("MatMul", "MatMulInteger", "QLinearMatMul")
# The weights of these are tables, from which a row is only looked up.
_LOOK_UPS = ("EmbedLayerNormalization", "QEmbedLayerNormalization", "GatherBlockQuantized")


@dataclass(frozen=True)
class Work:
    multiplications: int = 0
    """Those of convolutions and matrix products."""
    elements: int = 0
    """How many results every other op computes."""

    def __add__(self, other: "Work") -> "Work":
        return Work(self.multiplications + other.multiplications, self.elements + other.elements)

    def __mul__(self, times: int) -> "Work":
        return Work(self.multiplications * times, self.elements * times)

    @property
    def total(self) -> int:
        return self.multiplications + self.elements

    def share_of(self, whole: "Work") -> float:
        """Give the share of the multiplications or, if the whole has none, of the elements."""
        if whole.multiplications:
            return self.multiplications / whole.multiplications
        return self.elements / (whole.elements or 1)


def work_of(node: NodeProto, shape: Callable[[str], Shape], weights: Callable[[str], bool]) -> Work:
    """Count a node's own work, without that of its bodies. `weights` tells the stored tensors."""
    op = walk.op(node)
    if op in _IDLE or not node.input:
        return Work()
    operands, result = [shape(name) for name in node.input], shape(walk.writes(node)[0])
    first, size = operands[0], math.prod(result)
    rows = math.prod(first[:-1])
    if op in _CONVOLUTIONS:
        return Work(size * math.prod(operands[_CONVOLUTIONS[op]][1:]))
    if op == "ConvTranspose":
        return Work(math.prod(first) * math.prod(operands[1][1:]))
    if op in _MATRIX_PRODUCTS:
        return Work(size * math.prod(first[-1:]))
    if op == "Gemm":
        return Work(math.prod(first) * math.prod(result[-1:]))
    if op in ("LSTM", "GRU", "RNN"):
        return Work(rows * (math.prod(operands[1]) + math.prod(operands[2])))
    if op == "Attention":
        return Work(2 * math.prod(first) * math.prod(operands[1][-2:-1]))
    if op == "Einsum" and len(operands) > 1:
        return Work(size * _summed(walk.attribute(node, "equation").decode(), operands))
    if node.op_type == "MatMulNBits":
        return Work(size * first[-1])
    if node.op_type in _LOOK_UPS:
        return Work(0, size)
    # An op of another domain that has matrices of weights most likely multiplies each row by them.
    stored = (shape(name) for name in node.input[1:] if op != node.op_type and weights(name))
    products = rows * sum(math.prod(each) for each in stored if len(each) > 1)
    return Work(products, 0 if products else size)


def _summed(equation: str, operands: list[Shape]) -> int:
    """Count the terms that an Einsum adds up for each of its results."""
    terms, arrow, result = equation.replace(" ", "").partition("->")
    sizes: dict[str, int] = {}
    for term, shape in zip(terms.split(","), operands, strict=True):
        before, _, after = term.partition("...")
        sizes.update(zip(before, shape, strict=False))
        sizes.update(zip(after[::-1], shape[::-1], strict=False))
    kept = result if arrow else [label for label in sizes if terms.count(label) == 1]
    return math.prod(size for label, size in sizes.items() if label not in kept)
