"""Make the reference round as a narrow type does, once for each tensor.

It is a guide to what a target will give, which may fuse nodes or keep sums in another type.
The rounding is FP32 arithmetic, since a runtime may drop a pair of Casts.
"""

from collections.abc import Container, Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import Graph, edit, walk
from trt_bisect.graph.types import TensorType
from trt_bisect.judge import int8
from trt_bisect.judge.error_bound import rounding
from trt_bisect.tensors import FP16_SMALLEST_NORMAL, Array

FIRST_OPSET = 9  # The first with Where.
# Multiplying by this and subtracting twice leaves the type's own bits (Veltkamp's splitting).
_SPLITTER = {"fp16": 2.0**13 + 1, "bf16": 2.0**16 + 1}
_FP16_ROUNDS_TO_INF = 65520.0
# Up to here, the next sample may have values twice as large.
ROOMY, _MASK = 2.0**15, 65000.0
# Its last place in FP32 is that of FP16's subnormals.
_SUBNORMAL_SHIFT = 0.75
_TOO_LARGE_TO_SPLIT = 1e33
_WHOLE_SHIFT = 1.5 * 2**23  # Its last place is 1.


def narrow_format(kind: TensorType | None, precision: Arithmetic) -> str | None:
    """Give "fp16" or "bf16", if the target may hold a tensor of this type so."""
    form = kind and rounding.held_as(kind.element, precision)
    return {"fp16": "fp16", "bf16": "bf16", "fp16+bf16": "bf16"}.get(form or "")


def emulated(
    model: ModelProto,
    known: Mapping[str, TensorType],
    precision: Arithmetic,
    wide: Container[str],
    scales: int8.Scales | None = None,
    *,
    wants_headroom: bool = False,
) -> ModelProto:
    """Make a widened model that rounds each tensor as the target may, in bodies too.

    The `wide` nodes are exempt from a builder flag, not from their types. With `wants_headroom`,
    FP16 overflows at half its range.
    """
    result = edit.widen(model)
    writer = _Writer(result, wants_headroom=wants_headroom)
    steps, narrow_writes = _int8_tensors(Graph(model), known, scales, wide) if scales else ({}, ())

    def rewrite(graph: GraphProto, outer: Mapping[str, str]) -> None:
        given = (name for name in walk.given_names(graph) if narrow_format(known.get(name), "fp32"))
        rounded, nodes = {**outer, **{name: name for name in given}}, list[NodeProto]()
        for node in graph.node:
            for body in walk.bodies(node):
                rewrite(body, rounded)
            writer.nodes = nodes
            flag = "fp32" if node.name in wide else precision
            for slot, name in enumerate(node.input):
                if form := narrow_format(known.get(name), flag):
                    if name not in rounded:
                        rounded[name] = writer.round(name, form)
                    node.input[slot] = rounded[name]
                if name in steps and (node.name not in wide or name in narrow_writes):
                    node.input[slot] = writer.quantise(node.input[slot], steps[name])
            nodes.append(node)
            is_exact = rounding.is_exact(node) or not stored.keys().isdisjoint(node.output)
            flag = "fp32" if walk.op(node) == "Constant" else flag  # A weight by another name.
            for slot, name in enumerate(node.output):
                if form := narrow_format(known.get(name), flag):
                    rounded[name] = name
                    if not is_exact:
                        node.output[slot] = writer.fresh()
                        writer.round(node.output[slot], form)
                        nodes[-1].output[0] = name
        del graph.node[:]
        graph.node.extend(nodes)

    # The weights in files, which the widened model casts as it runs, are rounded already.
    stored = {x.name: x.name for x in model.graph.initializer if x.data_type in edit.NARROW_FLOATS}
    rewrite(result.graph, stored)
    return result


def _int8_tensors(
    graph: Graph, known: Mapping[str, TensorType], scales: int8.Scales, wide: Container[str]
) -> tuple[dict[str, Array], Container[str]]:
    """Give the scales of the tensors that may be stored as INT8, and which are written so."""
    inner = int8.fused(graph, wide)
    stored = (n for n in scales if n not in inner and narrow_format(known.get(n), "fp16"))
    steps = int8.weight_scales(graph, scales) | {n: np.array(scales[n], "f4") for n in stored}
    writers = (x for x in graph.nodes if x.name not in wide and x.op_type != "Constant")
    return steps, {name for node in writers for name in node.output}


class _Writer:
    def __init__(self, model: ModelProto, *, wants_headroom: bool) -> None:
        self._wants_headroom = wants_headroom
        self.nodes: list[NodeProto] = []
        self._graph, self._prefix = model.graph, edit.unused_prefix(model, "rounded")
        self._count, self._constants = 0, dict[float, str]()

    def fresh(self) -> str:
        self._count += 1
        return f"{self._prefix}{self._count}"

    def round(self, x: str, form: str) -> str:
        emit = self._emit
        size, scaled = emit("Abs", x), emit("Mul", x, _SPLITTER[form])
        short = emit("Sub", scaled, emit("Sub", scaled, x))
        if form == "bf16":
            return emit("Where", emit("Less", size, _TOO_LARGE_TO_SPLIT), short, x)
        tiny = emit("Sub", emit("Add", x, _SUBNORMAL_SHIFT), _SUBNORMAL_SHIFT)
        finite = emit("Where", emit("Less", size, FP16_SMALLEST_NORMAL), tiny, short)
        fits = emit("Less", size, _FP16_ROUNDS_TO_INF)
        if self._wants_headroom:  # A mask lies at the very end of the range, and does not grow.
            fits = emit(
                "And", fits, emit("Or", emit("Less", size, ROOMY), emit("Greater", size, _MASK))
            )
        return emit("Where", fits, finite, emit("Mul", x, np.inf))

    def quantise(self, x: str, scale: Array) -> str:
        emit, levels = self._emit, float(int8.LEVELS)
        self._graph.initializer.append(numpy_helper.from_array(scale, step := self.fresh()))
        steps = emit("Max", emit("Min", emit("Div", x, step), levels), -levels)
        return emit("Mul", emit("Sub", emit("Add", steps, _WHOLE_SHIFT), _WHOLE_SHIFT), step)

    def _emit(self, op: str, *operands: Any) -> str:
        names = [each if isinstance(each, str) else self._constant(each) for each in operands]
        self.nodes.append(helper.make_node(op, names, [name := self.fresh()], name))
        return name

    def _constant(self, value: float) -> str:
        if value not in self._constants:
            self._constants[value] = name = self.fresh()
            self._graph.initializer.append(numpy_helper.from_array(np.array(value, "f4"), name))
        return self._constants[value]
