"""A node's place in the user's code, in words and as data."""

from collections.abc import Iterable, Iterator
from dataclasses import asdict, replace
from itertools import pairwise
from pathlib import Path
from typing import Any

from onnx import NodeProto

from trt_bisect.graph import Graph, walk
from trt_bisect.graph.sources import Source, source_of


def short_path(file: str) -> str:
    return file.removeprefix(str(Path.cwd() / "_")[:-1])


def in_words(source: Source, after: Source | None = None) -> str:
    """The file is left out if it is that of the source that this comes `after`."""
    place = f"{short_path(source.file)}:{source.line}" if source.file else ""
    if place and after and after.file == source.file:
        place = f"line {source.line}"
    module = {None: "", "": "the model's own forward"}.get(source.module)
    module = f"the module '{source.module}'" if module is None else module
    return ", in ".join(filter(None, (place, module)))


def of_nodes(graph: Graph, names: Iterable[str]) -> list[Source]:
    wanted = set(names)
    return distinct(x for x in walk.every_node(graph.model) if x.name in wanted) if wanted else []


def distinct(nodes: Iterable[NodeProto]) -> list[Source]:
    return list(dict.fromkeys(filter(None, map(source_of, nodes))))


def briefly(sources: Iterable[Source]) -> list[str]:
    """A line that many blocks share is given once, and so is the file of several lines."""
    places = list(dict.fromkeys(replace(x, module=None) if x.file else x for x in sources))
    return [in_words(x, after) for after, x in pairwise([None, *places]) if x]


def as_data(graph: Graph, names: Iterable[str]) -> list[dict[str, Any]]:
    return list(map(asdict, of_nodes(graph, names)))


def files_in(data: Any) -> Iterator[str]:
    """Those that a report's JSON names."""
    if isinstance(data, dict):
        if isinstance(data.get("file"), str) and "line" in data:
            yield from (data["file"], short_path(data["file"]))
        data = list(data.values())
    for each in data if isinstance(data, list) else ():
        yield from files_in(each)
