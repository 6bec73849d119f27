"""Passes that simplify what is computed from weights and shapes. They change no value.

Exporters spend most of a dynamic model's nodes on this. Most such edits work, so each pass
starts by offering all of them at once.
"""

from collections.abc import Hashable, Sequence
from functools import partial

import numpy as np

from trt_bisect.graph import rewire, walk
from trt_bisect.search.shrink.shrinker import Shrinker, in_runs
from trt_bisect.search.subject import Subject
from trt_bisect.tensors import Shape

_LARGEST_FOLDED = 2**20


def fold_constants(shrinker: Shrinker) -> None:
    subject = shrinker.subject
    graph = subject.graph
    fixed = {name for name in graph.producer if _is_fixed(subject, name)}
    last = [
        name
        for name in reversed(graph.producer)
        if name in fixed
        and not all(fixed.issuperset(graph.writes[i]) for i in graph.consumers.get(name, ()))
    ]
    _offer_all(shrinker, [partial(rewire.freeze, n, subject.values.typed(n)) for n in last])


def fix_reshapes(shrinker: Shrinker) -> None:
    """Write a computed target with 0, which copies a dimension, and one -1."""
    subject, edits = shrinker.subject, []
    for node in reversed(subject.graph.nodes):
        if walk.op(node) != "Reshape" or not _varies(subject, node.input[-1]):
            continue
        before, after = (subject.ranges.sizes(name) for name in (node.input[0], node.output[0]))
        copies = not walk.attribute(node, "allowzero", 0)
        target = []
        for axis, sizes in enumerate(after):
            if len(set(sizes)) == 1:
                target.append(sizes[0])
            else:
                target.append(0 if copies and [sizes] == before[axis : axis + 1] else -1)
        if target.count(-1) <= 1:
            edits.append(partial(rewire.fix_operand, node.output[0], 1, np.array(target, np.int64)))
    _offer_all(shrinker, edits)


def merge_equal(shrinker: Shrinker) -> None:
    """Keep the first of the shape tensors that are equal at every shape tried."""
    subject, edits = shrinker.subject, []
    first: dict[Hashable, str] = {}
    for name in subject.graph.producer:
        if _varies(subject, name):
            key = tuple((x.dtype, x.shape, x.tobytes()) for x in subject.ranges.contents(name))
            if first.setdefault(key, name) != name:
                edits.append(partial(rewire.redirect, name, first[key]))
    _offer_all(shrinker, edits[::-1])


def read_from_inputs(shrinker: Shrinker) -> None:
    """Take a vector of sizes straight from an input's shape."""
    subject, edits = shrinker.subject, []
    for name in reversed(subject.graph.producer):
        if not _varies(subject, name) or subject.values[name].ndim != 1:
            continue
        wanted: list[Shape] = list(
            zip(*(x.tolist() for x in subject.ranges.contents(name)), strict=False)
        )
        for source in subject.graph.inputs:
            sizes = subject.ranges.sizes(source)
            if subject.values[name].dtype == np.int64 and all(each in sizes for each in wanted):
                axes = [sizes.index(each) for each in wanted]
                edits.append(partial(rewire.take_from_shape, name, source, axes))
    in_runs(edits, shrinker.offer_edits)


def _offer_all(shrinker: Shrinker, edits: Sequence[rewire.Edit]) -> None:
    in_runs(edits, shrinker.offer_edits, len(edits))


def _varies(subject: Subject, name: str) -> bool:
    return bool(subject.profiles) and subject.is_shape_tensor(name) and subject.ranges.varies(name)


def _is_fixed(subject: Subject, name: str) -> bool:
    if name not in subject.values or subject.values[name].size > _LARGEST_FOLDED:
        return False
    if subject.profiles and name not in subject.constant:
        return subject.is_shape_tensor(name) and not subject.ranges.varies(name)
    return name in subject.data_free
