"""Recognise differences that come from a value leaving the range of a narrow type."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
from onnx import TensorProto

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph.index import Graph
from trt_bisect.judge.causes.what_if import WhatIf
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.values import Cause, ModelValues
from trt_bisect.tensors import FP16_MAX, Array, cast, is_float, is_narrow_float
from trt_bisect.trials.strands import aside

# A computed value this near the limit may round to either side of it.
_NEAR = 0.02
# The magnitudes from which FP16 rounds to inf, and up to which it rounds to 0.
_FIRST_INF, _LAST_ZERO = 65520.0, 2.0**-25


@dataclass(frozen=True)
class Loss:
    """Describes a tensor that a narrow type cannot hold."""

    tensor: str
    node: int
    """The node that makes it, or that reads it if it is a weight or an input."""
    value: float
    limit: str
    outcomes: tuple[Array, ...]
    """What the target may hold in its place: converted, clamped, then any borderline cases."""
    is_underflow: bool = False


def overflows(values: ModelValues, nodes: Container[int], precision: Arithmetic) -> list[WhatIf]:
    found = [each for each in losses(values, precision) if each.node in nodes]
    found.sort(key=lambda loss: loss.is_underflow)  # Far less often the cause.
    return [WhatIf(cause_of(each, values), each.tensor, each.outcomes) for each in found]


def overflow_is_harmless(bound: ErrorBound, values: ModelValues) -> bool:
    """Say whether values overflow FP16 with no harm to the outputs, as attention masks do."""
    clamped = {
        loss.tensor: likeliest(loss, values.graph)
        for loss in losses(values, bound.precision)
        if is_float(loss.outcomes[0].dtype) and not loss.is_underflow
    }
    outputs = values.run_with(clamped) if clamped else None
    return outputs is not None and bound.agrees(outputs)


def likeliest(loss: Loss, graph: Graph) -> Array:
    """Give what the target most likely holds in the tensor's place.

    TensorRT clamps weights, and lets what it computes become inf.
    """
    return loss.outcomes[0 if _is_computed(loss.tensor, graph) else 1]


def touching(graph: Graph, found: Iterable[Loss]) -> set[int]:
    """Find the nodes that write or read a value that is too large."""
    names = [each.tensor for each in found if not each.is_underflow]
    return {*graph.producers(names), *(i for name in names for i in graph.consumers.get(name, ()))}


def cause_of(loss: Loss, values: ModelValues) -> Cause:
    graph = values.graph
    kind = "input" if loss.tensor in graph.inputs else "weight"
    how = "writes" if _is_computed(loss.tensor, graph) else f"reads the {kind}"
    reason = f"It {how} '{loss.tensor}', which reaches {loss.value:.6g}; {loss.limit}."
    return Cause("overflow", graph.nodes[loss.node].name, reason)


def _is_computed(name: str, graph: Graph) -> bool:
    return name in graph.producer and graph.op(graph.producer[name]) != "Constant"


def losses(values: ModelValues, precision: Arithmetic) -> Iterator[Loss]:
    """Yield the tensors that a narrow type cannot hold, in running order."""
    graph = values.graph
    seen, exact = set(), {*graph.data_free(shapes=True), *graph.inputs}
    for index in range(len(graph.nodes)):
        for name in (*graph.reads[index], *graph.writes[index]):
            if name in seen or name not in values or _is_in_range(name, values):
                continue
            seen.add(name)
            holder = index
            if graph.op(index) == "Constant":  # A weight by another name.
                holder = graph.consumers.get(name, [index])[0]
            is_fp16 = name in values.types and values.types[name].element == TensorProto.FLOAT16
            near = 0.0 if name in exact else _NEAR
            terms = name, holder, (value := values[name]), is_fp16 or "fp16" in precision, near
            if loss := aside(partial(_loss, *terms), value.nbytes):
                yield loss


def _is_in_range(name: str, values: ModelValues) -> bool:
    """Say, without reading it, whether a tensor cannot overflow. That leaves out its underflow."""
    if name in values.graph.weights:
        return bool(values.graph.weights[name].data_type == TensorProto.FLOAT16)
    return name in values.left_out and values.peaks.get(name, 0) < FP16_MAX * (1 - _NEAR)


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
        sizes = np.abs(cast(value, np.float32) if is_narrow_float(value.dtype) else value)
        if (lost := value[(sizes >= _FIRST_INF / (1 + near)) & np.isfinite(sizes)]).size:
            clamped = np.asarray(np.clip(value, -FP16_MAX, FP16_MAX))
            edges = (np.asarray(cast(value, np.float64) * (1 + x)) for x in (near, -near) if near)
            narrow, *edges_in_fp16 = (cast(each, np.float16) for each in (value, *edges))
            borderline = (np.where(np.isinf(edge), edge, clamped) for edge in edges_in_fp16)
            outcomes = (narrow, clamped, *borderline)
            largest = float(lost[np.abs(lost).argmax()])
            return Loss(name, node, largest, f"FP16 ends at {FP16_MAX:g}", outcomes)
        if (lost := value[(sizes <= _LAST_ZERO) & (sizes > 0)]).size:
            limit = "FP16 holds nothing that small, so it becomes 0"
            outcomes = (cast(value, np.float16),)
            return Loss(name, node, float(lost.flat[0]), limit, outcomes, is_underflow=True)
    return None
