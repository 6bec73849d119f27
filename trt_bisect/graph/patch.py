"""Change a user's model to avoid a fault. Its inputs and outputs stay as they are."""

from collections.abc import Collection, Mapping

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trt_bisect.graph import edit, rewire, walk
from trt_bisect.graph.index import Graph
from trt_bisect.graph.types import TensorType
from trt_bisect.tensors import Array


def fold(model: ModelProto, values: Mapping[str, Array]) -> ModelProto:
    """Make these tensors weights, and drop the nodes and weights that only they needed."""
    result = edit.copy(model)
    for name, value in values.items():
        rewire.freeze(name, value, result)
    drop_unused(result)
    return result


def drop_unused(model: ModelProto) -> None:
    """In place."""
    _keep_annotations(model, rewire.drop_unused(model.graph))


def in_fp32(
    model: ModelProto,
    names: Collection[str],
    known: Mapping[str, TensorType],
    weights: Mapping[str, Array] | None = None,
) -> ModelProto:
    """Compute these nodes in FP32, with Cast nodes only where values enter and leave them.

    `weights` are wider values for some of their operands.
    """
    result, prefix = edit.copy(model), edit.unused_prefix(model, "fp32")
    graph = Graph(result)
    narrow = {name for name, kind in known.items() if kind.element in edit.NARROW_FLOATS}
    wide: dict[str, str] = {}
    nodes: list[NodeProto] = []

    def cast(source: str, target: str, element: int) -> None:
        name = f"{prefix}Cast_{len(nodes)}"
        nodes.append(helper.make_node("Cast", [source], [target], name, to=element))

    for node in graph.nodes:
        if node.name not in names:
            if (
                walk.op(node) == "Cast"
                and node.input[0] in wide
                and node.input[0] in graph.producer
            ):
                _read_without_cast(node, wide[node.input[0]])
            nodes.append(node)
            continue
        for name in (each for each in node.input if each in narrow and each not in wide):
            wide[name] = prefix + name
            if weights and name in weights:
                _add_weight(result, wide[name], weights[name].astype(np.float32))
            else:
                cast(name, wide[name], TensorProto.FLOAT)
        results = [name for name in node.output if name in narrow]
        source = known.get(node.input[0]) if walk.op(node) == "Cast" else None
        if results and source and source.element in (TensorProto.FLOAT, *edit.NARROW_FLOATS):
            # It would change nothing now, so it stays for the narrow readers alone.
            wide[results[0]] = wide.get(node.input[0], node.input[0])
            nodes.append(node)
            continue
        wide |= {name: prefix + name for name in results}
        for side in (node.input, node.output):
            side[:] = [wide.get(name, name) for name in side]
        edit.widen_attributes(node)
        nodes.append(node)
        for name in results:
            cast(wide[name], name, known[name].element)
    del result.graph.node[:]
    result.graph.node.extend(nodes)
    drop_unused(result)
    return result


def unquantised(
    model: ModelProto,
    bounds: Mapping[str, tuple[float, float]],
    known: Mapping[str, TensorType],
    weights: Mapping[str, Array],
) -> ModelProto:
    """Let these DequantizeLinear nodes give what was quantised, within their bounds.

    One whose result is in `weights` gives that.
    """
    result, prefix = edit.copy(model), edit.unused_prefix(model, "unquantised")
    graph, nodes = Graph(result), list[NodeProto]()
    for node in graph.nodes:
        if node.name not in bounds:
            nodes.append(node)
            continue
        name, dtype = node.output[0], known[node.output[0]].dtype
        if name in weights:
            _add_weight(result, source := prefix + name, weights[name].astype(dtype))
        else:
            source = graph.nodes[graph.producer[node.input[0]]].input[0]
        for op, bound in zip(("Max", "Min"), bounds[node.name], strict=True):
            if np.isfinite(bound):
                step = f"{prefix}{name}/{op}"
                _add_weight(result, f"{step}/bound", np.array(bound, dtype))
                nodes.append(helper.make_node(op, [source, f"{step}/bound"], [step], step))
                source = step
        nodes.append(helper.make_node("Identity", [source], [name], node.name))
    del result.graph.node[:]
    result.graph.node.extend(nodes)
    drop_unused(result)
    return result


def _read_without_cast(cast: NodeProto, source: str) -> None:
    cast.input[0] = source
    if walk.attribute(cast, "to") == TensorProto.FLOAT:
        cast.op_type = "Identity"
        del cast.attribute[:]


def _add_weight(model: ModelProto, name: str, value: Array) -> None:
    model.graph.initializer.append(numpy_helper.from_array(value, name))


def _keep_annotations(model: ModelProto, tensors: Collection[str]) -> None:
    kept = [value for value in model.graph.value_info if value.name in tensors]
    del model.graph.value_info[:]
    model.graph.value_info.extend(kept)
