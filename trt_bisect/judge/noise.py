"""Rewrite a model so that it perturbs each operand and result as rounding might.

Running it several times shows how far each element can move. That follows cancellation,
long sums and near ties through the real computation, which no fixed tolerance can.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, helper, inliner, numpy_helper

from trt_bisect.backends.base import Precision
from trt_bisect.graph import edit, types, walk
from trt_bisect.graph.cut import declare
from trt_bisect.graph.index import Graph, reachable
from trt_bisect.judge import rounding
from trt_bisect.judge.rounding import Slack
from trt_bisect.tensors import Array, Tensors

# The strength at which the noise has the same spread as rounding to nearest.
REALISTIC = 0.6
# The mean loss from truncation, as a part of Slack.truncation.
REALISTIC_TRUNCATION = 0.72
# From this operand on, a float decides a shape, an index or a mask. If it comes from shapes and
# constants alone it is meant to be exact, and noise on it would break the model.
_SHAPING = {"Ceil": 0, "Equal": 0, "Floor": 0, "OneHot": 0, "Range": 0, "Resize": 1, "Upsample": 1}


class NoisyModel:
    def __init__(
        self, model: ModelProto, inputs: Mapping[str, Array], precision: Precision
    ) -> None:
        if model.functions:
            model = inliner.inline_local_functions(model)
        self._known = types.infer(model, inputs)
        self._precision = precision
        self._prefix = edit.unused_prefix(model, "noise")
        self._count = 0
        self._steady = _steady_tensors(Graph(model), self._known)
        self._constants: dict[float, str] = {}
        self.is_smooth = not any(rounding.can_jump(n, self._known) for n in walk.every_node(model))
        noisy = edit.widen(model)
        self._rewrite(noisy.graph)
        self.is_exact = not self._count
        if not any(each.domain in walk.STANDARD_DOMAINS for each in noisy.opset_import):
            noisy.opset_import.append(helper.make_opsetid("", 13))
        for value, name in self._constants.items():
            noisy.graph.initializer.append(numpy_helper.from_array(_scalar(value), name))
        noisy.graph.input.extend(declare(n, x, ()) for n, x in self.controls(0, 0, 0).items())
        self.graph = Graph(noisy)

    def controls(self, draw: int, strength: float, truncation: float) -> Tensors:
        """The extra inputs for one run. Each draw gives other noise."""
        return {
            self._prefix + "phase": _scalar(1 + draw * 0.618),
            self._prefix + "strength": _scalar(strength),
            self._prefix + "truncation": _scalar(truncation),
        }

    def _rewrite(self, graph: GraphProto) -> None:
        nodes: list[NodeProto] = []
        carried: dict[str, Slack] = {}
        for node in graph.node:
            for body in walk.bodies(node):
                self._rewrite(body)
            if not self._steady.isdisjoint(node.output):
                nodes.append(node)
                continue
            operands = [
                rounding.operand_slack(node, slot, self._known, self._precision)
                for slot in range(len(node.input))
            ]
            results = [
                rounding.result_slack(node, name, self._known, self._precision)
                for name in node.output
            ]
            for slot, (name, slack) in enumerate(zip(list(node.input), operands, strict=True)):
                if slack and not _covers(carried.get(name), slack):
                    node.input[slot] = self._fresh()
                    self._perturb(nodes, name, node.input[slot], slack, self._known[name])
            nodes.append(node)
            for slot, (name, slack) in enumerate(zip(list(node.output), results, strict=True)):
                if slack:
                    node.output[slot] = self._fresh()
                    self._perturb(nodes, node.output[slot], name, slack, self._known[name])
                    carried[name] = slack
        del graph.node[:]
        graph.node.extend(nodes)

    def _perturb(
        self, nodes: list[NodeProto], source: str, result: str, slack: Slack, kind: types.TensorType
    ) -> None:
        """Append nodes for `result = source * (1 + relative * n) + absolute * n`."""
        double = kind.element == TensorProto.DOUBLE

        def emit(op_type: str, *operands: str, **attributes: Any) -> str:
            name = self._fresh()
            nodes.append(helper.make_node(op_type, operands, [name], name, **attributes))
            return name

        def scaled(value: float, control: str = "strength") -> str:
            return emit("Mul", self._constant(value), self._prefix + control)

        def typed(name: str) -> str:
            return emit("Cast", name, to=TensorProto.DOUBLE) if double else name

        # The seed makes runs repeatable. The phase varies them even in a new session.
        angle = emit(
            "RandomUniformLike", source, high=1e3, seed=float(self._count), dtype=TensorProto.FLOAT
        )
        noise = emit("Sin", emit("Mul", angle, self._prefix + "phase"))
        spread, centre = scaled(slack.relative), self._constant(1)
        if slack.subnormal and not double:
            # Near step / |x|, but below 1, and falling away where x would become 0: that is a
            # loss of range, to be reported, and not rounding.
            step, size = scaled(slack.subnormal), emit("Abs", source)
            damped = emit("Add", size, emit("Div", self._constant(2 * slack.subnormal**2), size))
            spread = emit("Add", spread, emit("Div", step, damped))
        if slack.truncation:
            centre = emit("Add", centre, scaled(slack.truncation, "truncation"))
        moved = emit("Mul", source, typed(emit("Add", emit("Mul", noise, spread), centre)))
        if slack.absolute:
            emit("Add", moved, typed(emit("Mul", noise, scaled(slack.absolute))))
        nodes[-1].output[0] = result

    def _constant(self, value: float) -> str:
        return self._constants.setdefault(value, f"{self._prefix}{value!r}c")

    def _fresh(self) -> str:
        self._count += 1
        return f"{self._prefix}{self._count}"


def _covers(carried: Slack | None, wanted: Slack) -> bool:
    """Whether the noise that the producer added stands for the consumer's too."""
    return carried is not None and carried.relative >= wanted.relative and not wanted.truncation


def _steady_tensors(graph: Graph, known: Mapping[str, types.TensorType]) -> set[str]:
    """Tensors in arithmetic on shapes and constants that ends in a size, index or mask."""
    free = graph.data_free(shapes=True)
    ends = []
    for index, node in enumerate(graph.nodes):
        first = _SHAPING.get(graph.op(index))
        result = known.get(node.output[0]) if node.output else None
        if graph.op(index) == "Cast" and result and result.dtype.kind in "iub":
            first = 0
        if first is not None:
            ends += [name for name in (*node.input[first:], *node.output) if name in free]
    nodes = reachable(
        graph.producers(ends), lambda i: graph.producers(free.intersection(graph.reads[i]))
    )
    return {name for index in nodes for name in graph.writes[index]}


def _scalar(value: float) -> Array:
    return np.array(value, np.float32)
