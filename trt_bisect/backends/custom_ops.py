"""Run a model in stretches, with the user's NumPy functions for the nodes between them."""

import inspect
import itertools
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any, TypeAlias

import numpy as np
from onnx import ModelProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from trt_bisect.backends.base import Job, Run, RuntimeFailure
from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph, cut, edit, walk
from trt_bisect.loading.arrays import as_array
from trt_bisect.portable.stopwatch import Stopwatch
from trt_bisect.tensors import Array, Tensors, cast, is_float

Functions: TypeAlias = Mapping[str, Callable[..., Any]]

# TensorRT's parser reads these to find a plugin, which itself never sees them.
_FOR_THE_PARSER = ("plugin_version", "plugin_namespace")


def checked(functions: object) -> Functions:
    if not isinstance(functions, Mapping) or not all(
        isinstance(name, str) and callable(each) for name, each in functions.items()
    ):
        raise BisectError("custom_ops is a dict of functions by op type: {'MyPlugin': function}.")
    return dict(functions)


def function_for(functions: Functions, node: NodeProto) -> Callable[..., Any] | None:
    return functions.get(walk.op(node)) or functions.get(node.op_type)


def with_functions(job: Job, functions: Functions, build: Callable[[Job], Run]) -> Run | None:
    """Give the function that runs a job's model. None if its main graph has none of those ops."""
    model = ModelProto.FromString(job.model)
    if not any(function_for(functions, node) for node in walk.every_node(model)):
        return None
    graph = Graph(edit.inline_functions(model) if model.functions else model)
    if not any(function_for(functions, node) for node in graph.nodes):
        return None
    stretches = _Stretches(graph, job, functions, build)
    return lambda sample, timed: timed(lambda: stretches.run(sample))


class _Stretches:
    def __init__(
        self, graph: Graph, job: Job, functions: Functions, build: Callable[[Job], Run]
    ) -> None:
        self._graph, self._job, self._build = graph, job, build
        by_function = itertools.groupby(
            range(len(graph.nodes)), lambda index: function_for(functions, graph.nodes[index])
        )
        self._steps = [(function, list(nodes)) for function, nodes in by_function]
        self._built: dict[object, Run] = {}

    def run(self, sample: Tensors) -> Tensors:
        graph, values = self._graph, dict(sample)
        for function, nodes in self._steps:
            if function is None:
                values |= self._on_runtime(nodes, values)
                continue
            for node in (graph.nodes[index] for index in nodes):
                operands = [self._value(name, values) if name else None for name in node.input]
                values |= _call(function, node, operands)
        return {
            n: self._value(n, values) for n in graph.outputs if n in values or n in graph.weights
        }

    def _on_runtime(self, nodes: list[int], values: Tensors) -> Tensors:
        """Run a stretch. It is built at its first run, when the types of its inputs are known."""
        graph = self._graph
        if not (leaving := cut.leaving(graph, nodes)):
            return {}
        feeds = {name: self._value(name, values) for name in cut.entering(graph, nodes)}
        if (key := (nodes[0], *((x.dtype, x.ndim) for x in feeds.values()))) not in self._built:
            inputs = [cut.declare(name, x, [None] * x.ndim) for name, x in feeds.items()]
            model = cut.extract(graph, nodes, inputs, [ValueInfoProto(name=n) for n in leaving])
            self._built[key] = self._build(replace(self._job, model=model.SerializeToString()))
        return self._built[key](feeds, Stopwatch(enabled=False))

    def _value(self, name: str, values: Tensors) -> Array:
        if name in values:
            return values[name]
        if name not in self._graph.weights:
            raise RuntimeFailure(f"'{name}' is no tensor, so it cannot pass one of custom_ops.")
        weight = TensorProto()
        weight.CopyFrom(self._graph.weights[name])  # Reading an external weight fills it in.
        return numpy_helper.to_array(weight, self._job.folder or "")


def _call(function: Callable[..., Any], node: NodeProto, operands: list[Array | None]) -> Tensors:
    name, attributes = f"custom_ops['{node.op_type}']", _attributes(function, node)
    try:
        given = function(*(x if x is None else x.copy() for x in operands), **attributes)
    except Exception as error:
        raise RuntimeFailure(f"{name} raised {error!r}") from None
    results = given if isinstance(given, tuple | list) else [given]
    if len(results) < len(node.output) or any(each is None for each in results):
        raise BisectError(
            f"{name} must return an array for each of the {len(node.output)} outputs of "
            f"'{node.name}'. Return a tuple for several."
        )
    # NumPy makes FP64 at the least excuse, which the nodes that follow would refuse.
    floats = (x.dtype for x in operands if x is not None and is_float(x.dtype))
    dtype = next(floats, np.dtype(np.float32))
    arrays = (as_array(each, f"What {name} returned") for each in results)
    typed = (cast(x, dtype) if is_float(x.dtype) else x for x in arrays)
    return dict(zip(node.output, typed, strict=False))


def _attributes(function: Callable[..., Any], node: NodeProto) -> dict[str, Any]:
    found = {each.name: _plain(helper.get_attribute_value(each)) for each in node.attribute}
    for name in found.keys() & _FOR_THE_PARSER:
        try:
            inspect.signature(function).bind_partial(**{name: None})
        except (TypeError, ValueError):
            del found[name]
    return found


def _plain(value: Any) -> Any:
    if isinstance(value, list):
        return list(map(_plain, value))
    if isinstance(value, TensorProto):
        return numpy_helper.to_array(value).copy()
    return value.decode(errors="surrogateescape") if isinstance(value, bytes) else value
