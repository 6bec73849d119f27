"""Make a model whose data-dependent sizes are as small, or as large, as their ops allow."""

from collections.abc import Container

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from trt_bisect.graph import edit, walk
from trt_bisect.graph.emitter import Emitter

_MASKS = {"NonZero": 0, "Compress": 1}
SELECTIONS = (*_MASKS, "NonMaxSuppression", "Unique")


def selecting(model: ModelProto, count: int | None, ops: Container[str]) -> ModelProto:
    """Copy a model, so that each of these selections takes 0 items, 1 or, for None, all it can."""
    result = edit.inline_functions(model) if model.functions else edit.copy(model)
    out = Emitter(edit.unused_prefix(result, "selecting"))
    # Bodies come first, since a graph's nodes are copied when it is changed.
    for graph in reversed(walk.nested_graphs(result.graph)):
        for node in graph.node:
            # Unique takes nothing only from nothing.
            if walk.op(node) not in ops or (walk.op(node), count) == ("Unique", 0):
                out.nodes.append(node)
            elif walk.op(node) == "Unique":
                _select_unique(node, out, count)
            else:
                _select(node, out, count)
        del graph.node[:]
        graph.node.extend(out.take())
    return result


def stretched(model: ModelProto, data_free: Container[str], times: int) -> ModelProto:
    """Copy a model, so that each Range that the data ends is so many times as long, or 1 for 0.

    Such a length, as that of generated speech, has no bound of its own.
    """
    result = edit.copy(model)
    out = Emitter(edit.unused_prefix(result, "stretched"))
    for node in result.graph.node:
        if walk.op(node) == "Range" and node.input[1] not in data_free:
            start, limit, step = node.input
            node.input[1] = limit if times else out.emit("Add", start, step)
            for _ in range(times - 1):  # A factor would need the limit's type.
                node.input[1] = out.emit("Add", node.input[1], limit)
        out.nodes.append(node)
    del result.graph.node[:]
    result.graph.node.extend(out.nodes)
    return result


def is_unbounded(node: NodeProto, data_free: Container[str]) -> bool:
    """Say whether the data may make a node's result as long as it likes, other than by a Range."""
    if walk.op(node) == "Loop":
        return node.output[0] not in data_free
    return walk.op(node) in ("Expand", "Tile") and node.input[1] not in data_free


def _select(node: NodeProto, out: Emitter, count: int | None) -> None:
    """Add a selection to `out`, changed to take so many items."""
    op, result = walk.op(node), node.output[0]
    if op in _MASKS:
        shape = out.emit("Shape", node.input[_MASKS[op]])
        is_set = numpy_helper.from_array(np.array([count != 0]))
        node.input[_MASKS[op]] = out.emit("ConstantOfShape", shape, value=is_set)
    elif op == "NonMaxSuppression" and any(node.input[2:3]):
        # With no score threshold, and no overlap above 1, only its limit on the count is left.
        most = node.input[2] if count is None else out.emit_constant([count])
        node.input[2:] = [most, out.emit_constant([1], np.float32)]
    if op in _MASKS and count:
        axis = 1 if op == "NonZero" else walk.attribute(node, "axis", 0)
        node.output[0], first = out.fresh(), out.emit_constant([0])
        out.nodes.append(node)
        out.emit("Gather", node.output[0], first, result=result, axis=axis)
    else:
        out.nodes.append(node)


def _select_unique(node: NodeProto, out: Emitter, count: int | None) -> None:
    """Add a Unique to `out` that takes all its items for the same or, for None, for distinct."""
    items, axis = node.input[0], walk.attribute(node, "axis")
    if axis is None:
        items, axis = out.emit("Reshape", items, out.emit_constant([-1])), 0
    length = out.emit("Gather", out.emit("Shape", items), out.emit_constant(axis))
    places = out.emit("Range", out.emit_constant(0), length, out.emit_constant(1))
    zeros = out.emit("Sub", places, places)
    if count is None:
        results = items, places, places, out.emit("Add", zeros, out.emit_constant(1))
        for source, name in zip(results, node.output, strict=False):
            out.emit("Identity", source, result=name)
    else:
        node.input[0] = out.emit("Gather", items, zeros, axis=axis)
        out.nodes.append(node)
