"""Ask ONNX's own evaluator whether the reference itself is right."""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from typing import Literal

from onnx import NodeProto, ValueInfoProto

from trt_bisect.graph import cut, edit, walk
from trt_bisect.graph.index import Graph
from trt_bisect.judge.causes.undefined import gaps
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.judge.values import ModelValues
from trt_bisect.tensors import Tensors
from trt_bisect.trials.runner import Runner

# Ops whose borders, coordinates or masks runtimes have read in different ways.
_OPEN_TO_READING = (
    *("Attention", "Col2Im", "DFT", "DeformConv", "GridSample", "MaxUnpool", "Resize"),
    *("RoiAlign", "RotaryEmbedding", "STFT"),
)
_POOLS = ("AveragePool", "LpPool", "MaxPool")
_PLAIN_POOL = {"ceil_mode": 0, "auto_pad": b"NOTSET"}
# The evaluator ignores some of their attributes, or runs them as a later opset has them.
_MISREAD = ("BatchNormalization", "GRU", "LRN", "LSTM", "RNN", "If", "Loop", "Scan")
_MISREAD_BEFORE_13, _OLDEST_OPSET = ("Hardmax", "LogSoftmax", "Softmax"), 11
# It runs some ops in Python loops. Where all else agrees, that is not worth a long wait.
_SECONDS_FOR_AN_OP = 3.0


class SecondOpinion(Reference):
    """Runs models on ONNX's evaluator, to check the reference."""

    def __init__(self, runner: Runner, spells: Collection[str] = ()) -> None:
        super().__init__(runner, spells=spells)
        self._gave_up_on: set[str] = set()

    def on_wrong(
        self, bound: ErrorBound, actual: Tensors, wrong: Sequence[str]
    ) -> Literal["expected", "actual", "neither"] | None:
        """Say whose result the evaluator gives for the wrong outputs.

        Gives None if it cannot say, or if it has stood in for the reference and so gave the
        expected result itself.
        """
        if bound.reference.stand_in_reason:
            return None
        try:
            second = self.run(bound.model, bound.inputs)
            if bound.agrees({name: second[name] for name in wrong}):
                return "expected"
            return "actual" if bound.close_to(second, actual, wrong) else "neither"
        except (ReferenceFailed, KeyError):
            return None

    def disputed(self, bound: ErrorBound, values: ModelValues | None = None) -> NodeProto | None:
        """Find a node for which the two references give other results, from the same operands."""
        graph, by_op = values.graph if values else Graph(bound.model), defaultdict(list)
        for index in _worth_asking(graph, bound.reference.runner.capabilities.is_function):
            if graph.op(index) not in self._gave_up_on:
                by_op[graph.op(index)].append(index)
        found: list[int] = []
        for op, nodes in by_op.items():
            try:
                values = values or ModelValues(bound.reference, graph, bound.inputs)
                found += self._differing(values, nodes, bound)
            except ReferenceFailed:
                self._gave_up_on.add(op)
        return graph.nodes[min(found)] if found else None

    def _differing(self, values: ModelValues, nodes: list[int], whole: ErrorBound) -> list[int]:
        graph = values.graph
        nodes = [i for i in nodes if all(n in values for n in (*graph.reads[i], *graph.writes[i]))]
        if not (nodes := [i for i in nodes if not any(gaps(graph.nodes[i], values))]):
            return []
        computed = (n for i in nodes for n in graph.reads[i] if n not in graph.weights)
        results = [ValueInfoProto(name=name) for index in nodes for name in graph.writes[index]]
        operands = {name: values.typed(name) for name in computed}
        model, feeds = edit.pin(cut.extract(graph, nodes, [], results), operands)
        for value in model.graph.output:
            value.CopyFrom(cut.declare(value.name, values.typed(value.name), None))
        with self.runner.time_limit(_SECONDS_FOR_AN_OP):
            second = self.run(model, feeds)
        differences = ErrorBound(whole.reference, model, feeds, whole.precision).measure(second)
        return graph.producers(name for name, each in differences.items() if each.is_wrong)


def _worth_asking(graph: Graph, is_function: bool) -> Iterator[int]:
    """Yield the nodes on which the evaluator's opinion is worth having.

    A function of the user's may go wrong at any node.
    """
    if (opset := walk.opset(graph.model)) < _OLDEST_OPSET:
        return
    misread = (*_MISREAD, *(_MISREAD_BEFORE_13 if opset < 13 else ()))
    for index in graph.in_use():
        node, op = graph.nodes[index], graph.op(index)
        is_odd_pool = op in _POOLS and (
            any(walk.attribute(node, name, usual) != usual for name, usual in _PLAIN_POOL.items())
            or max(walk.attribute(node, "dilations", [1])) > 1
        )
        if op in _OPEN_TO_READING or is_odd_pool or (is_function and op not in misread):
            yield index
