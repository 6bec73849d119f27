"""Learn the types that a model's custom ops give, which ONNX's inference cannot tell."""

from onnx import ModelProto, helper

from trt_bisect.graph import edit, types, walk
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.tensors import Tensors, is_float


def with_types_of(
    ops: list[int], model: ModelProto, sample: Tensors, reference: Reference
) -> ModelProto:
    """Declare the type of what the nodes at these positions write, if the reference can run them.

    Without that, no later node would be allowed any rounding. The reference has every float as
    FP32, so a float takes the type of the node's first float operand.
    """
    names = [name for index in ops for name in walk.writes(model.graph.node[index])]
    try:
        values = reference.every_value(model, sample, names)
    except ReferenceFailed:  # The search will meet it again, and say why.
        return model
    result = edit.copy(model)
    for node in (model.graph.node[index] for index in ops):
        known = types.infer(result, sample)
        operands = (known[name] for name in node.input if name in known)
        own = next((x.dtype for x in operands if x.element and is_float(x.dtype)), None)
        for name in (each for each in walk.writes(node) if each in values and each not in known):
            dtype = own if own and is_float(values[name].dtype) else values[name].dtype
            element = helper.np_dtype_to_tensor_dtype(dtype)
            result.graph.value_info.append(helper.make_tensor_value_info(name, element, None))
    return result
