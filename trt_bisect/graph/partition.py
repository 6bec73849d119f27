"""Split a model between two runtimes, in as few parts as can be."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from onnx import ModelProto

from trt_bisect.graph import cut, profiles, types
from trt_bisect.graph.index import Graph, reachable
from trt_bisect.tensors import Array, Profile, Tensors, cast


@dataclass(frozen=True, eq=False, repr=False)
class Part:
    """One model of several that run in turn, and pass tensors by name."""

    model: ModelProto
    is_on_target: bool
    """Otherwise it is for ONNX Runtime."""
    profile: Profile | None = None

    def __repr__(self) -> str:
        runtime = "the target" if self.is_on_target else "ONNX Runtime"
        return f"<Part: {len(self.model.graph.node)} nodes on {runtime}>"


class Share(NamedTuple):
    """Names the nodes of one part."""

    own: list[int]
    nodes: list[int]
    """Those, and the arithmetic on weights and shapes that they need."""
    outputs: list[str]
    is_on_target: bool


def tied_by(graph: Graph, inner: Collection[str]) -> set[int]:
    """Find the nodes that write or read these tensors, and those that must run between them."""
    mates = _mates(graph, inner)
    tied = set[int]()
    for index in mates:
        if index not in tied:
            later = reachable([index], lambda i: [*graph.children(i), *mates.get(i, ())])
            tied |= later & reachable([index], lambda i: [*graph.parents(i), *mates.get(i, ())])
    return tied


def partition(graph: Graph, moved: Collection[int], inner: Collection[str] = ()) -> list[Share]:
    """Split a graph into parts, in running order. The `moved` nodes are not on the target.

    No tensor of `inner` passes between parts. The nodes that are `tied_by` them must be moved.

    Nodes that only prepare weights or shapes are repeated in each part that needs them, since a
    parser must see how a shape is computed.
    """
    in_use = graph.in_use()
    once = {*moved, *graph.producers(graph.outputs)}
    repeated = set(graph.producers(graph.data_free(shapes=True, without=once)))
    mates = _mates(graph, inner)
    starts = (_turns(graph, sorted(in_use), moved, repeated, mates, first) for first in (0, 1))
    turns = min(starts, key=len)

    def support(index: int) -> set[int]:
        return repeated.intersection(graph.parents(index))

    nodes = [sorted(reachable(each, support)) for each in turns]
    wanted = dict.fromkeys(
        [*(n for each in nodes for n in cut.entering(graph, each)), *graph.outputs]
    )
    shares = [
        Share(
            own, each, [n for i in own for n in graph.writes[i] if n in wanted], own[0] not in moved
        )
        for own, each in zip(turns, nodes, strict=True)
    ]
    shares[-1].outputs.extend(name for name in graph.outputs if name in graph.weights)
    return shares


def profiles_of(part: Part) -> list[Profile]:
    return [part.profile] if part.profile else []


def feeds_of(part: Part, values: Mapping[str, Array]) -> Tensors:
    """Pick a part's inputs, in their declared types.

    A runtime may give a result in another type, as TensorRT 8 does for INT64.
    """
    return {x.name: cast(values[x.name], types.declared(x).dtype) for x in part.model.graph.input}


def spanned(model: ModelProto, samples: Sequence[Tensors], given: Profile) -> Profile:
    """Give the narrowest profile that admits these inputs, and all that `given` does."""
    profile = {}
    for value in model.graph.input:
        if types.declared(value).size is None or value.name in given:
            seen = [profiles.extent(value, each[value.name]) for each in samples]
            low, usual, high = given.get(value.name, [seen[0]] * 3)
            profile[value.name] = profiles.spanning(usual, [low, high, *seen])
    return profile


def admits(part: Part, feeds: Tensors) -> bool:
    declared = {value.name: value for value in part.model.graph.input}
    return not profiles.outside(part.profile or {}, declared, feeds)


def _mates(graph: Graph, inner: Collection[str]) -> dict[int, set[int]]:
    """Give each node that writes or reads one of these tensors the others that do."""
    mates: dict[int, set[int]] = {}
    for name in inner:
        for index in (users := {graph.producer[name], *graph.consumers[name]}):
            mates.setdefault(index, set()).update(users)
    return mates


def _turns(
    graph: Graph,
    nodes: Sequence[int],
    moved: Collection[int],
    repeated: set[int],
    mates: Mapping[int, set[int]],
    first: int,
) -> list[list[int]]:
    """Group the nodes into turns of the two runtimes, each node in the first that it can run in."""
    turn_of: dict[int, int] = {}
    before = None
    while turn_of != before:  # A node waits for its mates, which may come later.
        before = dict(turn_of)
        for index in nodes:
            others = (*graph.parents(index), *mates.get(index, ()))
            turn = max((turn_of.get(each, first) for each in others), default=first)
            turn_of[index] = turn + (index not in repeated and turn % 2 != (index in moved))
    turns: dict[int, list[int]] = {}
    for index in (each for each in nodes if each not in repeated):
        turns.setdefault(turn_of[index], []).append(index)
    return [each for _, each in sorted(turns.items())]
