"""Put a standard plugin's definition in the place of its node."""

from collections import Counter
from collections.abc import Callable, Container

from onnx import ModelProto, NodeProto, TensorProto, helper, shape_inference

from trt_bisect.graph import edit, walk
from trt_bisect.graph.plugins import layers, suppression
from trt_bisect.graph.plugins.writer import OLDEST_OPSET, Undefined, Writer

# By op type: TensorRT finds a plugin by that alone, and exporters give it any domain.
STANDARD: dict[str, Callable[[Writer], list[str]]] = {
    "EfficientNMS_TRT": suppression.efficient_nms,
    "BatchedNMS_TRT": suppression.batched_nms,
    "BatchedNMSDynamic_TRT": suppression.batched_nms,
    "GroupNormalizationPlugin": layers.group_normalisation,
    "MultiscaleDeformableAttnPlugin_TRT": layers.deformable_attention,
}


def definition(model: ModelProto, node: NodeProto, element: int, prefix: str) -> list[NodeProto]:
    """Give nodes that write the same tensors as a plugin whose floats have that type, or none."""
    is_ours = node.op_type in STANDARD and not walk.called(model, node)
    if not is_ours or walk.opset(model) < OLDEST_OPSET:
        return []
    writer = Writer(node, element, prefix)
    try:
        for result, name in zip(STANDARD[node.op_type](writer), node.output, strict=False):
            if name:
                writer.emit("Identity", result, result=name)
    except (Undefined, ValueError, IndexError):  # The last two come of a malformed node.
        return []
    return writer.nodes


def spelled_out(model: ModelProto, ops: Container[str] = STANDARD) -> ModelProto:
    """Give the model itself or, if it has any of those plugins, a copy with their definitions."""
    if not any(node.op_type in ops for node in walk.nested_nodes(model.graph.node)):
        return model
    result, prefix = edit.copy(model), edit.unused_prefix(model, "plugin")
    elements, usual = _float_types(model)
    for number, graph in reversed(list(enumerate(walk.nested_graphs(result.graph)))):
        nodes = []
        for place, node in enumerate(graph.node):
            element = elements.get(node.input[0], usual) if node.input else usual
            is_wanted = node.op_type in ops
            new = is_wanted and definition(model, node, element, f"{prefix}{number}/{place}/")
            nodes += new or [node]
        del graph.node[:]
        graph.node.extend(nodes)
    edit.import_standard_ops(result, walk.opset(model))
    return result


def _float_types(model: ModelProto) -> tuple[dict[str, int], int]:
    """Give each float's type where inference can tell it, and the commonest, for the others."""
    graph, light = model.graph, ModelProto(ir_version=model.ir_version)
    light.opset_import.extend(model.opset_import)
    light.graph.node.extend(graph.node)
    weights = (helper.make_tensor_value_info(x.name, x.data_type, None) for x in graph.initializer)
    light.graph.input.extend([*graph.input, *weights])
    try:
        graph = shape_inference.infer_shapes(light).graph
    except (shape_inference.InferenceError, ValueError, RuntimeError):
        graph = light.graph
    values = (x for each in walk.nested_graphs(graph) for x in (*each.input, *each.value_info))
    found = {x.name: kind for x in values if (kind := x.type.tensor_type.elem_type) in edit.FLOATS}
    counts = Counter(found.values())
    return found, max(counts, key=counts.__getitem__, default=TensorProto.FLOAT)
