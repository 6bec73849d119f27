"""The values that a model stores, wherever they lie, and random ones to put in their place."""

import math
from collections.abc import Container, Iterator
from typing import NamedTuple

import numpy as np
from onnx import (
    AttributeProto,
    FunctionProto,
    GraphProto,
    ModelProto,
    NodeProto,
    SparseTensorProto,
    TensorProto,
    helper,
    numpy_helper,
)

from trt_bisect.graph import edit, external, labels, walk
from trt_bisect.tensors import Array, cast, is_float

_LARGEST_POWER = 1022
_PLAIN_TYPES = {
    **dict.fromkeys((AttributeProto.FLOAT, AttributeProto.FLOATS), np.float32),
    **dict.fromkeys((AttributeProto.INT, AttributeProto.INTS), np.int64),
    **dict.fromkeys((AttributeProto.STRING, AttributeProto.STRINGS), object),
}


class Stored(NamedTuple):
    """One array in a model."""

    name: str
    """Its own, or that of its node's result or its function. Several may have the same."""
    holder: TensorProto | AttributeProto

    def read(self) -> Array:
        if isinstance(self.holder, TensorProto):
            return external.to_array(self.holder)
        return np.array(helper.get_attribute_value(self.holder), _PLAIN_TYPES[self.holder.type])

    def write(self, array: Array) -> None:
        old = self.holder
        if isinstance(old, TensorProto):
            old.CopyFrom(numpy_helper.from_array(array, old.name))
        else:
            old.CopyFrom(helper.make_attribute(old.name, array.tolist(), attr_type=old.type))


def values(model: ModelProto) -> list[Stored]:
    """Every stored array, in an order that renaming and new values do not change."""
    found: list[Stored] = []
    for each in labels.messages(model):
        if isinstance(each, GraphProto):
            found += (Stored(weight.name, weight) for weight in each.initializer)
            found += (
                x for sparse in each.sparse_initializer for x in _parts(sparse.values.name, sparse)
            )
        elif isinstance(each, FunctionProto):
            found += (x for one in each.attribute_proto for x in _held(each.name, one, True))
        elif isinstance(each, NodeProto):
            found += (x for one in each.attribute for x in held_by(model, each, one))
    return found


def held_by(model: ModelProto, node: NodeProto, attribute: AttributeProto) -> Iterator[Stored]:
    """Yield the arrays in one attribute of a node."""
    # A function may make a Constant of any attribute that it is called with.
    is_data = walk.op(node) == "Constant" or walk.called(model, node) is not None
    return _held(next(iter(walk.writes(node)), node.name), attribute, is_data)


def randomised(
    model: ModelProto, positions: Container[object], rng: np.random.Generator, scaled: bool
) -> ModelProto:
    """A copy with random numbers at these positions of `values`."""
    model = edit.copy(model)
    for position, each in enumerate(values(model)):
        if position in positions:
            each.write(random_like(each.read(), rng, scaled))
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


def _held(name: str, attribute: AttributeProto, is_data: bool) -> Iterator[Stored]:
    """Yield an attribute's arrays. Of an op's own, only tensors and lists of floats are weights."""
    if attribute.ref_attr_name:
        return
    yield from (Stored(name, each) for each in (*attribute.tensors, attribute.t) if each.data_type)
    for sparse in (*attribute.sparse_tensors, attribute.sparse_tensor):
        yield from _parts(name, sparse)
    if attribute.type in (_PLAIN_TYPES if is_data else [AttributeProto.FLOATS]):
        yield Stored(name, attribute)


def _parts(name: str, sparse: SparseTensorProto) -> Iterator[Stored]:
    """Yield a sparse tensor's values, and its indices, which tell something too."""
    yield from (Stored(name, each) for each in (sparse.values, sparse.indices) if each.data_type)
