"""Change a user's model to avoid a fault. Its inputs and outputs stay as they are."""

from collections.abc import Collection, Mapping

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, helper, numpy_helper

from trt_bisect.graph import edit, external, rewire, walk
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
    names: Collection[str],
    known: Mapping[str, TensorType],
    weights: Mapping[str, Array],
) -> ModelProto:
    """Let these DequantizeLinear nodes give what was quantised, or its value in `weights`."""
    result, prefix = edit.copy(model), edit.unused_prefix(model, "unquantised")
    graph = Graph(result)
    for node in (each for each in graph.nodes if each.name in names):
        name, op = node.output[0], "Identity"
        if name in weights:
            _add_weight(result, source := prefix + name, weights[name].astype(known[name].dtype))
        else:
            first = graph.nodes[graph.producer[node.input[0]]]
            source, op = first.input[0], "Relu" if _starts_at_zero(graph, first, known) else op
        node.CopyFrom(helper.make_node(op, [source], [name], node.name))
    drop_unused(result)
    return result


def _starts_at_zero(graph: Graph, quantise: NodeProto, known: Mapping[str, TensorType]) -> bool:
    """Quantisers drop a Relu before such a range, since the range does its work."""
    kind, zero = known.get(quantise.output[0]), "".join(quantise.input[2:])
    if not kind or kind.dtype.kind not in "iu" or (zero and zero not in graph.weights):
        return False
    point = external.to_array(graph.weights[zero]) if zero else 0
    return bool(np.all(point == np.iinfo(kind.dtype).min))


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
