"""Infer the shapes that hold at every input, whatever the model declares of its inner tensors.

Nothing enforces what an If, Loop or Scan body declares, and exporters write the sizes that they
saw while tracing. ONNX's inference believes them, so it is given a copy without them.
"""

from collections.abc import Iterator, Mapping
from functools import reduce
from typing import NamedTuple, TypeAlias

from onnx import GraphProto, ModelProto, NodeProto, ValueInfoProto, helper

from trt_bisect.graph import edit, types, walk
from trt_bisect.graph.types import TensorType

_Dims: TypeAlias = tuple[int | None, ...] | None

_LOOP_CONTROLS = 2  # A Loop and its body both take a count and a condition first.


class _State(NamedTuple):
    """A value that a Loop carries from turn to turn."""

    start: str
    formal: ValueInfoProto
    """The body's input."""
    next: str
    result: ValueInfoProto
    """An added input of the model, which stands in for the Loop's output."""

    def guessed(self, assumed: _Dims, found: Mapping[str, TensorType]) -> _Dims:
        return _dims(found, self.start) if assumed is None else assumed

    def held(self, assumed: _Dims, found: Mapping[str, TensorType]) -> _Dims:
        """What is left of the assumed shape, given what inference has found under it."""
        return reduce(_in_common, (_dims(found, self.start), _dims(found, self.next)), assumed)


def infer(model: ModelProto) -> dict[str, TensorType]:
    """Infer each tensor's type. One in a body has the body's `scope` before its name."""
    if not model.functions and len(walk.nested_graphs(model.graph)) == 1:
        return types.infer(model, {})
    model = edit.copy(model)
    _name_apart(model.graph, "")
    declared = types.infer(model, {})
    drop_unenforced(model)
    states = list(_states(model, declared))

    def assuming(shapes: list[_Dims]) -> dict[str, TensorType]:
        for state, dims in zip(states, shapes, strict=True):
            _declare(state.formal, dims)
            _declare(state.result, dims)
        return types.infer(model, {})

    # Guess that each state keeps the shape that it starts with, which may be an earlier one's.
    assumed: list[_Dims] = [None] * len(states)
    found = assuming(assumed)
    while assumed != (
        guessed := [x.guessed(dims, found) for x, dims in zip(states, assumed, strict=True)]
    ):
        found = assuming(assumed := guessed)
    # Induction: a state has a shape if it starts with it, and a turn that gets it gives it back.
    # Each round that fails gives up a size or a rank, so this ends.
    while assumed != (
        held := [x.held(dims, found) for x, dims in zip(states, assumed, strict=True)]
    ):
        found = assuming(assumed := held)
    return found


def drop_unenforced(model: ModelProto) -> None:
    """Remove, in place, the shapes that bodies and functions declare."""
    for function in model.functions:
        del function.value_info[:]
    for holder in walk.every_node(model):
        for body in walk.bodies(holder):
            for value in _unenforced(holder, body):
                _declare(value, None)


def scope(outer: str, position: int, number: int) -> str:
    """Name a body by its node's position in the scope `outer`, which is "" for the main graph."""
    return f"{outer}<{position}.{number}>"


def _name_apart(graph: GraphProto, outer: str) -> None:
    """Put its scope before each name that a body defines, since sibling bodies may share names."""
    for position, holder in enumerate(graph.node):
        for number, body in enumerate(walk.bodies(holder)):
            prefix = scope(outer, position, number)
            _name_apart(body, prefix)
            renames = {name: prefix + name for name in walk.local_names(body) if name}
            for node in body.node:
                walk.rename_reads(node, renames)
                node.output[:] = [renames.get(name, name) for name in node.output]
            weights = (*body.initializer, *(each.values for each in body.sparse_initializer))
            for value in (*body.input, *body.output, *body.value_info, *weights):
                value.name = renames.get(value.name, value.name)


def _unenforced(holder: NodeProto, body: GraphProto) -> list[ValueInfoProto]:
    controls = _LOOP_CONTROLS if walk.op(holder) == "Loop" else 0
    return [*body.input[controls:], *body.output, *body.value_info]


def _states(model: ModelProto, declared: Mapping[str, TensorType]) -> Iterator[_State]:
    """The states of every Loop. ONNX infers no shape for their results, so those become inputs."""
    unused = edit.unused_prefix(model, "unused")
    for loop in (x for x in walk.nested_nodes(model.graph.node) if walk.op(x) == "Loop"):
        body = walk.attribute(loop, "body")
        starts, formals = loop.input[_LOOP_CONTROLS:], body.input[_LOOP_CONTROLS:]
        carried = zip(starts, formals, body.output[1:], strict=False)
        for slot, (start, formal, following) in enumerate(carried):
            if not (kind := declared.get(start)) or not kind.element:
                continue
            formal.type.tensor_type.elem_type, result = kind.element, ValueInfoProto()
            if slot < len(loop.output) and (name := loop.output[slot]):
                loop.output[slot] = unused + name
                model.graph.input.append(helper.make_tensor_value_info(name, kind.element, None))
                result = model.graph.input[-1]
            yield _State(start, formal, following.name, result)


def _declare(value: ValueInfoProto, dims: _Dims) -> None:
    kind = value.type
    while (inner := kind.WhichOneof("value")) in ("sequence_type", "optional_type"):
        kind = getattr(kind, inner).elem_type
    if kind.HasField("tensor_type"):
        kind.CopyFrom(helper.make_tensor_type_proto(kind.tensor_type.elem_type, dims))


def _dims(known: Mapping[str, TensorType], name: str) -> _Dims:
    return known[name].dims if name in known else None


def _in_common(first: _Dims, second: _Dims) -> _Dims:
    if first is None or second is None or len(first) != len(second):
        return None
    return tuple(a if a == b else None for a, b in zip(first, second, strict=True))
