"""Recognise differences that lie where ONNX defines no result."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto, helper

from trt_bisect.graph import walk
from trt_bisect.graph.index import RANDOM_OPS, Graph
from trt_bisect.judge.difference import distance
from trt_bisect.judge.values import Cause, ModelValues
from trt_bisect.judge.yardstick import Yardstick
from trt_bisect.tensors import Array, Tensors, cast, is_float

# Ops that order or clamp values. IEEE 754 allows them to keep or drop a NaN, and ONNX is silent.
_ORDERING = frozenset(
    """ArgMax ArgMin Celu Clip Elu GlobalMaxPool HardSigmoid HardSwish Hardmax LeakyRelu Max
    MaxPool Min NonMaxSuppression PRelu QuantizeLinear ReduceMax ReduceMin Relu Selu Shrink Sign
    ThresholdedRelu TopK""".split()  # noqa: SIM905
)
_BY_AXIS = ("Gather", "GatherElements", "Scatter", "ScatterElements")
_RANDOM = "It draws random numbers, which differ between runtimes."
_STAND_INS = (-1e4, -1, 1, 2, 1e4)


@dataclass(frozen=True)
class Gap:
    """A use of an op that ONNX leaves open."""

    reason: str
    tensor: str | None = None
    elements: Array | None = None
    """Which elements of the operand `tensor` are affected. None: the whole result is."""


def explain_undefined(yardstick: Yardstick, actual: Tensors, values: ModelValues) -> Cause | None:
    """The first undefined use, if such uses account for every wrong element."""
    wrong = [name for name, each in yardstick.measure(actual).items() if each.is_wrong]
    graph = values.graph
    relevant = sorted(graph.ancestors(graph.producers(wrong)))
    found = [(index, gap) for index in relevant for gap in gaps(graph.nodes[index], values)]
    if not found:
        return None
    void = graph.descendants(index for index, gap in found if gap.tensor is None)
    wrong = [name for name in wrong if graph.producer.get(name) not in void]
    marked = [(gap.tensor, gap.elements) for _, gap in found if gap.tensor]
    if wrong:
        # Whatever moves when the offending elements change depends on them.
        runs = [
            values.run_with({n: np.where(at, x, values[n]) for n, at in marked if at is not None})
            for x in _STAND_INS
        ]
        for name in wrong:
            expected = yardstick.expected[name]
            results = [run[name] for run in runs if run]
            if any(result.shape != expected.shape for result in results):
                continue
            if actual[name].shape != expected.shape:
                return None
            moved = np.any([distance(expected, result) > 0 for result in results], axis=0)
            if (yardstick.wrong_mask(name, actual[name]) & ~moved).any():
                return None
    index, gap = found[0]
    return Cause("undefined", graph.nodes[index].name, gap.reason)


def random_source(graph: Graph, outputs: Iterable[str]) -> Cause | None:
    """The first node that makes these outputs random. Noise cannot tell that from rounding."""
    for index in sorted(graph.ancestors(graph.producers(outputs))):
        if _is_random(graph.nodes[index]):
            return Cause("undefined", graph.nodes[index].name, _RANDOM)
    return None


def _is_random(node: NodeProto) -> bool:
    return any(walk.op(inner) in RANDOM_OPS for inner in walk.nested_nodes([node]))


def gaps(node: NodeProto, values: Mapping[str, Array]) -> Iterator[Gap]:
    op = walk.op(node)
    if _is_random(node):
        yield Gap(_RANDOM)
    if op == "TopK" and not walk.attribute(node, "sorted", 1):
        yield Gap("With sorted=0, ONNX leaves the order of its results open.")
    if not all(name in values for name in node.input if name):
        return
    if op in _ORDERING:
        for name in filter(None, node.input):
            if is_float(values[name].dtype) and (nan := np.isnan(values[name])).any():
                yield Gap(f"Its operand '{name}' holds NaN, of which ONNX says nothing.", name, nan)
    if op == "Dropout" and len(node.input) > 2 and node.input[2] and values[node.input[2]].any():
        yield Gap("In training mode it draws random numbers, which differ between runtimes.")
    elif op == "Cast":
        yield from _bad_casts(node, values[node.input[0]])
    elif op in ("Div", "Mod"):
        divisor = values[node.input[1]]
        if not is_float(divisor.dtype) and not divisor.all():
            yield Gap("It divides an integer by zero.", node.input[1], divisor == 0)
    elif op in (*_BY_AXIS, "GatherND", "ScatterND"):
        yield from _bad_indices(node, values[node.input[0]], values[node.input[1]])


def _bad_casts(node: NodeProto, operand: Array) -> Iterator[Gap]:
    dtype = helper.tensor_dtype_to_np_dtype(walk.attribute(node, "to", TensorProto.FLOAT))
    if is_float(operand.dtype) and dtype.kind in "iu":
        limits, whole = np.iinfo(dtype), np.trunc(cast(operand, np.float64))
        bad = np.asarray(~((whole >= limits.min) & (whole < float(limits.max + 1))))
        if bad.any():
            reason = f"It casts {operand[bad].flat[0]:g} to {dtype}, which cannot hold it."
            yield Gap(reason, node.input[0], bad)


def _bad_indices(node: NodeProto, data: Array, indices: Array) -> Iterator[Gap]:
    axis = walk.attribute(node, "axis", 0)
    if node.op_type in _BY_AXIS:
        sizes = np.array(data.shape[axis])
    else:
        first = walk.attribute(node, "batch_dims", 0)
        sizes = np.array(data.shape[first : first + indices.shape[-1]])
    outside = np.asarray((indices < -sizes) | (indices >= sizes))
    if outside.any():
        size = np.broadcast_to(sizes, indices.shape)[outside].flat[0]
        yield Gap(f"Its index {indices[outside].flat[0]} is out of range for a size of {size}.")
    elif (
        node.op_type.startswith("Scatter")
        and indices.size
        and walk.attribute(node, "reduction", b"none") == b"none"
    ):
        if node.op_type == "ScatterND":
            places, shape = list(np.moveaxis(indices % sizes, -1, 0)), tuple(sizes.tolist())
        else:
            places, shape = list(np.indices(indices.shape)), data.shape
            places[axis] = indices % sizes
        flat = np.asarray(np.ravel_multi_index(places, shape))
        _, which, counts = np.unique(flat, return_inverse=True, return_counts=True)
        repeated = (counts[which] > 1).reshape(flat.shape)
        if repeated.any():
            trailing = data.ndim - len(shape)
            reason = "Its indices repeat, and ONNX does not say which update wins."
            yield Gap(reason, node.input[2], repeated.reshape(flat.shape + (1,) * trailing))
