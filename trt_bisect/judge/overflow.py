"""Recognise differences that come from a value leaving the range of a narrow type."""

from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from onnx import TensorProto

from trt_bisect.backends.base import Precision
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.judge.values import Cause, ModelValues
from trt_bisect.judge.yardstick import Yardstick
from trt_bisect.tensors import Array, Tensors, cast, is_float

_FP16_MAX = 65504.0
_MOST_TRIED = 6


@dataclass(frozen=True)
class Loss:
    """A tensor that a narrow type cannot hold."""

    tensor: str
    node: int
    """The node that makes it, or that reads it if it is a weight or an input."""
    value: float
    limit: str
    outcomes: tuple[Array, ...]
    """What the target may hold in its place: converted, then clamped."""
    is_underflow: bool = False


def explain_overflow(yardstick: Yardstick, actual: Tensors, values: ModelValues) -> Cause | None:
    """The first loss of range that, played through the reference, gives the target's result."""
    wrong = {n: actual[n] for n, each in yardstick.measure(actual).items() if each.is_wrong}
    graph = values.graph
    relevant = graph.ancestors(graph.producers(wrong))
    found = [each for each in losses(values, yardstick.precision) if each.node in relevant]
    found.sort(key=lambda loss: loss.is_underflow)  # Far less often the cause.
    groups = [[loss] for loss in found[:_MOST_TRIED]] + ([found] if len(found) > 1 else [])
    for group in groups:
        for which in range(max(len(loss.outcomes) for loss in group)):
            replaced = {loss.tensor: loss.outcomes[which % len(loss.outcomes)] for loss in group}
            try:
                model, inputs = values.with_values(replaced)
                if Yardstick(values.reference, model, inputs, yardstick.precision).agrees(wrong):
                    return cause_of(group[0], values)
            except ReferenceFailed:
                continue
    return None


def overflow_is_harmless(yardstick: Yardstick, values: ModelValues) -> bool:
    """True if values overflow FP16 but the outputs do not care, as with attention masks."""
    clamped = {
        loss.tensor: loss.outcomes[0 if loss.tensor in values.graph.producer else 1]
        for loss in losses(values, yardstick.precision)
        if is_float(loss.outcomes[0].dtype) and not loss.is_underflow
    }
    outputs = values.run_with(clamped) if clamped else None
    return outputs is not None and yardstick.agrees(outputs)


def cause_of(loss: Loss, values: ModelValues) -> Cause:
    graph = values.graph
    kind = "weight" if loss.tensor in graph.weights else "input"
    how = "writes" if loss.tensor in graph.producer else f"reads the {kind}"
    reason = f"It {how} '{loss.tensor}', which reaches {loss.value:.6g}; {loss.limit}."
    return Cause("overflow", graph.nodes[loss.node].name, reason)


def losses(values: ModelValues, precision: Precision) -> Iterator[Loss]:
    """In running order."""
    graph = values.graph
    seen = set()
    for index in range(len(graph.nodes)):
        for name in (*graph.reads[index], *graph.writes[index]):
            if name in seen or name not in values:
                continue
            seen.add(name)
            holder = index
            if graph.op(index) == "Constant":  # A weight by another name.
                holder = graph.consumers.get(name, [index])[0]
            is_fp16 = name in values.types and values.types[name].element == TensorProto.FLOAT16
            if loss := _loss(name, holder, values[name], is_fp16 or precision == "fp16"):
                yield loss


def _loss(name: str, node: int, value: Array, may_be_fp16: bool) -> Loss | None:
    if value.dtype == np.int64:
        limits = np.iinfo(np.int32)
        clamped = np.asarray(np.clip(value, limits.min, limits.max))
        lost = value[clamped != value]
        # Exporters write "to the end" as the largest INT64, and clamping that changes nothing.
        if lost.size and np.abs(cast(lost, np.float64)).min() < 2.0**62:
            outcomes = (value.astype(np.int32).astype(np.int64), clamped)
            limit = f"INT32, to which TensorRT 8 narrows INT64, ends at {limits.max}"
            return Loss(name, node, float(lost.flat[0]), limit, outcomes)
    elif may_be_fp16 and is_float(value.dtype):
        narrow = cast(value, np.float16)
        if (lost := value[np.isinf(narrow) & np.isfinite(value)]).size:
            outcomes = (narrow, np.asarray(np.clip(value, -_FP16_MAX, _FP16_MAX)))
            largest = float(lost[np.abs(lost).argmax()])
            return Loss(name, node, largest, f"FP16 ends at {_FP16_MAX:g}", outcomes)
        if (lost := value[(narrow == 0) & (value != 0)]).size:
            limit = "FP16 holds nothing that small, so it becomes 0"
            return Loss(name, node, float(lost.flat[0]), limit, (narrow,), is_underflow=True)
    return None
