"""Lay out a small graph from top to bottom, with each tensor's shape."""

import itertools
import statistics
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal

from onnx import ModelProto

from trt_bisect.backends.kernels import Kernel
from trt_bisect.graph import types
from trt_bisect.graph.index import Graph
from trt_bisect.report import words
from trt_bisect.report.page.render import clipped
from trt_bisect.tensors import Array, format_shape

_MOST_NODES = 40
_MOST_OPERANDS = 4
_LONGEST_LINE = 34
_LETTER, _LINE, _PADDING = 7.3, 15.0, 7.0
_BETWEEN_ROWS, _BETWEEN_BOXES = 26.0, 18.0


@dataclass(eq=False)
class Box:
    kind: Literal["input", "node", "culprit", "bend"]
    """A bend is unseen. It keeps a lane free for an edge that passes its row."""
    row: int
    lines: Sequence[str] = ()
    title: str = ""
    above: list["Box"] = field(default_factory=list)
    x: float = 0.0
    top: float = 0.0
    bottom: float = 0.0

    @property
    def width(self) -> float:
        return max(map(len, self.lines)) * _LETTER + 2 * _PADDING if self.lines else 0.0


@dataclass(frozen=True)
class Drawing:
    boxes: Sequence[Box]
    width: float
    height: float
    left_out: int
    kernels: Sequence[Kernel]
    """The boxes refer to them by number, from 1."""


def drawing(
    model: ModelProto,
    known: Mapping[str, Array],
    culprit: str | None,
    kernels: Sequence[Kernel] = (),
    only: Collection[str] | None = None,
) -> Drawing:
    """`known` are values of its tensors. Of many nodes, those near the culprit are drawn."""
    graph = Graph(model)
    real = [
        n for n, node in enumerate(graph.nodes) if graph.op(n) != "Constant" or node.name == culprit
    ]
    real = [n for n in real if only is None or graph.nodes[n].name in only]
    shown = _nearest(graph, real, culprit)
    used = {name for index in shown for name in (*graph.reads[index], *graph.writes[index])}
    kinds = {n: _describe(kind) for n, kind in types.infer(model, known).items() if n in used}
    for name, array in known.items():
        dtype = kinds.get(name, str(array.dtype)).split()[0]  # Expected values are widened.
        kinds[name] = f"{dtype} {format_shape(array.shape)}"
    names = {graph.nodes[index].name for index in shown}
    kernels = [each for each in kernels if names.intersection(each.nodes)]
    boxes = _boxes(graph, shown, kinds, culprit, kernels)
    width, height = _place(boxes)
    return Drawing(boxes, width, height, len(real) - len(shown), kernels)


def _describe(kind: types.TensorType) -> str:
    if not kind.element:
        return "sequence"
    return f"{kind.dtype} {'?' if kind.dims is None else format_shape(kind.dims)}"


def _nearest(graph: Graph, real: list[int], culprit: str | None) -> list[int]:
    if len(real) <= _MOST_NODES:
        return real
    unseen = set(real)
    near = [next((n for n in real if graph.nodes[n].name == culprit), real[-1])]
    unseen.remove(near[0])
    for index in near:  # It grows as it is read: a breadth-first walk.
        found = sorted(graph.neighbours([index]) & unseen)[: _MOST_NODES - len(near)]
        near += found
        unseen.difference_update(found)
    return sorted(near)


def _boxes(
    graph: Graph,
    shown: list[int],
    kinds: Mapping[str, str],
    culprit: str | None,
    kernels: Sequence[Kernel],
) -> list[Box]:
    fixed = {*graph.weights, *graph.sparse_weights}
    fixed.update(name for name, index in graph.producer.items() if graph.op(index) == "Constant")
    boxes: list[Box] = []
    lanes: dict[str, list[Box]] = {}  # A tensor's writer, then its bend in each later row.
    for index in shown:
        node, reads = graph.nodes[index], graph.reads[index]
        flowing = [name for name in reads if name not in fixed]
        fresh = [name for name in flowing if name not in lanes][: 2 * _MOST_OPERANDS]
        row = max((lanes[name][0].row + 1 for name in flowing if name in lanes), default=1)
        for name in fresh:
            lines = [clipped(name, _LONGEST_LINE), kinds.get(name, "?")]
            lanes[name] = [Box("input", row - 1, lines, name)]
            boxes += lanes[name]
        constants = [f"const {kinds.get(name, '?')}" for name in reads if name in fixed]
        results = [
            f"{'out' if name in graph.outputs else '→'} {kinds.get(name, '?')}"
            for name in graph.writes[index]
        ]
        lines = [clipped(each, _LONGEST_LINE) for each in (node.op_type, node.name)]
        settings = words.attributes(node)
        if node.name == culprit:
            lines += _some([clipped(each, _LONGEST_LINE) for each in settings])
        lines += [*_some(constants), *_some(results)]
        if numbers := [str(n) for n, each in enumerate(kernels, 1) if node.name in each.nodes]:
            lines.append(f"in kernel {words.listed(numbers, _MOST_OPERANDS)}")
        title = f"{node.name}: {', '.join(reads)} → {', '.join(graph.writes[index])}"
        title = "\n".join([title, *settings])
        box = Box("culprit" if node.name == culprit else "node", row, lines, title)
        for lane in (lanes[name] for name in flowing if name in lanes):
            while lane[-1].row < row - 1:
                lane.append(Box("bend", lane[-1].row + 1, above=[lane[-1]]))
                boxes.append(lane[-1])
            box.above.append(lane[row - 1 - lane[0].row])
        boxes.append(box)
        lanes |= {name: [box] for name in graph.writes[index]}
    return boxes


def _some(lines: list[str]) -> list[str]:
    extra = len(lines) - _MOST_OPERANDS
    return lines[:_MOST_OPERANDS] + [f"and {extra} more"] * (extra > 0)


def _place(boxes: Sequence[Box]) -> tuple[float, float]:
    """Each box goes below what it reads, as nearly as its row allows."""
    rows: dict[int, list[Box]] = defaultdict(list)
    for box in boxes:
        rows[box.row].append(box)
    partners = {source: box.above for box in boxes for source in box.above if not source.above}
    top = _PADDING
    for _, row in sorted(rows.items()):
        wanted = {box: _wanted_x(box, partners.get(box, ())) for box in row}
        row.sort(key=wanted.__getitem__)
        row[0].x = wanted[row[0]]
        for left, box in itertools.pairwise(row):
            box.x = max(wanted[box], left.x + (left.width + box.width) / 2 + _BETWEEN_BOXES)
        drift = statistics.fmean(box.x - wanted[box] for box in row)
        height = max(len(box.lines) for box in row) * _LINE + 2 * _PADDING
        for box in row:
            box.x -= drift
            own_height = len(box.lines) * _LINE + 2 * _PADDING if box.lines else height
            box.top = top + (height - own_height) / 2
            box.bottom = box.top + own_height
        top += height + _BETWEEN_ROWS
    margin = min(box.x - box.width / 2 for box in boxes) - _PADDING
    for box in boxes:
        box.x -= margin
    return max(box.x + box.width / 2 for box in boxes) + _PADDING, top - _BETWEEN_ROWS + _PADDING


def _wanted_x(box: Box, partners: Sequence[Box]) -> float:
    """A box that reads nothing goes beside the other operands of what reads it."""
    above = box.above or [each for partner in partners for each in partner.above]
    return statistics.fmean(each.x for each in above) if above else 0.0
