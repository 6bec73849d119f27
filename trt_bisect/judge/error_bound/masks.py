"""Find the arithmetic on masks that must be spared noise.

Attention masks are written `(1 - mask) * -3e38`. Any noise on those ones would swamp the model,
and any on that factor could make it infinite. Either would excuse every result.
"""

import itertools
import math
import operator
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import TypeAlias

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto

from trt_bisect.graph import external, types, walk
from trt_bisect.judge.error_bound import rounding
from trt_bisect.tensors import Array

_Values: TypeAlias = frozenset[float]

HUGE = 1e38
# A product with one of these is exact, so they stay exact however a compiler regroups the terms.
_EXACT_VALUES = (-2.0, -1.0, 0.0, 1.0, 2.0)
_ZERO_OR_ONE = frozenset({0.0, 1.0})
_LARGEST_WEIGHT_READ, _GLANCE = 2**22, 64
_ARITHMETIC: dict[str, Callable[..., float]] = {
    "Abs": abs,
    "Add": operator.add,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Sub": operator.sub,
}
_COMPARING = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_MOVING = (
    *("Cast", "CastLike", "Expand", "Flatten", "Gather", "GatherElements", "GatherND", "Identity"),
    *("ReduceMax", "ReduceMin", "Reshape", "Slice", "Split", "Squeeze", "Tile", "Transpose"),
    *("Trilu", "Unsqueeze"),
)
# The operands whose values each op works on.
_OPERANDS = {
    **dict.fromkeys(_MOVING, slice(1)),
    **dict.fromkeys((*_ARITHMETIC, *_COMPARING, "Concat", "Max", "Min"), slice(None)),
    "Where": slice(1, None),
}


class Masks:
    """Tells which nodes do exact arithmetic on masks.

    It must be shown one graph's nodes in running order.
    """

    def __init__(self, inputs: Mapping[str, Array], known: Mapping[str, types.TensorType]) -> None:
        self._known = known
        # Arrays and weights are read only when an op above needs them.
        self._tensors = ChainMap[str, _Values | Array | TensorProto | None](dict(inputs))

    def inside(self, graph: GraphProto, *, is_body: bool) -> "Masks":
        inner = Masks({}, self._known)
        inner._tensors = self._tensors.new_child({each.name: each for each in graph.initializer})
        inner._tensors.update((each.name, None) for each in graph.input if is_body)
        return inner

    def is_exact(self, node: NodeProto) -> bool:
        op = walk.op(node)
        if op in ("Constant", "ConstantOfShape"):
            self._tensors[node.output[0]] = _constant(node)
            return False
        if op not in _OPERANDS:
            return False
        operands = []
        for name in node.input[_OPERANDS[op]]:
            if (values := self._values(name)) is None:
                return False
            operands.append(values)
        if op in _ARITHMETIC:
            result = frozenset(itertools.starmap(_ARITHMETIC[op], itertools.product(*operands)))
        elif op in _COMPARING or self._kind(node.output[0]) == "b":
            result = _ZERO_OR_ONE
        else:
            result = frozenset({0.0} if op == "Trilu" else ()).union(*operands)
        is_unsigned = self._kind(node.output[0]) == "u"
        if not result.issubset(_EXACT_VALUES) or (is_unsigned and min(result, default=0) < 0):
            return False
        self._tensors.update(dict.fromkeys(node.output, result))
        return True

    def _kind(self, name: str) -> str:
        kind = self._known.get(name)
        return kind.dtype.kind if kind and kind.element else ""

    def _values(self, name: str) -> _Values | None:
        if self._kind(name) == "b":
            return _ZERO_OR_ONE
        found = self._tensors.get(name)
        if isinstance(found, TensorProto):
            is_readable = found.data_type in types.PORTABLE_TYPES
            is_small = math.prod(found.dims) <= _LARGEST_WEIGHT_READ
            found = external.to_array(found) if is_readable and is_small else None
        if isinstance(found, np.ndarray):
            found = _values_in(found)
        self._tensors[name] = found
        return found


def huge_tensors(model: ModelProto) -> set[str]:
    """Find the tensors that may hold a scalar constant beyond HUGE."""
    found = set()
    for graph in walk.nested_graphs(model.graph):
        found |= {each.name for each in graph.initializer if _is_huge(each)}
    for node in walk.nested_nodes(model.graph.node):
        op = walk.op(node)
        if op in ("Constant", "ConstantOfShape"):
            found.update(node.output if _is_huge(_constant(node)) else ())
        elif not found.isdisjoint(node.input) and (op in _OPERANDS or rounding.is_exact(node)):
            found.update(node.output)
    return found


def _is_huge(value: Array | TensorProto | None) -> bool:
    if isinstance(value, TensorProto):
        is_scalar = value.data_type == TensorProto.FLOAT and math.prod(value.dims) == 1
        value = external.to_array(value) if is_scalar else None
    return value is not None and value.size == 1 and HUGE < abs(value.item()) < math.inf


def _constant(node: NodeProto) -> Array | TensorProto | None:
    for name in ("value_float", "value_floats", "value_int", "value_ints"):
        if (value := walk.attribute(node, name)) is not None:
            return np.array(value)
    default = np.zeros(()) if node.op_type == "ConstantOfShape" else None
    tensor: Array | TensorProto | None = walk.attribute(node, "value", default)
    return tensor


def _values_in(array: Array) -> _Values | None:
    if array.dtype.kind in "OSUc":
        return None
    for part in (array.flat[:_GLANCE], array):
        if not np.isin(part.astype(np.float64), _EXACT_VALUES).all():
            return None
    return frozenset(np.unique(array.astype(np.float32)).tolist())
