"""Declare the sizes that a profile fixes, and resolve the sizes and Ifs that follow from them.

Exporters write an If wherever the traced code asked for a size, such as in each squeeze. A builder
must then take both branches, though the profile allows only one.
"""

import bisect
import math
from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, defs, helper, numpy_helper
from onnx.reference import ReferenceEvaluator

from trt_bisect.graph import cut, edit, external, inline, proved, rewire, types, walk
from trt_bisect.graph.index import RANDOM_OPS, SHAPE_OPS, Graph
from trt_bisect.graph.types import TensorType
from trt_bisect.tensors import Array

Dims: TypeAlias = tuple[int | None, ...]

# Sizes, pads and axes are no longer than this. A larger tensor is a weight, and stays as it is.
_LARGEST_FOLDED = 64
_UNKNOWN = -1
_DEEPEST = 4  # Each If that is opened doubles the work.
_PICKING = ("Gather", "Slice")


@dataclass(frozen=True)
class Settling:
    """Says what holds for every input that a profile admits."""

    sizes: Mapping[str, Dims] = field(default_factory=dict)
    """For each input with a dynamic dimension that the profile fixes, None for those that vary."""
    values: Mapping[str, tuple[int, ...]] = field(default_factory=dict)
    """For each integer input whose values it fixes."""
    branches: Mapping[str, str] = field(default_factory=dict)
    """For each If with a branch that cannot run at those sizes, the other one."""


def settled(model: ModelProto, settling: Settling) -> ModelProto:
    """Give a model that is the same within the profile, and computes no size that it fixes."""
    result = edit.copy(model)
    given: dict[str, Array] = {}
    for value in result.graph.input:
        tensor = value.type.tensor_type
        for dim, size in zip(tensor.shape.dim, settling.sizes.get(value.name, ()), strict=False):
            if size is not None:
                dim.dim_value = size
        if value.name in settling.values:
            dtype = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
            shape = [dim.dim_value for dim in tensor.shape.dim]
            given[value.name] = np.array(settling.values[value.name], dtype).reshape(shape)
    for name, branch in settling.branches.items():
        inline.inline_branch(name, branch, result, keep_names=True)
    # Each folded size may let ONNX infer another.
    while _Round(result).fold(result.graph, [""], given):
        pass
    for graph in reversed(walk.nested_graphs(result.graph)):
        rewire.drop_unused(graph)
        del graph.value_info[:]
    return result


def cannot_run(model: ModelProto, depth: int = _DEEPEST) -> bool:
    """Say whether inference proves that, at every input, some node refuses the shapes it gets.

    A body need not run, so an If counts only if neither branch can, and a Loop never does.
    """
    proved.drop_unenforced(model := edit.copy(model))
    graph = Graph(model)
    needed = sorted(graph.in_use())

    def is_contradictory(count: int) -> bool:
        nodes = cut.extract(graph, needed[: count + 1], list(graph.inputs.values()), [])
        return types.is_contradictory(nodes)

    count = bisect.bisect_left(range(len(needed)), True, key=is_contradictory)
    if count == len(needed):
        return False
    if not walk.holds_nodes(model, node := graph.nodes[needed[count]]):
        return True
    forced = (Settling(branches={node.name: x}) for x in ("then_branch", "else_branch"))
    is_open = walk.op(node) == "If" and depth > 0
    return is_open and all(cannot_run(settled(model, each), depth - 1) for each in forced)


