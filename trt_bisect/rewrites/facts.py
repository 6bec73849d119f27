"""What a rewrite may rely on: a node's attributes, and the types and values of tensors."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
import onnx_graphsurgeon as gs
from onnx import ModelProto, NodeProto, defs, helper

from trt_bisect.graph import rewire, walk
from trt_bisect.graph.types import TensorType
from trt_bisect.tensors import Array, DType

Tensor: TypeAlias = gs.Tensor

LARGEST_READ = 64
"""Shape inference reads operands such as a Reshape's target, and has no use for larger weights."""


class DoesNotApply(Exception):
    """The identity does not hold for this node, or cannot be written at the model's opset."""


def require(condition: object) -> None:
    if not condition:
        raise DoesNotApply


@dataclass(frozen=True)
class Known:
    """What holds for a model's tensors at every input. Either gives None where it cannot tell."""

    type: Callable[[str], TensorType | None]
    """A dimension that may vary is None."""
    value: Callable[[str], Array | None]
    inner: frozenset[str] = frozenset()
    """In a body, the names that it and the bodies around it define."""


class NodeFacts:
    """Whatever is not known raises DoesNotApply."""

    def __init__(self, model: ModelProto, node: NodeProto, known: Known) -> None:
        self.model, self.node, self.op, self.opset = model, node, walk.op(node), walk.opset(model)
        self.known = known
        self._tensors: dict[str, Tensor] = {}
        self._types: dict[str, TensorType] = {}

    # The node as it is.

    @property
    def inputs(self) -> list[Any]:
        """With None for an optional one that is left out."""
        return [self.tensor(name) if name else None for name in self.node.input]

    def input(self, slot: int) -> Any:
        return self.inputs[slot] if slot < len(self.node.input) else None

    def output(self, slot: int = 0) -> Tensor:
        """Only for its type and shape."""
        return gs.Variable(self.node.output[slot])

    def has_output(self, slot: int) -> bool:
        return slot < len(self.node.output) and bool(self.node.output[slot])

    @property
    def schema(self) -> defs.OpSchema:
        return self._schema(self.op)

    @property
    def attributes(self) -> dict[str, Any]:
        """Those that the node states."""
        return {each.name: _plain(helper.get_attribute_value(each)) for each in self.node.attribute}

    def setting(self, name: str, default: Any = None) -> Any:
        """An attribute, its default, or the constant operand that later opsets have for it."""
        if name in self.attributes:
            return self.attributes[name]
        slots = [each.name for each in self.schema.inputs]
        if name in slots and (operand := self.input(slots.index(name))) is not None:
            return self.value(operand).tolist()
        stated = self.schema.attributes.get(name)
        is_stated = stated and stated.default_value.type
        return _plain(helper.get_attribute_value(stated.default_value)) if is_stated else default  # type: ignore[union-attr]

    # Any tensor, old or new.

    def dtype(self, tensor: Tensor) -> DType:
        return self._type(tensor).dtype

    def shape(self, tensor: Tensor) -> tuple[int | None, ...]:
        if (dims := self._type(tensor).dims) is None:
            raise DoesNotApply
        return dims

    def rank(self, tensor: Tensor) -> int:
        return len(self.shape(tensor))

    def size(self, tensor: Tensor, axis: int) -> int:
        """For a dimension that must be static."""
        if (size := self.shape(tensor)[axis]) is None:
            raise DoesNotApply
        return size

    def is_constant(self, tensor: Tensor) -> bool:
        return isinstance(tensor, gs.Constant) or self.known.value(tensor.name) is not None

    def value(self, tensor: Tensor) -> Array:
        require(self.is_constant(tensor))
        is_new = isinstance(tensor, gs.Constant)
        return np.asarray(tensor.values if is_new else self.known.value(tensor.name))

    def writer(self, name: str) -> NodeProto | None:
        """The node of the main graph that writes this tensor, if one does."""
        return None if name in self.known.inner else rewire.writer(self.model.graph, name)

    def tensor(self, name: str) -> Tensor:
        """Give the model's tensor of that name."""
        return self._tensors.setdefault(name, gs.Variable(name)) if name else gs.Variable.empty()

    def _schema(self, op: str) -> defs.OpSchema:
        try:
            return defs.get_schema(op, self.opset)
        except defs.SchemaError:
            raise DoesNotApply from None

    def _type(self, tensor: Tensor) -> TensorType:
        if isinstance(tensor, gs.Constant):
            return TensorType(helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.values.shape)
        kind = self._types.get(tensor.name) or self.known.type(tensor.name)
        if kind is None or not kind.element:
            raise DoesNotApply
        return kind


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value
