"""An engine's kernels, read from TensorRT's engine inspector.

They travel as lines of the build's log, which survives a crash and is saved with the reproducer.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import asdict, dataclass
from typing import Any

from trt_bisect.graph import Graph, walk

_PREFIX = "[kernel] "
_METADATA = re.compile(r"\[ONNX Layer: (.*?)\](?=[\x1e\x1f]|\[ONNX Layer: |$)", re.DOTALL)
# TensorRT 8.5 has no metadata, and joins the names of the layers that it fused.
_JOINTS = re.compile(r" \+ | \|\| |, |PWN\(|\)")
_FOREIGN_NODE = re.compile(r"\{ForeignNode\[(.*)\]\}")
_REFORMAT = "Reformatting CopyNode"
_UNREADABLE = (ValueError, TypeError, KeyError, AttributeError)


@dataclass(frozen=True)
class Kernel:
    name: str
    tactic: str | None
    """None if TensorRT names none."""
    nodes: list[str]
    """The ONNX nodes that it computes, by name and in graph order."""


def log_lines(inspected: str, graph: Graph) -> Iterator[str]:
    """One for each layer in the inspector's JSON."""
    order = {node.name: index for index, node in enumerate(walk.every_node(graph.model))}
    with contextlib.suppress(*_UNREADABLE):  # Naming kernels must not fail a build.
        for layer in json.loads(inspected, strict=False)["Layers"]:
            writes = [each["Name"] for each in layer.get("Outputs", ())]
            nodes = sorted(order.keys() & _nodes(layer, writes, graph), key=order.__getitem__)
            tactic = layer.get("TacticName") or layer.get("TacticValue") or None
            yield log_line(Kernel(layer["Name"], tactic, nodes), writes, layer.get("TacticValue"))


def log_line(kernel: Kernel, writes: list[str], tactic_value: str | None = None) -> str:
    value = {"tactic_value": tactic_value} if tactic_value else {}
    return _PREFIX + json.dumps(asdict(kernel) | {"writes": writes} | value)


def in_log(log: str) -> Iterator[tuple[Kernel, list[str]]]:
    """In running order, each with the engine's names for the tensors that it writes."""
    return ((kernel, writes) for kernel, writes, _ in _entries(log))


def tactics_at(node: str, log: str) -> list[str]:
    """The values of those that compute it. 0 is left out, since every kind of kernel has one."""
    values = (value for kernel, _, value in _entries(log) if node in kernel.nodes)
    return list(dict.fromkeys(each for each in values if each.strip("0x")))


def around(culprit: str | None, log: str) -> list[Kernel]:
    """Those in a log that compute a node: the culprit's first, and then in running order."""
    computing = (kernel for kernel, _ in in_log(log) if kernel.nodes)
    return sorted(computing, key=lambda kernel: culprit not in kernel.nodes)


def _entries(log: str) -> Iterator[tuple[Kernel, list[str], str]]:
    for line in (each for each in log.splitlines() if each.startswith(_PREFIX)):
        with contextlib.suppress(*_UNREADABLE):  # A saved log may be edited.
            found = json.loads(line.removeprefix(_PREFIX))
            kernel = Kernel(found["name"], found["tactic"], list(found["nodes"]))
            yield kernel, found["writes"], found.get("tactic_value", "")


def _nodes(layer: Mapping[str, Any], writes: Iterable[str], graph: Graph) -> set[str]:
    if layer["Name"].startswith(_REFORMAT):  # It is named after the layer that it serves.
        return set()
    named = set(_METADATA.findall(layer.get("Metadata", ""))) or _in_name(layer["Name"], graph)
    # The metadata often leaves out a Transpose or a Reshape, even one whose result is written.
    return named.union(graph.nodes[index].name for index in graph.producers(writes))


def _in_name(name: str, graph: Graph) -> set[str]:
    if not (foreign := _FOREIGN_NODE.fullmatch(name)):
        return {name, *_JOINTS.split(name)}
    # Only the first and the last layer are named. What lies between them must be inside too.
    ends = {part for end in foreign[1].split("...") for part in _JOINTS.split(end)}
    named = [index for index, node in enumerate(graph.nodes) if node.name in ends]
    readers = (graph.consumers.get(end, ()) for end in ends & graph.weights.keys())
    named += (each[0] for each in readers if len(each) == 1)
    return {graph.nodes[i].name for i in graph.descendants(named) & graph.ancestors(named)}
