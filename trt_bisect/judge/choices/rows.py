"""Find the outputs that are lists of rows, as a detector's are, and compare those as sets.

Which axis holds the rows is measured: the reference runs once with neighbours swapped in the
result of each TopK and NMS, and the outputs then have their rows swapped too.
"""

import math
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from trt_bisect.graph import edit, walk
from trt_bisect.graph.emitter import Emitter
from trt_bisect.judge.choices.pairing import pair
from trt_bisect.judge.choices.sources import ORDERING, Choices
from trt_bisect.judge.difference import distance, is_few, norm
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.tensors import Array, Shape, Tensors, cast

_FIRST_OPSET = 11  # The first with Range.
# Pairing takes memory for each two rows of a list, and time for each of their columns too.
_MOST_PAIRS, _MOST_WORK = 2**23, 2**31
# Pairing must take away this much of what swapping did. A cut-off list loses a row by it.
_EXPLAINED = 0.75
# A row of a TopK drops out only from this last part of the list.
_LAST_ROWS = 1 / 3


class Layout(NamedTuple):
    """Says where an output has its rows."""

    outer: int
    """How many of the first axes tell one list from another."""
    axis: int
    """It may be one past the last, which makes each element a list of one row."""

    def table(self, array: Array) -> Array:
        """Arrange the array as (lists, rows, columns)."""
        return cast(np.moveaxis(array[..., None], self.axis, self.outer), np.float64).reshape(
            self.sizes(array.shape)
        )

    def array(self, table: Array, shape: Shape) -> Array:
        """Turn a table back into an array of this shape. It is the reverse of `table`."""
        sizes = [*shape, 1]
        sizes.insert(self.outer, sizes.pop(self.axis))
        return np.moveaxis(table.reshape(sizes), self.outer, self.axis)[..., 0]

    def sizes(self, shape: Shape) -> tuple[int, int, int]:
        inner = (*shape[self.outer : self.axis], *shape[self.axis + 1 :])
        return math.prod(shape[: self.outer]), (*shape, 1)[self.axis], math.prod(inner)


@dataclass(frozen=True)
class Group:
    """Holds outputs whose rows belong together, as a detector's boxes, scores and labels do."""

    layouts: Mapping[str, Layout]
    drops_anywhere: bool = False
    """Whether a near tie can take a row from the middle of a list, as in an NMS."""

    def only(self, names: Collection[str]) -> "Group":
        return replace(self, layouts={n: x for n, x in self.layouts.items() if n in names})

    def fits(self, expected: Tensors, other: Mapping[str, Array]) -> bool:
        """Say whether the shapes differ at most in the number of rows, and all have as many."""
        sizes = set()
        for name, layout in self.layouts.items():
            shapes = (*expected[name].shape, 1), (*other[name].shape, 1)
            if len(shapes[0]) != len(shapes[1]) or len(shapes[0]) <= layout.axis:
                return False
            if np.delete(np.subtract(*shapes), layout.axis).any():
                return False
            sizes.add(tuple(layout.sizes(shape)[:2] for shape in shapes))
        return len(sizes) == 1

    def table(self, tensors: Mapping[str, Array]) -> Array:
        return np.concatenate([x.table(tensors[name]) for name, x in self.layouts.items()], 2)

    def arrays(self, table: Array, like: Tensors) -> Tensors:
        """Split a table back into the outputs. It is the reverse of `table`."""
        widths = [layout.sizes(like[name].shape)[2] for name, layout in self.layouts.items()]
        parts = zip(self.layouts.items(), np.split(table, np.cumsum(widths)[:-1], 2), strict=True)
        return {name: layout.array(part, like[name].shape) for (name, layout), part in parts}


def in_order(groups: Sequence[Group], expected: Tensors, actual: Tensors) -> Tensors:
    """Put the rows of `actual` in the expected order.

    A near tie at the end of a list exchanges a row for another. A few such rows are no error.
    """
    ordered = dict(actual)
    for group in (each.only(expected.keys() & actual.keys()) for each in groups):
        if not group.layouts or not group.fits(expected, actual):
            continue
        ours, theirs = group.table(expected), group.table(actual)
        pairs = pair(ours, theirs)
        exchanged = ~pairs.is_same & _may_be_exchanged(group, ours, pairs.rows_of(theirs, ours))
        most = len(ours) * max(ours.shape[1], theirs.shape[1])
        if not is_few(most - int(pairs.is_same.sum()), most):
            if ours.shape != theirs.shape:
                continue
            exchanged[:] = False
        table = np.where(exchanged[..., None], ours, pairs.rows_of(theirs, np.zeros(ours.shape)))
        ordered |= {n: cast(x, actual[n].dtype) for n, x in group.arrays(table, expected).items()}
    return ordered


def _may_be_exchanged(group: Group, expected: Array, others: Array) -> Array:
    """Mark the rows that stand where a tie can reach, and whose replacements look like rows."""
    rows = expected.shape[1]
    is_near_end = group.drops_anywhere | (np.arange(rows) >= int(rows * (1 - _LAST_ROWS)))
    low, high = expected.min((0, 1), initial=np.inf), expected.max((0, 1), initial=-np.inf)
    with np.errstate(invalid="ignore"):
        is_like = (others >= low - (high - low)) & (others <= high + (high - low))
    return np.asarray(is_near_end & is_like.all(-1))


