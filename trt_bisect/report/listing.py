"""Write a reproducer's model as text, with its types and its small constants."""

import math
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, ValueInfoProto, defs

from trt_bisect.graph import stored, types, walk
from trt_bisect.report import words
from trt_bisect.tensors import Array, Profile, Tensors, format_shape, is_float

_MOST_LINES = 80
_MOST_VALUES = 8


class Listing:
    """Describes the model that is saved, and reads nothing but that and its inputs."""

    def __init__(
        self, model: ModelProto, inputs: Tensors, profiles: Sequence[Profile], *, is_neutral: bool
    ) -> None:
        self._model, self._inputs, self._profiles = model, inputs, profiles
        self._is_neutral, self._types = is_neutral, types.infer(model, {})
        graphs = walk.nested_graphs(model.graph)
        self._constants = {weight.name for graph in graphs for weight in graph.initializer}
        nodes = (node for graph in graphs for node in graph.node if walk.op(node) == "Constant")
        self._constants.update(node.output[0] for node in nodes)

    def lines(self) -> list[str]:
        """List the inputs, weights and nodes, with those of bodies and functions."""
        graph = self._model.graph
        every = [self._input(x) for x in graph.input if x.name in self._inputs]
        every += self._graph(graph)
        for function in self._model.functions:
            every.append(f"function {function.name}({', '.join(function.input)}):")
            # The types of a function's tensors depend on its call.
            every += _indented(self._nodes(function.node, with_types=False))
            every += _indented([f"return {', '.join(function.output)}"])
        extra = len(every) - _MOST_LINES
        return every[:_MOST_LINES] + [f"and {extra} more lines"] * (extra > 0)

    def traits(self, culprit: str) -> Iterator[str]:
        """Say what is true of this node's operands and attributes, the least usual first."""
        nodes = walk.nested_nodes(self._model.graph.node)
        if (node := next((each for each in nodes if each.name == culprit), None)) is None:
            return
        operands = list(dict.fromkeys(filter(None, node.input)))
        for name in operands:
            roles = [self._role(node, at) for at, each in enumerate(node.input) if each == name]
            if len(roles) > 1:
                listed = words.listed(roles)
                yield f"One tensor, '{name}', is {len(roles)} of its operands: {listed}."
        known = {name: self._types[name] for name in operands if name in self._types}
        if empty := [f"'{name}'" for name, kind in known.items() if kind.size == 0]:
            yield f"These operands are empty: {words.listed(empty)}."
        if operands:
            typed = (
                f"'{x}' is {'a constant ' * (x in self._constants)}{self._type(x)}"
                for x in operands
            )
            yield f"Of its operands, {words.listed(list(typed))}."
        if given := self._attributes(node):
            yield f"It sets {', '.join(given)}."

    def _role(self, node: NodeProto, position: int) -> str:
        """Give an operand's name in the op's schema or, with none of its own, its position."""
        try:
            formal = defs.get_schema(node.op_type, walk.opset(self._model), node.domain).inputs
        except defs.SchemaError:
            formal = []
        is_named = len(formal) >= len(node.input)
        return str(formal[position].name) if is_named else f"input {position}"

    def _input(self, value: ValueInfoProto) -> str:
        name, array = value.name, self._inputs[value.name]
        text = f"input {name}: {self._type(name)}"
        if types.declared(value).shape is None:
            text += f", fed {format_shape(array.shape)}"
        # Integers and flags may choose a shape or a branch. Floats are only data.
        if not is_float(array.dtype) and array.size <= _MOST_VALUES and not self._is_neutral:
            text += _values(array)
        ranges = ["/".join(map(format_shape, x[name])) for x in self._profiles if name in x]
        return text + (f"  # min/opt/max {words.listed(ranges)}" if ranges else "")

    def _graph(self, graph: GraphProto) -> Iterator[str]:
        for weight in graph.initializer:
            kind = _in_words(types.TensorType(weight.data_type, tuple(weight.dims)))
            yield f"weight {weight.name}: {kind}{self._shown(stored.Stored(weight.name, weight))}"
        yield from self._nodes(graph.node)
        yield f"return {', '.join(each.name for each in graph.output)}"

    def _nodes(self, nodes: Iterable[NodeProto], *, with_types: bool = True) -> Iterator[str]:
        for node in nodes:
            arguments = ", ".join([*(x or "_" for x in node.input), *self._attributes(node)])
            results = [self._type(name) for name in walk.writes(node) if with_types]
            comment = " -> ".join(filter(None, (node.name, ", ".join(results))))
            yield f"{', '.join(node.output)} = {node.op_type}({arguments})  # {comment}"
            for body in (each for each in node.attribute if each.type == each.GRAPH):
                given = ", ".join(f"{x.name}: {self._type(x.name)}" for x in body.g.input)
                yield from _indented([f"{body.name}({given}):", *_indented(self._graph(body.g))])

    def _attributes(self, node: NodeProto) -> list[str]:
        """List a node's attributes. A neutral model's keep their values back if those are data."""
        if not self._is_neutral:
            return words.attributes(node)
        held = {x.name: stored.held_by(self._model, node, x) for x in node.attribute}
        hidden = {name for name, data in held.items() if not all(map(self._shown, data))}
        pairs = (each.partition("=") for each in words.attributes(node))
        return [f"{name}={'...' if name in hidden else value}" for name, _, value in pairs]

    def _shown(self, value: stored.Stored) -> str:
        """Give " = " and a small array's values, or nothing.

        A neutral model may have had to keep a weight. That stays in its file, since this text is
        pasted in public. Short INT64 arrays, such as axes, are structure and always stay.
        """
        if isinstance(value.holder, TensorProto) and math.prod(value.holder.dims) > _MOST_VALUES:
            return ""
        array = value.read()
        is_structure = array.dtype == np.int64 and array.ndim <= 1
        is_shown = array.size <= _MOST_VALUES and (is_structure or not self._is_neutral)
        return _values(array) if is_shown else ""

    def _type(self, name: str) -> str:
        return _in_words(self._types[name]) if name in self._types else "unknown"


def _in_words(kind: types.TensorType) -> str:
    if not kind.element:
        return "non-tensor"
    element = TensorProto.DataType.Name(kind.element).lower()
    element = {"float": "float32", "double": "float64"}.get(element, element)
    sizes = ("?" if size is None else str(size) for size in kind.dims or ())
    return element if kind.dims is None else f"{element}[{','.join(sizes)}]"


def _values(array: Array) -> str:
    """Give " = " and an array's numbers. Strings are left out, as they may hold a local path."""
    if array.dtype.kind in "OSU":
        return ""
    each = [f"{x:.7g}" if isinstance(x, float) else str(x) for x in array.ravel().tolist()]
    return f" = [{', '.join(each)}]" if array.ndim else f" = {each[0]}"


def _indented(lines: Iterable[str]) -> Iterator[str]:
    return (f"  {line}" for line in lines)
