"""Recognise differences that lie where ONNX defines no result."""

import contextlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from trt_bisect.graph import walk
from trt_bisect.graph.index import RANDOM_OPS, Graph
from trt_bisect.judge.causes.nearest import on_a_border
from trt_bisect.judge.causes.what_if import WhatIf
from trt_bisect.judge.difference import distance
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.values import Cause, ModelValues
from trt_bisect.tensors import Array, Tensors, cast, is_float

# Ops that order or clamp values. IEEE 754 allows them to keep or drop a NaN, and ONNX is silent.
_ORDERING = frozenset(
    """ArgMax ArgMin Celu Clip Elu GlobalMaxPool HardSigmoid HardSwish Hardmax LeakyRelu Max
    MaxPool Min NonMaxSuppression PRelu QuantizeLinear ReduceMax ReduceMin Relu Selu Shrink Sign
    ThresholdedRelu TopK""".split()  # noqa: SIM905
)
_BY_AXIS = ("Gather", "GatherElements", "Scatter", "ScatterElements")
_RANDOM = "It draws random numbers, which differ between runtimes."
_FP32_STEP = 2.0**-22
_STAND_INS = (-1e4, -1, 1, 2, 1e4)


@dataclass(frozen=True)
class Gap:
    """Describes a use of an op that ONNX leaves open."""

    reason: str
    variants: Sequence[Tensors] = ()
    """Other values for some tensors. What moves with them is undefined; with none, all is."""


def explain_undefined(
    bound: ErrorBound, actual: Tensors, masks: Tensors, values: ModelValues
) -> Cause | None:
    """Give the first undefined use, if such uses account for every element that `masks` mark."""
    graph = values.graph
    found = [
        (index, gap)
        for index in sorted(graph.ancestors(graph.producers(masks)))
        if not _beyond_reordering(graph.nodes[index], bound, actual)
        for gap in gaps(graph.nodes[index], values)
    ]
    if not found:
        return None
    void = graph.descendants(index for index, gap in found if not gap.variants)
    wrong = [name for name in masks if graph.producer.get(name) not in void]
    varied = [gap.variants for _, gap in found if gap.variants]
    runs = [
        values.run_with({n: x for each in varied for n, x in each[turn % len(each)].items()})
        for turn in range(len(_STAND_INS) if wrong else 0)
    ]
    for name in wrong:
        expected = bound.expected[name]
        results = [run[name] for run in runs if run]
        if any(result.shape != expected.shape for result in results):
            continue
        if actual[name].shape != expected.shape:
            return None
        moved = np.any([distance(expected, result) > 0 for result in results], axis=0)
        if (masks[name] & ~moved).any():
            return None
    index, gap = found[0]
    return Cause("undefined", graph.nodes[index].name, gap.reason)


def random_source(graph: Graph, outputs: Iterable[str]) -> Cause | None:
    """Find the first node that makes these outputs random. Noise cannot tell that from rounding."""
    for index in sorted(graph.ancestors(graph.producers(outputs))):
        if _is_random(graph.nodes[index]) or _always_drops(graph.nodes[index], graph):
            return Cause("undefined", graph.nodes[index].name, _RANDOM)
    return None


def other_lengths(values: ModelValues, nodes: Iterable[int]) -> Iterator[WhatIf]:
    """Yield a what-if for each float Range whose length depends on rounding.

    Its number of steps is whole in its own type, but not in a wider one.
    """
    for node in (values.graph.nodes[index] for index in sorted(nodes)):
        if walk.op(node) != "Range" or not all(n in values for n in (*node.input, *node.output)):
            continue
        start, limit, step = (values[name] for name in node.input)
        steps = (limit.item() - start.item()) / step.item()
        if is_float(step.dtype) and 0 < abs(steps - round(steps)) < steps * _FP32_STEP:
            count = 2 * round(steps) + 1 - values[node.output[0]].size
            reason = f"Its limit is {steps:.10g} steps away, so rounding decides its length."
            other = start + step * np.arange(count)
            yield WhatIf(Cause("undefined", node.name, reason), node.output[0], [other])


def _is_unsorted(node: NodeProto) -> bool:
    return walk.op(node) == "TopK" and not walk.attribute(node, "sorted", 1)


