"""Show that a decision which came out differently was a near tie."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np
from onnx import NodeProto

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import edit, walk
from trt_bisect.graph.cut import declare
from trt_bisect.judge.difference import distance
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.values import ModelValues
from trt_bisect.tensors import Array, cast, is_float

_RANKING = {"ArgMax": 0, "ArgMin": 0, "TopK": -1}  # And the default axis of each.
_COMPARING = ("Equal", "Greater", "GreaterOrEqual", "Less", "LessOrEqual")
_STEPPING = {"Ceil": 0.0, "Floor": 0.0, "Cast": 0.0, "Round": 0.5}  # And where each steps.
_MOST_SHOWN = 3


@dataclass(frozen=True)
class Tie:
    """Describes a node whose decisions came out differently at near ties."""

    node: NodeProto
    flipped: int
    total: int
    margin: float
    """The widest gap between an operand and its rival, over the flipped decisions."""
    allowed: float
    """How far rounding can close that gap."""
    exact: int = 0
    """How many of the flips chose another of several equal values, where ONNX takes the first."""


def flipped_ties(
    values: ModelValues, observed: Mapping[str, Array], precision: Arithmetic
) -> list[Tie]:
    """Find the first few deciding nodes whose observed result differs only at near ties."""
    ties = []
    for node in values.graph.nodes:
        decider = _decider(node, values)
        result = node.output[-1] if node.output else ""
        if decider is None or result not in observed or result not in values:
            continue
        if observed[result].shape != values[result].shape:
            continue
        step = 0.0 if decider is node else float(np.abs(values[decider.input[1]]).min()) / 2
        flipped = distance(values[result], observed[result]) > step
        if flipped.any() and (tie := _tie(decider, flipped, observed[result], values, precision)):
            ties.append(tie)
        if len(ties) == _MOST_SHOWN:
            break
    return ties


def _decider(node: NodeProto, values: ModelValues) -> NodeProto | None:
    graph = values.graph
    if walk.op(node) == "DequantizeLinear":  # A quantised tensor is seen only after its DQ.
        sources = (graph.nodes[index] for index in graph.producers(node.input[:1]))
        node = next((each for each in sources if walk.op(each) == "QuantizeLinear"), node)
    op = walk.op(node)
    if op not in (*_RANKING, *_COMPARING, *_STEPPING, "QuantizeLinear"):
        return None
    if not all(name in values for name in node.input[:2]):
        return None
    if op == "Cast" and node.output[0] in values and values.dtype(node.output[0]).kind not in "iu":
        return None
    return node if is_float(values.dtype(node.input[0])) else None


def _tie(
    node: NodeProto, flipped: Array, observed: Array, values: ModelValues, precision: Arithmetic
) -> Tie | None:
    op, operand = walk.op(node), values[node.input[0]]
    names = list(node.input[: 2 if op in _COMPARING else 1])
    marks = [declare(name, values.typed(name), values[name].shape) for name in names]
    model = edit.mark(values.graph.model, marks)
    bound = ErrorBound(values.reference, model, values.inputs, precision)
    allowed = np.asarray(sum(bound.allowance(name) for name in names))
    if op in _RANKING:
        axis = walk.attribute(node, "axis", _RANKING[op])
        ours, theirs = values[node.output[-1]], cast(observed, np.int64)
        if ours.ndim < operand.ndim:
            ours, theirs, flipped = (np.expand_dims(x, axis) for x in (ours, theirs, flipped))
        if theirs.min() < 0 or theirs.max() >= operand.shape[axis]:
            return None
        first, second = (np.take_along_axis(operand, at, axis) for at in (ours, theirs))
        margin = distance(first, second)
        allowed = np.asarray(sum(np.take_along_axis(allowed, at, axis) for at in (ours, theirs)))
    elif op in _COMPARING:
        margin = distance(*np.broadcast_arrays(operand, values[node.input[1]]))
    else:
        scale = np.array(1.0)
        if op == "QuantizeLinear":
            scale = values[node.input[1]]
            if scale.size > 1:
                if scale.ndim > 1:
                    return None
                axis = walk.attribute(node, "axis", 1) % operand.ndim
                scale = scale.reshape(-1, *[1] * (operand.ndim - axis - 1))
        position = operand / scale - _STEPPING.get(op, 0.5)
        with np.errstate(invalid="ignore"):  # At inf.
            margin = np.abs((position - np.round(position)) * scale)
    margin, allowed = (np.broadcast_to(x, flipped.shape)[flipped] for x in (margin, allowed))
    widest = int(margin.argmax())
    if not margin[widest] <= allowed[widest]:
        return None  # It follows from an earlier flip, and is no tie itself.
    exact = int((margin == 0).sum()) if op in _RANKING else 0
    return Tie(node, int(flipped.sum()), flipped.size, margin[widest], allowed[widest], exact)
