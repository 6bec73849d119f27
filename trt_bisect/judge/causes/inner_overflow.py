"""Find the ops in which a sum or a square can leave FP16's range, though the result does not."""

from collections.abc import Iterable, Iterator

import numpy as np
from onnx import NodeProto, ValueInfoProto

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import cut, walk
from trt_bisect.judge.causes.what_if import WhatIf
from trt_bisect.judge.error_bound.rounding import may_be_fp16
from trt_bisect.judge.values import Cause, ModelValues
from trt_bisect.tensors import FP16_MAX, Array, Tensors, cast, is_float

_SUMS = ("Conv", "ConvTranspose", "CumSum", "Einsum", "Gemm", "MatMul", "ReduceSum", "Sum")
_MEANS = ("AveragePool", "GlobalAveragePool", "Mean", "ReduceMean")
_NORMS = ("GlobalLpPool", "LpPool", "ReduceL2")
_NORMALISING = (
    *("GroupNormalization", "InstanceNormalization", "LayerNormalization", "LpNormalization"),
    *("MeanVarianceNormalization", "RMSNormalization"),
)
_TERMS_AT_ONCE = 16


def inner_overflows(
    values: ModelValues, nodes: Iterable[int], precision: Arithmetic
) -> Iterator[WhatIf]:
    for index in sorted(nodes):
        node = values.graph.nodes[index]
        name = node.output[0] if node.output else ""
        if not all(n in values for n in (name, *values.graph.reads[index])):
            continue
        if name not in values.types or not may_be_fp16(values.types[name].element, precision):
            continue
        with np.errstate(all="ignore"):
            peak = _peak(index, values)
        if peak is None or not (at_risk := (peak > FP16_MAX) & np.isfinite(peak)).any():
            continue
        reason = (
            f"Inside it, the sums for '{name}' can reach {peak[at_risk].max():.3g}; "
            f"FP16 ends at {FP16_MAX:g}."
        )
        with np.errstate(all="ignore"):
            outcomes = [np.where(at_risk, x, values[name]) for x in _outcomes(index, values)]
        cause, op = Cause("overflow", node.name, reason), walk.op(node)
        yield WhatIf(cause, name, outcomes, op == "Attention", spoils_rows=op in _NORMALISING)


def _peak(index: int, values: ModelValues) -> Array | None:
    """Give the largest value on the way to each element of the result, in any order of summing."""
    node = values.graph.nodes[index]
    op, result = walk.op(node), values[node.output[0]]
    if op in _NORMS:
        return np.asarray(np.abs(cast(result, np.float64)) ** walk.attribute(node, "p", 2))
    if op in _NORMALISING:
        return _sums_of_squares(node, cast(values[node.input[0]], np.float64))
    if op == "Attention":
        return _largest_scores(node, values)
    if op not in (*_SUMS, *_MEANS) or not result.size:
        return None
    sizes = {n: np.abs(values[n]) for n in node.input if n and is_float(values[n].dtype)}
    # The terms of one sign alone add up to this.
    peak = (cast(_run_alone(index, values, sizes), np.float64) + np.abs(result)) / 2
    peak /= min(abs(walk.attribute(node, "alpha", 1)), 1)  # A Gemm scales its sums afterwards.
    terms = np.prod(walk.attribute(node, "kernel_shape", 0)) or max(
        values[node.input[0]].size / result.size, len(node.input) if op == "Mean" else 1
    )
    return np.asarray(peak * terms if op in _MEANS else peak)


def _outcomes(index: int, values: ModelValues) -> Iterator[Array | float]:
    """Yield what an element may be if a value on the way to it is infinite."""
    node = values.graph.nodes[index]
    op = walk.op(node)
    if op in _NORMALISING:  # Dividing by an infinite norm leaves only the bias.
        zeros = {node.input[0]: np.zeros_like(values[node.input[0]])}
        yield np.nan_to_num(_run_alone(index, values, zeros))
    elif op == "MatMul" and all(values[name].ndim > 1 for name in node.input):
        # What follows may mix elements, so it matters just which overflow. Fused attention clamps.
        summed = _summed_in_order(*(values[name] for name in node.input))
        yield from (summed, summed.clip(-FP16_MAX, FP16_MAX))
    if op not in (*_NORMALISING, "Attention"):
        yield from (np.inf, -np.inf)
    yield np.nan


def _summed_in_order(left: Array, right: Array) -> Array:
    total = np.zeros((), np.float16)
    for start in range(0, left.shape[-1], _TERMS_AT_ONCE):
        part = slice(start, start + _TERMS_AT_ONCE)
        total = cast(total + left[..., part] @ right[..., part, :], np.float16)
    return total


def _sums_of_squares(node: NodeProto, operand: Array) -> Array:
    op, axis = node.op_type, walk.attribute(node, "axis", -1) % operand.ndim
    terms, axes = np.abs(operand) ** walk.attribute(node, "p", 2), tuple(range(axis, operand.ndim))
    if op == "LpNormalization":
        axes = (axis,)
    elif op == "MeanVarianceNormalization":
        axes = tuple(walk.attribute(node, "axes", (0, 2, 3)))
    elif op in ("GroupNormalization", "InstanceNormalization"):
        groups = walk.attribute(node, "num_groups", operand.shape[1])
        terms, axes = terms.reshape(len(operand), groups, -1), (2,)
    return np.broadcast_to(terms.sum(axes, keepdims=True), terms.shape).reshape(operand.shape)


def _largest_scores(node: NodeProto, values: ModelValues) -> Array:
    """Give a query's largest partial score, for each element of its row of the result."""
    queries, keys = (cast(values[name], np.float64) for name in node.input[:2])
    shape, is_packed = values[node.output[0]].shape, queries.ndim == 3
    if is_packed:
        queries, keys = (
            x.reshape(*x.shape[:2], walk.attribute(node, heads), -1).swapaxes(1, 2)
            for x, heads in ((queries, "q_num_heads"), (keys, "kv_num_heads"))
        )
    for name in filter(None, node.input[4:5]):
        keys = np.concatenate([values[name], keys], axis=2)
    keys = keys.repeat(queries.shape[1] // keys.shape[1], axis=1).swapaxes(2, 3)
    rows = ((np.abs(queries) @ np.abs(keys) + np.abs(queries @ keys)) / 2).max(-1, initial=0)
    rows = rows.swapaxes(1, 2) if is_packed else rows[..., None]
    return np.asarray(rows.repeat(shape[-1] // rows.shape[-1], axis=-1))


def _run_alone(index: int, values: ModelValues, operands: Tensors) -> Array:
    """Run one node with some operands replaced, and give its first result."""
    graph, result = values.graph, values.graph.writes[index][0]
    feeds = {name: operands.get(name, values[name]) for name in graph.reads[index]}
    inputs = [cut.declare(name, array, array.shape) for name, array in feeds.items()]
    model = cut.extract(graph, [index], inputs, [ValueInfoProto(name=result)])
    del model.graph.initializer[:]
    return values.reference.run(model, feeds)[result]