def find_groups(
    choices: Choices, reference: Reference, inputs: Tensors, expected: Tensors
) -> list[Group]:
    """Find the outputs whose rows come in the order of a TopK or an NMS."""
    by_source: dict[int, list[str]] = defaultdict(list)
    for name, array in expected.items():
        sources = [i for i in choices.upstream(name) if choices.nodes_in([i], ORDERING)]
        if sources and array.ndim and array.dtype.kind not in "OSU":
            by_source[sources[-1]].append(name)
    by_source = {i: x for i, x in by_source.items() if choices.follows_indices(i).intersection(x)}
    if not by_source or walk.opset(choices.graph.model) < _FIRST_OPSET:
        return []
    try:
        swapped = reference.run(_with_neighbours_swapped(choices.graph.model), inputs)
    except ReferenceFailed:
        return []
    groups: list[Group] = []
    for index, names in by_source.items():
        counts = _list_counts(choices, choices.nodes_in([index], ORDERING))
        has_nms = bool(choices.nodes_in(choices.upstream(names[0]), ("NonMaxSuppression",)))
        found = _alike({name: expected[name] for name in names}, swapped, counts)
        groups += (Group(layouts, has_nms) for layouts in found)
    return groups


def _alike(expected: Tensors, swapped: Tensors, list_counts: set[int]) -> list[dict[str, Layout]]:
    """Find each output's layout, and put together those with equally many lists and rows."""
    alike: dict[Shape, dict[str, Layout]] = defaultdict(dict)
    still = [n for n, x in expected.items() if np.array_equal(x, swapped[n])]
    for name, array in expected.items():
        if name in still or array.shape != swapped[name].shape:
            continue
        left = {x: _unexplained(x, array, swapped[name]) for x in _layouts(array, list_counts)}
        if left and left[best := min(left, key=left.__getitem__)] <= 1 - _EXPLAINED:
            alike[best.sizes(array.shape)[:2]][name] = best
    # Swapping equal values changes nothing, as with the labels of one class.
    for name in still:
        for layout in _layouts(expected[name], list_counts):
            if (key := layout.sizes(expected[name].shape)[:2]) in alike:
                alike[key][name] = layout
                break
    return list(alike.values())


def _layouts(array: Array, list_counts: set[int]) -> Iterator[Layout]:
    """Yield a layout for each axis that may hold rows.

    Columns may come before it, as in (1, 6, 300).
    """
    for axis in range(array.ndim):
        fitting = (n for n in range(axis, -1, -1) if math.prod(array.shape[:n]) in list_counts)
        layout = Layout(next(fitting, axis), axis)
        lists, rows, columns = layout.sizes(array.shape)
        pairs = lists * rows * rows
        if array.size and rows > 1 and pairs <= _MOST_PAIRS and pairs * columns <= _MOST_WORK:
            yield layout


def _unexplained(layout: Layout, array: Array, swapped: Array) -> float:
    """Give the share of the squared difference that is left once the rows are paired."""
    ours, theirs = layout.table(array), layout.table(swapped)
    pairs = pair(ours, theirs)
    paired = np.where(pairs.is_same[..., None], pairs.rows_of(theirs, ours), theirs)
    return (norm(distance(ours, paired)) / (norm(distance(ours, theirs)) or math.inf)) ** 2


def _list_counts(choices: Choices, nodes: Sequence[NodeProto]) -> set[int]:
    """Count the lists that each of these nodes puts in order, where that is known."""
    counts = set()
    for node in nodes:
        dims = choices.known[node.input[0]].dims if node.input[0] in choices.known else None
        if walk.op(node) != "TopK":
            counts |= {1, (dims and dims[0]) or 1}
        elif dims and all(outer := dims[: walk.attribute(node, "axis", -1)]):
            counts.add(math.prod(filter(None, outer)))
    return counts


def _with_neighbours_swapped(model: ModelProto) -> ModelProto:
    """Make a copy in which each TopK and NMS gives its results in the order 1, 0, 3, 2 and so on.

    A reversed list would lose its rows to a Slice that takes the first few.
    """
    result, prefix = edit.copy(model), edit.unused_prefix(model, "swapped")
    numbers = {f"{prefix}{n}": np.array(n, np.int64) for n in (0, 1, 2)}
    result.graph.initializer.extend(map(numpy_helper.from_array, numbers.values(), numbers))
    for number, graph in reversed(list(enumerate(walk.nested_graphs(result.graph)))):
        for position, node in reversed(list(enumerate(graph.node))):
            if walk.op(node) in ORDERING:
                for each in reversed(_swapping(node, f"{prefix}{number}/{position}/", *numbers)):
                    graph.node.insert(position + 1, each)
    return result


def _swapping(node: NodeProto, prefix: str, zero: str, one: str, two: str) -> list[NodeProto]:
    """Give the node other outputs, and return the nodes that swap those into its old ones."""
    added = Emitter(prefix)
    emit = added.emit
    axis = walk.attribute(node, "axis", -1) if walk.op(node) == "TopK" else 0
    results = {f"{prefix}result{n}": name for n, name in enumerate(node.output)}
    node.output[:] = list(results)
    which = added.emit_constant(axis)
    count = emit("Gather", emit("Shape", node.output[0]), which)
    places = emit("Range", zero, emit("Add", count, one), one)
    others = emit("Sub", emit("Add", places, one), emit("Mul", emit("Mod", places, two), two))
    order = emit("Compress", others, emit("Less", others, count))
    for source, name in results.items():
        if name:
            emit("Gather", source, order, axis=axis, result=name)
    return added.nodes
