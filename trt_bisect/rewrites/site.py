"""One node to replace: what is known of it, and a GraphSurgeon graph for its replacement."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

import numpy as np
import onnx_graphsurgeon as gs
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    checker,
    defs,
    helper,
    numpy_helper,
    shape_inference,
)

from trt_bisect.graph import types, walk
from trt_bisect.graph.types import TensorType
from trt_bisect.tensors import Array, DType

Tensor: TypeAlias = gs.Tensor
# Shape inference reads operands such as a Reshape's target, and has no use for weights.
_LARGEST_READ = 64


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


class Site:
    """`site.Mul(x, 2)` adds a node and gives its result, whose type and shape are inferred.

    A number takes the type of the first tensor beside it, and a list of integers is INT64. A
    keyword becomes an attribute or an operand, whichever the model's opset wants: `axes=[1]`.
    Whatever is not known, or not valid at that opset, raises DoesNotApply.
    """

    def __init__(self, model: ModelProto, node: NodeProto, known: Known, prefix: str) -> None:
        self.model, self.node, self.op, self.opset = model, node, walk.op(node), walk.opset(model)
        self.graph = gs.Graph(opset=self.opset)
        self.lossless: list[Tensor] = []
        """The results of `narrowed`."""
        self._known, self._prefix, self._count = known, prefix, 0
        self._tensors: dict[str, Tensor] = {}
        self._types: dict[str, TensorType] = {}

    def __getattr__(self, op: str) -> Callable[..., Tensor]:
        if not op[:1].isupper():
            raise AttributeError(op)
        return partial(self.add, op)

    # The node as it is.

    @property
    def inputs(self) -> list[Any]:
        """With None for an optional one that is left out."""
        return [self._tensor(name) if name else None for name in self.node.input]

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

    def length(self, tensor: Tensor, axis: int) -> Tensor:
        """One dimension, static or not, as an INT64 vector of one element."""
        if (size := self.shape(tensor)[axis]) is not None:
            return self.constant([size])
        return self.Gather(self.Shape(tensor), [axis % self.rank(tensor)])

    def is_constant(self, tensor: Tensor) -> bool:
        return isinstance(tensor, gs.Constant) or self._known.value(tensor.name) is not None

    def value(self, tensor: Tensor) -> Array:
        require(self.is_constant(tensor))
        is_new = isinstance(tensor, gs.Constant)
        return np.asarray(tensor.values if is_new else self._known.value(tensor.name))

    # The replacement.

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        is_empty = isinstance(value, list | tuple) and not value
        return gs.Constant(self._name("constant"), np.array(value, np.int64 if is_empty else dtype))

    def add(self, op: str, *operands: Any, **settings: Any) -> Tensor:
        return self.add_many(op, 1, *operands, **settings)[0]

    def add_many(self, op: str, count: int, *operands: Any, **settings: Any) -> list[Tensor]:
        """For a node with `count` results. A setting of None is left out."""
        schema, given = self._schema(op), list(operands)
        settings = {key: value for key, value in settings.items() if value is not None}
        for slot, formal in enumerate(schema.inputs):
            if formal.name in settings and formal.name not in schema.attributes:
                given += [None] * (slot + 1 - len(given))
                given[slot] = settings.pop(formal.name)
        while given and given[-1] is None:
            given.pop()
        tensors = (each for each in given[op == "Where" :] if isinstance(each, gs.Tensor))
        like = next(tensors, None)
        inputs = [self._operand(each, like) for each in given]
        name = self._name(op)
        outputs = [gs.Variable(f"{name}_output_{slot}") for slot in range(count)]
        self._infer(schema, inputs, outputs, settings)
        self.graph.nodes.append(gs.Node(op, name, settings, inputs, outputs))
        return outputs

    def again(self, *operands: Any, **changed: Any) -> list[Tensor]:
        """The node's own op and attributes, on other operands."""
        return self.add_many(self.op, len(self.node.output), *operands, **self.attributes | changed)

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        if self.dtype(tensor) == dtype:
            return tensor
        if self.is_constant(tensor):
            return self.constant(self.value(tensor).astype(dtype))
        return self.Cast(tensor, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def narrowed(self, tensor: Tensor, dtype: Any) -> Tensor:
        """A Cast that is sure to change no value, so a Cast after it can skip it."""
        self.lossless.append(result := self.cast(tensor, dtype))
        return result

    def graft(self, body: GraphProto, operands: Sequence[Tensor] = ()) -> list[Tensor]:
        """Add the nodes of a graph, which may also read the model's tensors. Gives its outputs."""
        prefix = self._name("body") + "/"
        renames = {name: prefix + name for name in walk.local_names(body) if name}
        for formal, operand in zip(body.input, operands, strict=True):
            renames[formal.name], self._tensors[operand.name] = operand.name, operand
        for weight in body.initializer:
            name = renames[weight.name]
            self._tensors[name] = gs.Constant(name, numpy_helper.to_array(weight))
        for inner in body.node:
            node = NodeProto()
            node.CopyFrom(inner)
            walk.rename_reads(node, renames)
            node.output[:] = [renames.get(name, name) for name in node.output]
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            inputs, outputs = (list(map(self._tensor, side)) for side in (node.input, node.output))
            name = self._name(inner.name or node.op_type)
            self.graph.nodes.append(
                gs.Node(node.op_type, name, attributes, inputs, outputs, node.domain)
            )
            with contextlib.suppress(DoesNotApply):  # A type that nothing asks for may be unknown.
                self._infer(self._schema(walk.op(node)), inputs, outputs, attributes)
            # GraphSurgeon exports only the constants that it sees a node read.
            for name in set(walk.reads(node)).difference(node.input):
                if isinstance(self._tensor(name), gs.Constant):
                    self.Identity(self._tensor(name))
        return [self._tensor(renames.get(value.name, value.name)) for value in body.output]

    def _name(self, word: str) -> str:
        self._count += 1
        return f"{self._prefix}{word}_{self._count}"

    def _tensor(self, name: str) -> Tensor:
        return self._tensors.setdefault(name, gs.Variable(name)) if name else gs.Variable.empty()

    def _schema(self, op: str) -> defs.OpSchema:
        try:
            return defs.get_schema(op, self.opset)
        except defs.SchemaError:
            raise DoesNotApply from None

    def _type(self, tensor: Tensor) -> TensorType:
        if isinstance(tensor, gs.Constant):
            return TensorType(helper.np_dtype_to_tensor_dtype(tensor.dtype), tensor.values.shape)
        kind = self._types.get(tensor.name) or self._known.type(tensor.name)
        if kind is None or not kind.element:
            raise DoesNotApply
        return kind

    def _operand(self, given: Any, like: Tensor | None) -> Tensor:
        if given is None or isinstance(given, gs.Tensor):
            return gs.Variable.empty() if given is None else given
        is_number = type(given) in (int, float)
        return self.constant(given, self.dtype(like) if is_number and like is not None else None)

    def _infer(
        self,
        schema: defs.OpSchema,
        inputs: list[Tensor],
        outputs: list[Tensor],
        attributes: dict[str, Any],
    ) -> None:
        kinds = {each.name: self._type(each) for each in inputs if each.name}
        declared = {n: helper.make_tensor_type_proto(x.element, x.dims) for n, x in kinds.items()}
        try:
            names = ([each.name for each in side] for side in (inputs, outputs))
            node = helper.make_node(schema.name, next(names), next(names), **attributes)
            opsets = list(self.model.opset_import)
            found = shape_inference.infer_node_outputs(
                schema, node, declared, dict(self._small_constants(inputs)), None, opsets
            )
        except (checker.ValidationError, shape_inference.InferenceError, ValueError):
            raise DoesNotApply from None
        for name, kind in found.items():
            self._types[name] = types.declared(helper.make_value_info(name, kind))

    def _small_constants(self, tensors: Sequence[Tensor]) -> Iterator[tuple[str, Any]]:
        for each in (tensor for tensor in tensors if tensor.name):
            size = self._type(each).size
            if size is not None and size <= _LARGEST_READ and self.is_constant(each):
                yield each.name, numpy_helper.from_array(self.value(each))


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    return value.decode(errors="replace") if isinstance(value, bytes) else value
