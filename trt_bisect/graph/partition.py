"""Split a model between two runtimes, in as few parts as can be."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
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
    nodes: list[int]
    outputs: list[str]
    is_on_target: bool


def partition(graph: Graph, moved: Collection[int]) -> list[Share]:
    """In running order. The `moved` nodes are not on the target.

    Nodes that only prepare weights or shapes are repeated in each part that needs them, since a
    parser must see how a shape is computed.
    """
    in_use = graph.in_use()
    once = {*moved, *graph.producers(graph.outputs)}
    repeated = set(graph.producers(graph.data_free(shapes=True, without=once)))
    starts = (_turns(graph, sorted(in_use), moved, repeated, first) for first in (0, 1))
    turns = min(starts, key=len)

    def support(index: int) -> set[int]:
        return repeated.intersection(graph.parents(index))

    nodes = [sorted(reachable(each, support)) for each in turns]
    wanted = dict.fromkeys(
        [*(n for each in nodes for n in cut.entering(graph, each)), *graph.outputs]
    )
    shares = [
        Share(each, [n for i in own for n in graph.writes[i] if n in wanted], own[0] not in moved)
        for own, each in zip(turns, nodes, strict=True)
    ]
    shares[-1].outputs.extend(name for name in graph.outputs if name in graph.weights)
    return shares


def profiles_of(part: Part) -> list[Profile]:
    return [part.profile] if part.profile else []


def feeds_of(part: Part, values: Mapping[str, Array]) -> Tensors:
    """A runtime may give a result in another type, as TensorRT 8 does for INT64."""
    return {x.name: cast(values[x.name], types.declared(x).dtype) for x in part.model.graph.input}


def admitting(part: Part, samples: Sequence[Tensors]) -> Part:
    """With its profile widened to take these inputs."""
    profile, old = {}, part.profile or {}
    for value in part.model.graph.input:
        if types.declared(value).size is None or value.name in old:
            seen = [profiles.extent(value, each[value.name]) for each in samples]
            low, usual, high = old.get(value.name, [seen[0]] * 3)
            profile[value.name] = profiles.spanning(usual, [low, high, *seen])
    return replace(part, profile=profile or None)


def _turns(
    graph: Graph, nodes: Sequence[int], moved: Collection[int], repeated: set[int], first: int
) -> list[list[int]]:
    """The runtimes take turns, and each node runs in the first turn in which it can."""
    turn_of: dict[int, int] = {}
    turns: dict[int, list[int]] = {}
    for index in nodes:
        turn = max((turn_of[parent] for parent in graph.parents(index)), default=first)
        if index not in repeated:
            turn += turn % 2 != (index in moved)
            turns.setdefault(turn, []).append(index)
        turn_of[index] = turn
    return [each for _, each in sorted(turns.items())]