def _beyond_reordering(node: NodeProto, bound: ErrorBound, actual: Tensors) -> bool:
    """Say whether the outputs behind an unsorted TopK are wrong in any order."""
    if not _is_unsorted(node):
        return False
    axis = walk.attribute(node, "axis", -1)
    for name in set(node.output[:1]).intersection(actual):
        expected = bound.expected[name]
        if actual[name].shape != expected.shape:
            return True
        ranks = expected.argsort(axis).argsort(axis)
        ordered = np.sort(cast(actual[name], expected.dtype), axis)
        if not bound.agrees({name: np.take_along_axis(ordered, ranks, axis)}):
            return True
    return not bound.agrees_in_any_order(actual)


def _varying(reason: str, name: str, value: Array, elements: Array) -> Gap:
    return Gap(reason, [{name: np.where(elements, other, value)} for other in _STAND_INS])


def _is_random(node: NodeProto) -> bool:
    return any(walk.op(inner) in RANDOM_OPS for inner in walk.nested_nodes([node]))


def _always_drops(node: NodeProto, graph: Graph) -> bool:
    """Say whether the node is a Dropout that was exported in training mode."""

    def stored(name: str) -> Array | None:
        index, tensor = graph.producer.get(name), graph.weights.get(name)
        if index is not None and graph.op(index) == "Constant":
            tensor = walk.attribute(graph.nodes[index], "value")
        is_here = tensor is not None and tensor.data_location != TensorProto.EXTERNAL
        return numpy_helper.to_array(tensor) if tensor is not None and is_here else None

    if walk.op(node) != "Dropout" or len(node.input) < 3:
        return False
    ratio, is_training = map(stored, node.input[1:3])
    return bool(is_training) and (ratio is None or bool(ratio))


def gaps(node: NodeProto, values: Mapping[str, Array]) -> Iterator[Gap]:
    op = walk.op(node)
    if _is_random(node):
        yield Gap(_RANDOM)
    if _is_unsorted(node) and all(name in values for name in node.output):
        axis = walk.attribute(node, "axis", -1)
        rolled = [{n: np.roll(values[n], by, axis) for n in node.output} for by in (1, -1, 2)]
        yield Gap("With sorted=0, ONNX leaves the order of its results open.", rolled)
    if not all(name in values for name in node.input if name):
        return
    if op in _ORDERING:
        for name in filter(None, node.input):
            if is_float(values[name].dtype) and (nan := np.isnan(values[name])).any():
                reason = f"Its operand '{name}' holds NaN, for which ONNX defines no result."
                yield _varying(reason, name, values[name], nan)
    if op == "Dropout" and len(node.input) > 2 and node.input[2] and values[node.input[2]].any():
        yield Gap("In training mode it draws random numbers, which differ between runtimes.")
    elif op == "Cast":
        yield from _bad_casts(node, values[node.input[0]])
    elif op == "Resize" and node.output[0] in values:
        if (open_ones := on_a_border(node, values)).any():
            reason = "Some positions lie on a border, so rounding decides which element is nearest."
            yield _varying(reason, node.output[0], values[node.output[0]], open_ones)
    elif op in ("Div", "Mod"):
        divisor = values[node.input[1]]
        if not is_float(divisor.dtype) and not divisor.all():
            yield _varying("It divides an integer by zero.", node.input[1], divisor, divisor == 0)
    elif op in (*_BY_AXIS, "GatherND", "ScatterND"):
        # A malformed node is an invalid model, which is another matter.
        with contextlib.suppress(IndexError, ValueError):
            yield from _bad_indices(node, values)


def _bad_casts(node: NodeProto, operand: Array) -> Iterator[Gap]:
    dtype = helper.tensor_dtype_to_np_dtype(walk.attribute(node, "to", TensorProto.FLOAT))
    if is_float(operand.dtype) and dtype.kind in "iu":
        limits, whole = np.iinfo(dtype), np.trunc(cast(operand, np.float64))
        bad = np.asarray(~((whole >= limits.min) & (whole < float(limits.max + 1))))
        if bad.any():
            reason = f"It casts {operand[bad].flat[0]:g} to {dtype}, which cannot hold it."
            yield _varying(reason, node.input[0], operand, bad)


def _bad_indices(node: NodeProto, values: Mapping[str, Array]) -> Iterator[Gap]:
    data, indices = values[node.input[0]], values[node.input[1]]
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
            repeated = repeated.reshape(flat.shape + (1,) * trailing)
            yield _varying(reason, node.input[2], values[node.input[2]], repeated)
