"""ONNX Runtime as the reference, with ONNX's evaluator standing in for the nodes that it refuses.

The evaluator is slow, and misreads some ops of older opsets, so it gets no other node.
"""

import contextlib
import re
import sys
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from onnx import ModelProto, NodeProto, ValueInfoProto, checker, defs, numpy_helper, shape_inference

from trt_bisect.backends.base import STOOD_IN, Job, Run, RuntimeFailure
from trt_bisect.backends.onnx_runtime import OnnxRuntime
from trt_bisect.graph import Graph, cut, edit, walk
from trt_bisect.tensors import Array, Tensors

_Step: TypeAlias = Callable[[dict[str, Any]], list[Any]]

_RECURRENT = ("GRU", "LSTM", "RNN")
# ONNX Runtime cannot hand these to NumPy.
_OPAQUE = re.compile(r"float[48]|int[24]\b|bfloat16")


@dataclass(frozen=True)
class WithStandIn(OnnxRuntime):
    def _maps_weights(self) -> bool:
        return True

    def _build_plain(self, job: Job) -> Run:
        try:
            return super()._build_plain(job)
        except RuntimeFailure as refusal:
            model = ModelProto.FromString(job.as_given())
            if not _is_valid(model, str(refusal)):
                raise
            print(STOOD_IN + " ".join(str(refusal).split()), file=sys.stderr, flush=True)
        nodes = _NodeByNode(Graph(model), job.folder or "", self)
        return lambda sample, timed: timed(lambda: nodes.run(sample))


def _is_valid(model: ModelProto, refusal: str) -> bool:
    """The evaluator checks nothing, and has no plugins either."""
    context = checker.C.CheckerContext()
    context.ir_version = model.ir_version
    context.opset_imports = {each.domain: each.version for each in model.opset_import}
    functions = {each.name for each in model.functions}
    try:
        for node in walk.every_node(model):
            if not defs.has(node.op_type, node.domain):
                if node.op_type in refusal and node.op_type not in functions:
                    return False
            elif not any(walk.bodies(node)) and not any(x.ref_attr_name for x in node.attribute):
                checker.check_node(node, context)
        shape_inference.infer_shapes(model, check_type=True, strict_mode=True)
    except (checker.ValidationError, shape_inference.InferenceError, ValueError):
        return False
    return True


class _NodeByNode:
    def __init__(self, graph: Graph, folder: str, runtime: OnnxRuntime) -> None:
        self._graph, self._runtime = graph, runtime
        self._weights = {n: numpy_helper.to_array(x, folder) for n, x in graph.weights.items()}
        self._steps: dict[bytes, _Step] = {}

    def run(self, sample: Tensors) -> Tensors:
        graph, values = self._graph, dict[str, Any](self._weights | sample)
        readers = Counter(name for names in (*graph.reads, graph.outputs) for name in names)
        for index, reads in enumerate(graph.reads):
            model, feeds = self._alone(index, values)
            if (key := model.SerializeToString()) not in self._steps:
                self._steps[key] = self._step(model)
            values.update(zip(graph.writes[index], self._steps[key](feeds), strict=False))
            readers.subtract(reads)
            for name in (each for each in reads if not readers[each]):
                del values[name]
        return {n: np.asarray(values[n]) for n in graph.outputs if not isinstance(values[n], list)}

    def _alone(self, index: int, values: dict[str, Any]) -> tuple[ModelProto, dict[str, Any]]:
        """A model of one node. It has no names or sizes of its own, so nodes alike share a step."""
        model, reads = cut.extract(self._graph, [index], [], []), self._graph.reads[index]
        node, renames = model.graph.node[0], {name: f"in/{n}" for n, name in enumerate(reads)}
        walk.rename_reads(node, renames)
        node.name, node.output[:] = "", [x and f"out/{n}" for n, x in enumerate(node.output)]
        feeds = {new: values[old] for old, new in renames.items()}
        del model.graph.initializer[:]
        model.graph.input.extend(_declared(name, value) for name, value in feeds.items())
        model.graph.output.extend(ValueInfoProto(name=name) for name in walk.writes(node))
        return model, feeds

    def _step(self, model: ModelProto) -> _Step:
        node, refusals = model.graph.node[0], []
        if walk.op(node) in _RECURRENT and walk.attribute(node, "layout"):
            return self._batch_first(model)
        is_misread = any(map(_is_misread, walk.every_node(model)))
        # ONNX Runtime may load a body and then fail to run it, so that is a last resort.
        older = [_at_oldest_opset(model)] if is_misread or not any(walk.bodies(node)) else []
        for each in (model, *older):
            try:
                session = self._runtime._session(Job(each.SerializeToString(), [], []), threads=1)
            except Exception as error:  # Its errors share no base class.
                refusals.append(str(error))
                continue
            ends = (*session.get_inputs(), *session.get_outputs())
            if not any(_OPAQUE.search(end.type) for end in ends):
                return lambda feeds: session.run(None, feeds)
        if is_misread:
            raise RuntimeFailure("".join(refusals[:1]))
        return lambda feeds: _evaluate(model, feeds, "".join(refusals[:1]))

    def _batch_first(self, model: ModelProto) -> _Step:
        """Swap the axes around a node with the usual layout."""
        node = model.graph.node[0]
        next(each for each in node.attribute if each.name == "layout").i = 0
        step, swapped = self._step(model), {node.input[0], *node.input[5:7]}

        def run(feeds: dict[str, Any]) -> list[Any]:
            results = step({n: x.swapaxes(0, 1) if n in swapped else x for n, x in feeds.items()})
            return [np.moveaxis(each, -2, 0) for each in results]

        return run


def _evaluate(model: ModelProto, feeds: dict[str, Any], refusal: str) -> list[Any]:
    from onnx.reference import ReferenceEvaluator

    try:
        with np.errstate(all="ignore"):
            results = ReferenceEvaluator(model).run(None, feeds)
    except Exception as error:  # It raises anything.
        raise RuntimeFailure(refusal or repr(error)) from None
    return [each if isinstance(each, list) else np.asarray(each) for each in results]


def _declared(name: str, value: Array | list[Array]) -> ValueInfoProto:
    if isinstance(value, np.ndarray):
        return cut.declare(name, value, [None] * value.ndim)
    return ValueInfoProto(name=name)


def _at_oldest_opset(model: ModelProto) -> ModelProto:
    """A new opset changes few ops, so ONNX Runtime may well know this one."""
    older = edit.copy(model)
    nodes = [node for node in walk.every_node(model) if node.domain in walk.STANDARD_DOMAINS]
    imports = [*older.opset_import, *(x for each in older.functions for x in each.opset_import)]
    with contextlib.suppress(defs.SchemaError, ValueError):
        oldest = max(defs.get_schema(x.op_type, walk.opset(model)).since_version for x in nodes)
        for each in (each for each in imports if each.domain in walk.STANDARD_DOMAINS):
            each.version = oldest
    return older


def _is_misread(node: NodeProto) -> bool:
    """The evaluator ignores a recurrent op's attributes, and stacks a Loop's turns wrongly."""
    has_scan_outputs = walk.op(node) == "Loop" and len(node.output) > len(node.input) - 2
    return has_scan_outputs or walk.op(node) in _RECURRENT