def fixed_sizes(
    node: NodeProto,
    writer: Callable[[str], NodeProto | None],
    dims: Callable[[str], Dims | None],
    value: Callable[[str], Array | None],
    opset: int,
) -> Array | None:
    """Give the result of a node that reads a shape, or picks from one, if those sizes are fixed."""
    is_pick = walk.op(node) in _PICKING
    reader = writer(node.input[0]) if is_pick else node
    if not reader or walk.op(reader) not in SHAPE_OPS or (known := dims(reader.input[0])) is None:
        return None
    sizes = np.array([_UNKNOWN if size is None else size for size in known], np.int64)
    if walk.op(reader) == "Size":
        return None if is_pick or _UNKNOWN in sizes else np.array(sizes.prod())
    sizes = sizes[walk.attribute(reader, "start") : walk.attribute(reader, "end")]
    if is_pick:
        operands = {name: value(name) for name in walk.reads(node)} | {node.input[0]: sizes}
        if not (picked := _evaluated(node, operands, opset)):
            return None
        sizes = picked[0]
    return None if (sizes == _UNKNOWN).any() else sizes


class _Round:
    """Folds, in place, all that one inference of the model's shapes allows."""

    def __init__(self, model: ModelProto) -> None:
        self._model, self._opset, self._types = model, walk.opset(model), proved.infer(model)

    def fold(self, graph: GraphProto, scopes: Sequence[str], outer: Mapping[str, Array]) -> bool:
        """Fold a graph and its bodies, and say whether anything changed."""
        own = walk.local_names(graph) if scopes[-1] else ()
        small = (x for x in graph.initializer if math.prod(x.dims) <= _LARGEST_FOLDED)
        stored = {x.name: numpy_helper.to_array(x) for x in small if not external.is_external(x)}
        values = ChainMap(stored, {name: x for name, x in outer.items() if name not in own})
        writers = {name: node for node in graph.node for name in node.output}
        decided, has_changed = [], False

        def kind(name: str) -> TensorType:
            found = (self._types.get(scope + name) for scope in reversed(scopes))
            return next(filter(None, found), TensorType(0, None))

        for position, node in enumerate(graph.node):
            if walk.op(node) == "If" and (branch := inline.body_run(node, values)):
                decided.append((node, branch))
                continue
            for number, body in enumerate(walk.bodies(node)):
                inner = proved.scope(scopes[-1], position, number)
                has_changed |= self.fold(body, [*scopes, inner], values)
            sizes = fixed_sizes(node, writers.get, lambda x: kind(x).dims, values.get, self._opset)
            if (value := self._computed(node, values, kind) if sizes is None else sizes) is None:
                continue
            values[node.output[0]] = value
            if walk.op(node) != "Constant":
                tensor, has_changed = numpy_helper.from_array(value), True
                node.CopyFrom(
                    helper.make_node("Constant", [], node.output, node.name, value=tensor)
                )
        for results, branch in [(list(node.output), branch) for node, branch in decided]:
            holder = next(node for node in graph.node if node.output == results)
            inline.splice_branch(self._model, graph, holder, branch, keep_names=True)
        return has_changed or bool(decided)

    def _computed(
        self, node: NodeProto, values: Mapping[str, Array], kind: Callable[[str], TensorType]
    ) -> Array | None:
        """Compute the one small result of a node whose operands are known."""
        op = walk.op(node)
        # Q/DQ nodes on weights are how a model asks for INT8, so they must stay.
        is_kept = op in (*RANDOM_OPS, "Dropout") or op.lower().endswith("quantizelinear")
        if is_kept or len(node.output) != 1 or any(walk.bodies(node)) or not defs.has(op):
            return None
        result = kind(node.output[0])
        if result.size is None or result.size > _LARGEST_FOLDED:
            return None
        found = _evaluated(node, {name: values.get(name) for name in walk.reads(node)}, self._opset)
        return found[0].astype(result.dtype) if found else None


def _evaluated(node: NodeProto, operands: Mapping[str, Array | None], opset: int) -> list[Array]:
    """Run a node on ONNX's evaluator. Gives nothing if an operand is unknown or it fails."""
    if any(each is None for each in operands.values()):
        return []
    try:
        with np.errstate(all="raise"):
            results = ReferenceEvaluator(node, opsets={node.domain: opset}).run(
                None, dict(operands)
            )
    except Exception:  # It raises all kinds, as for an index out of range in an untaken branch.
        return []
    return list(map(np.asarray, results))
