"""One node to replace, and a GraphSurgeon graph for its replacement."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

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
from trt_bisect.rewrites.facts import LARGEST_READ, DoesNotApply, Known, NodeFacts, Tensor, require
from trt_bisect.tensors import literal

__all__ = ["FINITE", "Site", "Tensor", "require"]

FINITE = "its data holds no infinity or NaN"
"""The assumption of a form that gives some elements a weight of zero, which would make a NaN."""


class Site(NodeFacts):
    """`site.Mul(x, 2)` adds a node and gives its result, whose type and shape are inferred.

    A number takes the type of the first tensor beside it, and a list of integers is INT64. A
    keyword becomes an attribute or an operand, whichever the model's opset wants: `axes=[1]`.
    Whatever is not known, or not valid at that opset, raises DoesNotApply.
    """

    def __init__(self, model: ModelProto, node: NodeProto, known: Known, prefix: str) -> None:
        super().__init__(model, node, known)
        self.graph = gs.Graph(opset=self.opset)
        self.lossless: list[Tensor] = []
        """The results of `narrowed`."""
        self.assumptions: list[str] = []
        self._prefix, self._count = prefix, 0

    def __getattr__(self, op: str) -> Callable[..., Tensor]:
        if not op[:1].isupper():
            raise AttributeError(op)
        return partial(self.add, op)

    def length(self, tensor: Tensor, axis: int) -> Tensor:
        """One dimension, static or not, as an INT64 vector of one element."""
        if (size := self.shape(tensor)[axis]) is not None:
            return self.constant([size])
        return self.Gather(self.Shape(tensor), [axis % self.rank(tensor)])

    def constant(self, value: Any, dtype: Any = None) -> Tensor:
        is_empty = isinstance(value, list | tuple) and not value
        dtype = np.int64 if is_empty else dtype
        array = literal(value) if dtype is None else np.array(value, dtype)
        return gs.Constant(self._name("constant"), array)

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

    def untyped(
        self, op: str, operands: Sequence[Tensor | None], count: int = 1, **attributes: Any
    ) -> list[Tensor]:
        """Add a node whose results get no types, such as a Loop or one that makes a sequence."""
        name, inputs = self._name(op), [self._operand(each, None) for each in operands]
        outputs = [gs.Variable(f"{name}_output_{slot}") for slot in range(count)]
        self.graph.nodes.append(gs.Node(op, name, attributes, inputs, outputs))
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

    def assume(self, condition: str) -> None:
        """State what the identity needs and nothing can prove. The report tells the user."""
        self.assumptions.append(condition)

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
            if walk.op(inner) == "Constant" and (value := walk.attribute(inner, "value")):
                name = renames[inner.output[0]]
                self._tensors[name] = gs.Constant(name, numpy_helper.to_array(value))
                continue
            node = NodeProto()
            node.CopyFrom(inner)
            walk.rename_reads(node, renames)
            node.output[:] = [renames.get(name, name) for name in node.output]
            attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
            inputs, outputs = (list(map(self.tensor, side)) for side in (node.input, node.output))
            name = self._name(inner.name or node.op_type)
            self.graph.nodes.append(
                gs.Node(node.op_type, name, attributes, inputs, outputs, node.domain)
            )
            with contextlib.suppress(DoesNotApply):  # A type that nothing asks for may be unknown.
                self._infer(self._schema(walk.op(node)), inputs, outputs, attributes)
            # GraphSurgeon exports only the constants that it sees a node read.
            for name in set(walk.reads(node)).difference(node.input):
                if isinstance(self.tensor(name), gs.Constant):
                    self.Identity(self.tensor(name))
        return [self.tensor(renames.get(value.name, value.name)) for value in body.output]

    def _name(self, word: str) -> str:
        self._count += 1
        return f"{self._prefix}{word}_{self._count}"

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
            if size is not None and size <= LARGEST_READ and self.is_constant(each):
                yield each.name, numpy_helper.from_array(self.value(each))
