"""The values that a model stores, wherever they lie, and random ones to put in their place."""

import math
from collections.abc import Container, Iterator

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from trt_bisect.graph import edit, external, walk
from trt_bisect.tensors import Array, Tensors, cast, is_float

_LARGEST_POWER = 1022


def values(model: ModelProto) -> Tensors:
    return {name: external.to_array(tensor) for name, tensor in _tensors(model)}


def randomised(
    model: ModelProto, names: Container[str], rng: np.random.Generator, scaled: bool
) -> ModelProto:
    model = edit.copy(model)
    for name, tensor in _tensors(model):
        if name in names:
            array = random_like(external.to_array(tensor), rng, scaled)
            tensor.CopyFrom(numpy_helper.from_array(array, tensor.name))
    return model


def random_like(array: Array, rng: np.random.Generator, scaled: bool) -> Array:
    """With `scaled`, up to the next power of two above its values, and with their signs' range."""
    if array.dtype.kind in "OSU":
        return np.full(array.shape, "text", object)
    low, high = (-1.0, 1.0) if is_float(array.dtype) else (0.0, 2.0)
    if scaled:
        values = np.nan_to_num(cast(array, np.float64), posinf=0.0, neginf=0.0)
        size = 2.0 ** min(math.ceil(math.log2(np.abs(values).max(initial=0) or 1)), _LARGEST_POWER)
        low = -size if values.min(initial=0) < 0 else size / 2 if values.all() else 0.0
        high = size if values.max(initial=0) > 0 or low == 0 else -size / 2
    drawn = np.asarray(rng.uniform(low, high, array.shape))
    return cast(drawn if is_float(array.dtype) else np.asarray(np.floor(drawn)), array.dtype)


def with_tensor_constants(model: ModelProto) -> ModelProto:
    """Constant has several forms. As tensors, their values are replaced like any weight."""
    model = edit.copy(model)
    forms = {"value_float": np.float32, "value_int": np.int64, "value_string": object}
    for node in walk.every_node(model):
        for each in node.attribute if walk.op(node) == "Constant" else ():
            if (dtype := forms.get(each.name.removesuffix("s"))) and not each.ref_attr_name:
                array = np.array(helper.get_attribute_value(each), dtype)
                each.CopyFrom(helper.make_attribute("value", numpy_helper.from_array(array)))
    return model


def _tensors(model: ModelProto) -> Iterator[tuple[str, TensorProto]]:
    """Every stored value. One in an attribute goes by its node's result or its function."""
    for graph in walk.every_graph(model):
        yield from ((weight.name, weight) for weight in graph.initializer)
        yield from ((each.values.name, each.values) for each in graph.sparse_initializer)
    owners = [(node.output[0], node.attribute) for node in walk.every_node(model)]
    owners += [(function.name, function.attribute_proto) for function in model.functions]
    for name, attributes in owners:
        for each in attributes:
            held = [*each.tensors, each.t, each.sparse_tensor.values]
            yield from ((name, tensor) for tensor in held if tensor.data_type)
