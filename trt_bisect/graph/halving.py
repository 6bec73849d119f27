"""Turn an FP32 model into an FP16 one, for an experiment. `edit.widen` goes the other way."""

from collections.abc import Iterator

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper

from trt_bisect.graph import edit, external, types, walk
from trt_bisect.tensors import FP16_MAX, Array


def in_fp16(model: ModelProto) -> ModelProto | None:
    """Copy a model into FP16. None if it has no FP32 input or weight, or would not be valid."""
    if any(map(external.is_external, model.graph.initializer)):
        return None
    result, opset = edit.copy(model), walk.opset(model)
    kept = {name for node in walk.every_node(model) for name in _only_in_fp32(node, opset)}
    for graph in walk.every_graph(result):
        for value in (*graph.input, *graph.output, *graph.value_info):
            if value.type.tensor_type.elem_type == TensorProto.FLOAT and value.name not in kept:
                value.type.tensor_type.elem_type = TensorProto.FLOAT16
        for weight in (each for each in graph.initializer if each.name not in kept):
            _halve(weight)
    for node in (each for each in walk.every_node(result) if kept.isdisjoint(each.output)):
        for each in node.attribute:
            if each.name in ("value_float", "value_floats") and not each.ref_attr_name:
                array = np.array(helper.get_attribute_value(each), np.float32)
                each.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(array)))
            if each.HasField("t"):
                _halve(each.t)
            elif each.name in ("to", "dtype", "output_dtype") and each.i == TensorProto.FLOAT:
                each.i = TensorProto.FLOAT16
    return result if result != model and types.passes_checker(result) else None


def halved(array: Array) -> Array:
    """The values in FP16. Those that are too large for it, as in a mask, stay finite."""
    return np.where(np.isinf(array), array, array.clip(-FP16_MAX, FP16_MAX)).astype(np.float16)


def _halve(tensor: TensorProto) -> None:
    if tensor.data_type == TensorProto.FLOAT:
        tensor.CopyFrom(numpy_helper.from_array(halved(numpy_helper.to_array(tensor)), tensor.name))


def _only_in_fp32(node: NodeProto, opset: int) -> Iterator[str]:
    """The operands that cannot be FP16, such as the scales of a Resize."""
    if node.domain in walk.STANDARD_DOMAINS and defs.has(node.op_type, opset):
        formals = defs.get_schema(node.op_type, opset).inputs
        pairs = zip(node.input, formals, strict=False)
        yield from (name for name, formal in pairs if "tensor(float16)" not in formal.types)
