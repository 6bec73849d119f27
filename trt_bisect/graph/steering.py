"""Put dials on a model's decisions, so that a run can take another branch, count or selection.

A dial is a pair of added inputs. Models that compute the same, and get the same dials, still do.
"""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, TensorProto, helper

from trt_bisect.graph import cut, edit, rewire, types, walk
from trt_bisect.graph.emitter import Emitter
from trt_bisect.tensors import DType, Tensors

_Setting = tuple[Any, Any]

# Each list starts with the setting that changes nothing. Then comes the least, and the most.
# A flag or a mask becomes (x and a) or b, and a number x * a + b.
_FLAGS: list[_Setting] = [(True, False), (False, False), (False, True)]
_SELECTIONS: list[_Setting] = [(1, 0), (0, 0), (0, 1)]
_SCORES: list[_Setting] = [(1, 0), (1, -(2**10)), (1, 2**4)]
_COUNTS: list[_Setting] = [(1, 0), (0, 0), (1, 3), (0, 1), (1, 1)]
# A body asks for a further turn while its number is under a, and never once that has reached b.
# So even the first setting ends a Loop that the further inputs would keep going for ever.
_TURNS: list[_Setting] = [(0, 2**12), (0, 0), (4, 4), (1, 1)]
_OPERANDS = {
    "If": {0: _FLAGS},
    "Loop": {0: _COUNTS, 1: _FLAGS},
    "Compress": {1: _FLAGS},
    "NonZero": {0: _SELECTIONS},
    "NonMaxSuppression": {1: _SCORES},
    "TopK": {1: _COUNTS},
}
_STEERABLE = ("bool", "int32", "int64", "float32", "float64")


@dataclass(frozen=True)
class Dial:
    tensor: str
    """The operand that it changes. For the turns of a Loop, the condition that its body gives."""
    is_of_turns: bool
    dtype: DType = field(compare=False)
    settings: Sequence[_Setting] = field(compare=False)

    @property
    def inputs(self) -> list[str]:
        kind = "turns" if self.is_of_turns else "value"
        return [f"steered/{kind}/{self.tensor}/{side}" for side in "ab"]

    def at(self, setting: int) -> Tensors:
        """The values of its inputs."""
        pairs = zip(self.inputs, self.settings[setting], strict=True)
        return {name: np.array(value, self.dtype) for name, value in pairs}


def dials_for(model: ModelProto, others: Sequence[ModelProto], fixed: Container[str]) -> list[Dial]:
    """The decisions of a widened model that its changed forms, or its parts, have too.

    The `fixed` tensors are the same at every input, so a change may rely on their values.
    """
    known, found = types.infer(model, {}), dict[Dial, None]()
    open_nodes = (
        node for node in model.graph.node if any(n not in fixed for n in walk.writes(node))
    )
    for node in walk.nested_nodes(open_nodes):
        for slot, settings in _OPERANDS.get(walk.op(node), {}).items():
            name = "".join(node.input[slot : slot + 1])
            kind = None if name in fixed else known.get(name)
            if kind and kind.element and kind.dtype.name in _STEERABLE:
                is_flag = kind.element == TensorProto.BOOL
                found.setdefault(Dial(name, False, kind.dtype, _FLAGS if is_flag else settings))
        if walk.op(node) == "Loop":
            name = walk.attribute(node, "body").output[0].name
            found.setdefault(Dial(name, True, np.dtype(np.float32), _TURNS))
    ours, *theirs = (Counter(key for key, _ in _places(each)) for each in (model, *others))
    casts = _cast_results(model)
    # A rewrite that ends in a Cast may let the readers skip it, and so the dial too.
    skipped = set[str]().union(*map(_cast_results, others)) - casts | _stored_in_bodies(model)
    return [
        dial
        for dial in found
        if dial.tensor not in skipped
        if max(each[_key(dial)] for each in theirs) == ours[_key(dial)]
    ]


def steered(model: ModelProto, dials: Sequence[Dial]) -> ModelProto:
    """A copy with those of the dials whose tensors it has."""
    result, wanted = edit.copy(model), {_key(dial): dial for dial in dials}
    # Turns come first, while the conditions still have their own names.
    places = [(wanted[key], graph) for key, graph in _places(result) if key in wanted]
    for dial, graph in sorted(places, key=lambda each: not each[0].is_of_turns):
        (_steer_turns if dial.is_of_turns else _steer_value)(graph, dial)
    for dial in dict.fromkeys(dial for dial, _ in places):
        result.graph.input.extend(cut.declare(n, x, ()) for n, x in dial.at(0).items())
    return result


def _key(dial: Dial) -> tuple[str, bool]:
    return dial.tensor, dial.is_of_turns


def _places(model: ModelProto) -> Iterator[tuple[tuple[str, bool], GraphProto]]:
    """The key of each dial that there could be, with the graph that it would be put in."""
    for graph in walk.nested_graphs(model.graph):
        yield from (((name, False), graph) for name in sorted(walk.local_names(graph)))
        for body in (walk.attribute(x, "body") for x in graph.node if walk.op(x) == "Loop"):
            yield (body.output[0].name, True), body


def _cast_results(model: ModelProto) -> set[str]:
    return {x.output[0] for x in walk.nested_nodes(model.graph.node) if walk.op(x) == "Cast"}


def _stored_in_bodies(model: ModelProto) -> set[str]:
    bodies = walk.nested_graphs(model.graph)[1:]
    constants = (x for body in bodies for x in body.node if walk.op(x) == "Constant")
    return {x.output[0] for x in constants} | {x.name for body in bodies for x in body.initializer}


def _steer_value(graph: GraphProto, dial: Dial) -> None:
    """Give its readers the new value. As an output it stays, since the next part steers it too."""
    (a, b), name = dial.inputs, dial.tensor
    half, new = f"{a}/result", f"{b}/result"
    for node in graph.node:
        walk.rename_reads(node, {name: new})
    first, second = ("And", "Or") if dial.dtype == np.bool_ else ("Mul", "Add")
    writer = rewire.writer(graph, name)
    position = list(graph.node).index(writer) + 1 if writer else 0
    graph.node.insert(position, helper.make_node(first, [name, a], [half]))
    graph.node.insert(position + 1, helper.make_node(second, [half, b], [new]))


def _steer_turns(body: GraphProto, dial: Dial) -> None:
    least, most = dial.inputs
    added = Emitter(f"{least}/{len(body.node)}/")
    turn = added.emit("Cast", body.input[0].name, to=TensorProto.FLOAT)
    goes_on = added.emit("Or", dial.tensor, added.emit("Less", turn, least))
    body.output[0].name = added.emit("And", goes_on, added.emit("Less", turn, most))
    body.node.extend(added.nodes)
