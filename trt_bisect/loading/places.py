"""Turn the names that a user gives a probe into tensors and nodes."""

import difflib
from collections.abc import Sequence
from typing import Any, NamedTuple

from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph, cut, reachable
from trt_bisect.graph.sources import is_within, module_of


class Span(NamedTuple):
    nodes: set[int]
    shown: list[str]
    """The tensors that must be outputs."""


def span(graph: Graph, start: Any, end: Any, mark: Any) -> Span:
    """A node or a module stands for what it writes. As both start and end, it stands for itself."""
    starts, ends, marks = (_names(*x) for x in (("start", start), ("end", end), ("mark", mark)))
    whole = [name for name in starts if name in ends and not _is_tensor(graph, name)]
    first = {x for name in starts if name not in whole for x in _tensors(graph, name)}
    last = [x for name in ends for x in _tensors(graph, name)] or list(graph.outputs)

    def parents(index: int) -> list[int]:
        return graph.producers(name for name in graph.reads[index] if name not in first)

    nodes = reachable(graph.producers(x for x in last if x not in first), parents)
    if starts:
        readers = [index for name in first for index in graph.consumers.get(name, ())]
        nodes &= graph.descendants([*readers, *(i for x in whole for i in _nodes(graph, x))])
    if not nodes:
        raise BisectError(
            f"No node lies between {starts or 'the inputs'} and {ends or 'the outputs'}. "
            "Give a start that comes before the end. A node or module stands for what it writes."
        )
    marked = [x for name in marks for x in _tensors(graph, name)]
    for name in (*(last if ends else ()), *marked):
        if graph.producer.get(name) not in nodes:
            raise BisectError(
                f"'{name}' is not computed between the start and the end. Move those, or drop it."
            )
    return Span(nodes, list(dict.fromkeys([*(last if ends else ()), *marked])))


def _names(role: str, given: Any) -> list[str]:
    names = [given] if isinstance(given, str) else [] if given is None else given
    if not isinstance(names, Sequence | set) or not all(isinstance(x, str) for x in names):
        raise BisectError(f"{role} is {given!r}. Give names of tensors, nodes or modules.")
    return list(names)


def _is_tensor(graph: Graph, name: str) -> bool:
    return name in graph.producer or name in graph.inputs


def _tensors(graph: Graph, name: str) -> list[str]:
    if _is_tensor(graph, name):
        return [name]
    nodes = _nodes(graph, name)
    written = [x for index in nodes for x in graph.writes[index]]
    inside, ends = set(nodes), set(cut.leaving(graph, nodes))
    passed_on = [
        x for x in written if x in ends or not inside.issuperset(graph.consumers.get(x, ()))
    ]
    if len(nodes) == 1:
        return passed_on
    free = graph.data_free(shapes=True)  # Exporters share constants and sizes among modules.
    return [x for x in passed_on if x not in free] or passed_on


def _nodes(graph: Graph, name: str) -> list[int]:
    if found := graph.named(name):
        return found
    modules = list(map(module_of, graph.nodes))
    if name and (found := [i for i, module in enumerate(modules) if is_within(module, name)]):
        return found
    if name in graph.weights:
        raise BisectError(f"'{name}' is a weight. Give a tensor that a node writes, or an input.")
    paths = (x.rsplit(".", n)[0] for x in set(modules) if x for n in range(x.count(".") + 1))
    known = {*graph.inputs, *graph.producer, *(node.name for node in graph.nodes), *paths}
    near = " or ".join(f"'{x}'" for x in difflib.get_close_matches(name, known, 3))
    raise BisectError(
        f"The model has no tensor, node or module named '{name}'. "
        + (f"Did you mean {near}?" if near else "A report's `layers` lists the names.")
    )
