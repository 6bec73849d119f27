"""Recognise differences that come from a value leaving the range of a narrow type."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from trt_bisect.backends.base import Precision
from trt_bisect.graph.index import Graph
from trt_bisect.judge.difference import distance
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.judge.values import Cause, ModelValues
from trt_bisect.tensors import Array, Tensors, cast, is_float

_FP16_MAX = 65504.0
# A computed value this near the limit may round to either side of it.
_NEAR = 0.02
_MOST_TRIED = 6
_CLOSER = 0.95


@dataclass(frozen=True)
class Loss:
    """A tensor that a narrow type cannot hold."""

    tensor: str
    node: int
    """The node that makes it, or that reads it if it is a weight or an input."""
    value: float
    limit: str
    outcomes: tuple[Array, ...]
    """What the target may hold in its place: converted, clamped, then any borderline cases."""
    is_underflow: bool = False


def explain_overflow(bound: ErrorBound, actual: Tensors, values: ModelValues) -> Cause | None:
    """The first loss of range that, played through the reference, gives the target's result."""
    differences = bound.measure(actual)
    wrong = {name: actual[name] for name, each in differences.items() if each.is_wrong}
    if not all(array.size for array in wrong.values()):
        return None
    graph = values.graph
    relevant = graph.ancestors(graph.producers(wrong))
    found = [each for each in losses(values, bound.precision) if each.node in relevant]
    found.sort(key=lambda loss: loss.is_underflow)  # Far less often the cause.
    groups = [[loss] for loss in found[:_MOST_TRIED]] + ([found] if len(found) > 1 else [])
    explaining = (group for group in groups if _plays_out(group, wrong, bound, values))
    return next((cause_of(group[0], values) for group in explaining), None)


def _plays_out(group: list[Loss], wrong: Tensors, bound: ErrorBound, values: ModelValues) -> bool:
    """Whether each wrong element is right under one of the outcomes."""
    left = {name: bound.wrong_mask(name, array) for name, array in wrong.items()}
    for which in range(max(len(loss.outcomes) for loss in group)):
        replaced = {loss.tensor: loss.outcomes[which % len(loss.outcomes)] for loss in group}
        try:
            played = ErrorBound(values.reference, *values.with_values(replaced), bound.precision)
            if not any(_may_help(bound, played, n, wrong[n], left[n]) for n in wrong):
                continue
            played.measure(wrong)
            for name, array in wrong.items():
                left[name] &= played.wrong_mask(name, array)
        except ReferenceFailed:
            continue
        if not any(mask.any() for mask in left.values()):
            return True
    return False


def _may_help(first: ErrorBound, played: ErrorBound, name: str, actual: Array, mask: Array) -> bool:
    """Most losses change nothing, and judging each would take many noisy runs of the model."""
    if not first.expected[name].shape == played.expected[name].shape == actual.shape:
        return True
    before, after = (distance(each.expected[name], actual)[mask] for each in (first, played))
    return bool(((after < _CLOSER * before) | np.isinf(before)).any())


def overflow_is_harmless(bound: ErrorBound, values: ModelValues) -> bool:
    """True if values overflow FP16 but the outputs do not care, as with attention masks."""
    clamped = {
        loss.tensor: loss.outcomes[0 if _is_computed(loss.tensor, values.graph) else 1]
        for loss in losses(values, bound.precision)
        if is_float(loss.outcomes[0].dtype) and not loss.is_underflow
    }
    outputs = values.run_with(clamped) if clamped else None
    return outputs is not None and bound.agrees(outputs)


def cause_of(loss: Loss, values: ModelValues) -> Cause:
    graph = values.graph
    kind = "input" if loss.tensor in graph.inputs else "weight"
    how = "writes" if _is_computed(loss.tensor, graph) else f"reads the {kind}"
    reason = f"It {how} '{loss.tensor}', which reaches {loss.value:.6g}; {loss.limit}."
    return Cause("overflow", graph.nodes[loss.node].name, reason)


def _is_computed(name: str, graph: Graph) -> bool:
    return name in graph.producer and graph.op(graph.producer[name]) != "Constant"


def losses(values: ModelValues, precision: Precision) -> Iterator[Loss]:
    """In running order."""
    graph = values.graph
    seen, exact = set(), {*graph.data_free(shapes=True), *graph.inputs}
    for index in range(len(graph.nodes)):
        for name in (*graph.reads[index], *graph.writes[index]):
            if name in seen or name not in values:
                continue
            seen.add(name)
            holder = index
            if graph.op(index) == "Constant":  # A weight by another name.
                holder = graph.consumers.get(name, [index])[0]
            is_fp16 = name in values.types and values.types[name].element == TensorProto.FLOAT16
            near = 0.0 if name in exact else _NEAR
            if loss := _loss(name, holder, values[name], is_fp16 or precision == "fp16", near):
                yield loss


def _loss(name: str, node: int, value: Array, may_be_fp16: bool, near: float) -> Loss | None:
    if value.dtype == np.int64:
        limits = np.iinfo(np.int32)
        clamped = np.asarray(np.clip(value, limits.min, limits.max))
        lost = value[clamped != value]
        # Exporters write "to the end" as the largest INT64, and clamping that changes nothing.
        if lost.size and np.abs(cast(lost, np.float64)).min() < 2.0**62:
            outcomes: tuple[Array, ...] = (value.astype(np.int32).astype(np.int64), clamped)
            limit = f"INT32, to which TensorRT 8 narrows INT64, ends at {limits.max}"
            return Loss(name, node, float(lost.flat[0]), limit, outcomes)
    elif may_be_fp16 and is_float(value.dtype):
        narrow = cast(value, np.float16)
        edges = [
            cast(np.asarray(cast(value, np.float64) * (1 + x)), np.float16) for x in (near, -near)
        ]
        if (lost := value[np.isinf(edges[0]) & np.isfinite(value)]).size:
            clamped = np.asarray(np.clip(value, -_FP16_MAX, _FP16_MAX))
            borderline = (np.where(np.isinf(edge), edge, clamped) for edge in edges if near)
            outcomes = (narrow, clamped, *borderline)
            largest = float(lost[np.abs(lost).argmax()])
            return Loss(name, node, largest, f"FP16 ends at {_FP16_MAX:g}", outcomes)
        if (lost := value[(narrow == 0) & (value != 0)]).size:
            limit = "FP16 holds nothing that small, so it becomes 0"
            return Loss(name, node, float(lost.flat[0]), limit, (narrow,), is_underflow=True)
    return None
