"""Passes that simplify what is computed from weights and shapes. They change no value.

Exporters spend most of a dynamic model's nodes on this. Most such edits work, so those of
a pass are first tried all at once.
"""

from collections.abc import Hashable, Iterator
from functools import partial

import numpy as np

from trt_bisect.graph import rewire, walk
from trt_bisect.search.reduce.editor import Edit, Editor
from trt_bisect.search.reduce.nodes import frozen, redirected, writer
from trt_bisect.search.subgraph import Cutter

_LARGEST_FOLDED = 2**20


def fold_constants(editor: Editor) -> Iterator[Edit]:
    cutter, graph = editor.cutter, editor.cutter.graph
    fixed = {name for name in graph.producer if _is_fixed(cutter, name)}
    read = {n for i, names in enumerate(graph.reads) if set(graph.writes[i]) - fixed for n in names}
    last = [name for name in reversed(graph.producer) if name in fixed and name in read]
    return (frozen(editor, name) for name in last)


def fix_reshapes(editor: Editor) -> Iterator[Edit]:
    """Write a computed target with 0, which copies a dimension, and one -1."""
    cutter = editor.cutter
    for node in reversed(cutter.graph.nodes):
        if walk.op(node) != "Reshape" or not _varies(cutter, node.input[-1]):
            continue
        before, after = (cutter.ranges.sizes(name) for name in (node.input[0], node.output[0]))
        copies = not walk.attribute(node, "allowzero", 0)
        target = [
            x[0] if len(set(x)) == 1 else 0 if copies and [x] == before[axis : axis + 1] else -1
            for axis, x in enumerate(after)
        ]
        if target.count(-1) <= 1:
            change = partial(rewire.fix_operand, node.output[0], 1, np.array(target, np.int64))
            yield Edit(f"target {node.name}", (), change)


def merge_equal(editor: Editor) -> Iterator[Edit]:
    """Keep the first of the shape tensors that are equal at every shape tried."""
    cutter, edits = editor.cutter, []
    first: dict[Hashable, str] = {}
    for name in cutter.graph.producer:
        if _varies(cutter, name):
            key = tuple((x.dtype, x.shape, x.tobytes()) for x in cutter.ranges.contents(name))
            if first.setdefault(key, name) != name:
                edits.append(redirected(editor, name, first[key]))
    return reversed(edits)


def read_from_inputs(editor: Editor) -> Iterator[Edit]:
    """Take a vector of sizes straight from an input's shape."""
    cutter = editor.cutter
    for name in reversed(cutter.graph.producer):
        if not _varies(cutter, name) or cutter.values[name].ndim != 1:
            continue
        wanted = list(zip(*(x.tolist() for x in cutter.ranges.contents(name)), strict=False))
        for source in cutter.graph.inputs:
            sizes = cutter.ranges.sizes(source)
            if cutter.values[name].dtype == np.int64 and all(each in sizes for each in wanted):
                axes = [sizes.index(each) for each in wanted]
                change = partial(rewire.take_from_shape, name, source, axes)
                yield Edit(writer(editor, name), ("measure", name, source), change)


def _varies(cutter: Cutter, name: str) -> bool:
    return bool(cutter.profiles) and cutter.is_shape_tensor(name) and cutter.ranges.varies(name)


def _is_fixed(cutter: Cutter, name: str) -> bool:
    if name not in cutter.values or cutter.values[name].size > _LARGEST_FOLDED:
        return False
    if cutter.profiles and name not in cutter.constant:
        return cutter.is_shape_tensor(name) and not cutter.ranges.varies(name)
    return name in cutter.data_free
