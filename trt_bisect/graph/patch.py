"""Change a user's model to avoid a fault. Its inputs and outputs stay as they are."""

from collections.abc import Collection, Mapping

from onnx import ModelProto, NodeProto, TensorProto, helper

from trt_bisect.graph import edit, rewire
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
    model: ModelProto, names: Collection[str], known: Mapping[str, TensorType]
) -> ModelProto:
    """Compute these nodes in FP32, with Cast nodes only where values enter and leave them."""
    result, prefix = edit.copy(model), edit.unused_prefix(model, "fp32")
    graph = Graph(result)
    narrow = {name for name, kind in known.items() if kind.element in edit.NARROW_FLOATS}
    wide: set[str] = set()
    nodes: list[NodeProto] = []

    def cast(source: str, target: str, element: int) -> NodeProto:
        return helper.make_node(
            "Cast", [source], [target], f"{prefix}Cast_{len(nodes)}", to=element
        )

    for node in graph.nodes:
        if node.name not in names:
            nodes.append(node)
            continue
        for name in dict.fromkeys(node.input):
            if name in narrow and name not in wide:
                nodes.append(cast(name, prefix + name, TensorProto.FLOAT))
                wide.add(name)
        results = [name for name in node.output if name in narrow]
        wide.update(results)
        for side in (node.input, node.output):
            side[:] = [prefix + name if name in wide else name for name in side]
        edit.widen_attributes(node)
        nodes.append(node)
        for name in results:
            readers = (graph.nodes[index].name for index in graph.consumers.get(name, ()))
            if name in graph.outputs or not all(reader in names for reader in readers):
                nodes.append(cast(prefix + name, name, known[name].element))
    del result.graph.node[:]
    result.graph.node.extend(nodes)
    _keep_annotations(result, {name for node in nodes for name in node.output})
    return result


def _keep_annotations(model: ModelProto, tensors: Collection[str]) -> None:
    kept = [value for value in model.graph.value_info if value.name in tensors]
    del model.graph.value_info[:]
    model.graph.value_info.extend(kept)
