"""Make a model whose data-dependent sizes are as small, or as large, as their ops allow."""

from collections.abc import Container

import numpy as np
from onnx import ModelProto, NodeProto, numpy_helper

from trt_bisect.graph import edit, walk
from trt_bisect.graph.emitter import Emitter

_MASKS = {"NonZero": 0, "Compress": 1}


def at_extreme(model: ModelProto, data_free: Container[str], *, most: bool) -> ModelProto:
    """Copy a model, so that each of its selections takes nothing or, with `most`, all that it can.

    A Range that the data ends has no such bound. It makes one step, or twice as many as it would.
    """
    result = edit.inline_functions(model) if model.functions else edit.copy(model)
    prefix = edit.unused_prefix(result, "extreme")
    # Bodies come first, since a graph's nodes are copied when it is changed.
    for number, graph in reversed(list(enumerate(walk.nested_graphs(result.graph)))):
        out = Emitter(f"{prefix}{number}/")
        for node in graph.node:
            is_counted = not number and walk.op(node) == "Range" and node.input[1] not in data_free
            if is_counted:
                start, limit, step = node.input
                node.input[1] = out.emit("Add", *((limit, limit) if most else (start, step)))
            _select(node, out, most)
            out.nodes.append(node)
        del graph.node[:]
        graph.node.extend(out.nodes)
    return result


def _select(node: NodeProto, out: Emitter, most: bool) -> None:
    """Make a node that selects take nothing, or all that it can."""

    def constant(value: float, dtype: type) -> str:
        return out.emit("Constant", value=numpy_helper.from_array(np.array([value], dtype)))

    if (slot := _MASKS.get(op := walk.op(node))) is not None:
        flag = numpy_helper.from_array(np.array([most]))
        shape = out.emit("Shape", node.input[slot])
        node.input[slot] = out.emit("ConstantOfShape", shape, value=flag)
    elif op == "NonMaxSuppression" and any(node.input[2:3]):
        # With no score threshold, and no overlap above 1, only its limit on the count is left.
        count = node.input[2] if most else constant(0, np.int64)
        node.input[2:] = [count, constant(1, np.float32)]
