"""Change a user's model to avoid a fault. Its inputs and outputs stay as they are."""

from collections.abc import Collection, Mapping

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, TensorProto, defs, helper, numpy_helper

from trt_bisect.graph import edit, rewire, walk
from trt_bisect.graph.index import Graph
from trt_bisect.graph.types import TensorType
from trt_bisect.tensors import Array


def fold(model: ModelProto, values: Mapping[str, Array]) -> ModelProto:
    """Make these tensors weights, and drop the nodes and weights that only they needed."""
    result = edit.copy(model)
    for name, value in values.items():
        rewire.freeze(name, value, result)
    drop_unused(result)
    return result


def drop_unused(model: ModelProto) -> None:
    """In place."""
    for body in reversed(walk.nested_graphs(model.graph)[1:]):
        rewire.drop_unused(body)
    _keep_annotations(model, rewire.drop_unused(model.graph))


def in_fp32(
    model: ModelProto,
    names: Collection[str],
    known: Mapping[str, TensorType],
    weights: Mapping[str, Array] | None = None,
) -> ModelProto:
    """Compute these nodes in FP32, with Cast nodes only where values enter and leave them.

    They may lie in bodies. Naming an If, a Loop or a Scan widens what passes in and out of its
    bodies, and none of their nodes. `weights` are wider values for some operands.
    """
    result = edit.copy(model)
    _Widener(result, names, known, weights or {}).rewrite(result.graph, {}, has_wide_ends=False)
    drop_unused(result)
    return result


class _Widener:
    def __init__(
        self,
        model: ModelProto,
        names: Collection[str],
        known: Mapping[str, TensorType],
        weights: Mapping[str, Array],
    ) -> None:
        self._names, self._known, self._weights = names, known, weights
        self._narrow = {name for name, kind in known.items() if kind.element in edit.NARROW_FLOATS}
        self._prefix, self._opset = edit.unused_prefix(model, "fp32"), walk.opset(model)
        self._computed = {name for x in walk.nested_nodes(model.graph.node) for name in x.output}
        self._casts = self._graphs = 0

    def rewrite(self, graph: GraphProto, outer: Mapping[str, str], *, has_wide_ends: bool) -> None:
        """Change a graph in place. `outer` has the FP32 tensor for each narrow one that has one."""
        wide, nodes = dict(outer), list[NodeProto]()
        prefix = self._prefix + (f"body{self._graphs}/" if self._graphs else "")
        self._graphs += 1

        def widened(name: str) -> str:
            if name in self._narrow and name not in wide:
                wide[name] = prefix + name
                if name in self._weights:
                    value = self._weights[name].astype(np.float32)
                    graph.initializer.append(numpy_helper.from_array(value, wide[name]))
                else:
                    nodes.append(self._cast(name, wide[name], TensorProto.FLOAT))
            return wide.get(name, name)

        def narrowed(name: str) -> NodeProto:
            wide[name] = prefix + name
            return self._cast(wide[name], name, self._known[name].element)

        for value in (x for x in graph.input if has_wide_ends and x.name in self._narrow):
            nodes.append(narrowed(value.name))
            value.name, value.type.tensor_type.elem_type = wide[value.name], TensorProto.FLOAT
        for node in graph.node:
            is_wide = node.name in self._names
            for slot in range(len(node.input)) if is_wide else fp32_slots(node, self._opset):
                is_cast = walk.op(node) == "Cast" and node.output[0] in self._narrow
                if not (is_cast and self._is_float(node.input[0])):
                    node.input[slot] = widened(node.input[slot])
            for body in walk.bodies(node):
                self.rewrite(body, wide, has_wide_ends=is_wide)
            results = [name for name in node.output if is_wide and name in self._narrow]
            source = node.input[0] if walk.op(node) == "Cast" else ""
            if results and self._is_float(source):
                # It would change nothing now, so it stays for the narrow readers alone.
                wide[results[0]] = widened(source)
                results = []
            elif is_wide:
                edit.widen_attributes(node)
            elif source in wide and source in self._computed:
                _read_without_cast(node, wide[source])
            casts = list(map(narrowed, results))
            node.output[:] = [wide[name] if name in results else name for name in node.output]
            nodes += [node, *casts]
        for number, value in enumerate(graph.output if has_wide_ends else ()):
            if value.name in self._narrow:
                source, value.name = widened(value.name), f"{prefix}result{number}"
                nodes.append(helper.make_node("Identity", [source], [value.name], value.name))
                value.type.tensor_type.elem_type = TensorProto.FLOAT
        del graph.node[:]
        graph.node.extend(nodes)

    def _is_float(self, name: str) -> bool:
        return name in self._known and self._known[name].element in edit.FLOATS

    def _cast(self, source: str, target: str, element: int) -> NodeProto:
        self._casts += 1
        name = f"{self._prefix}Cast_{self._casts}"
        return helper.make_node("Cast", [source], [target], name, to=element)


def fp32_slots(node: NodeProto, opset: int) -> list[int]:
    """List the operands that are FP32 whatever the node's type, such as the scales of a Resize."""
    if node.domain not in walk.STANDARD_DOMAINS or not defs.has(node.op_type, opset):
        return []
    formals = defs.get_schema(node.op_type, opset).inputs[: len(node.input)]
    return [
        slot
        for slot, formal in enumerate(formals)
        if "tensor(float)" in formal.types and "tensor(float16)" not in formal.types
    ]


def rescaled(model: ModelProto, scales: Mapping[str, Array]) -> ModelProto:
    """Give these QuantizeLinear nodes, and the DequantizeLinear nodes after them, other scales."""
    result, prefix = edit.copy(model), edit.unused_prefix(model, "rescaled")
    graph = Graph(result)
    for name, scale in scales.items():
        _add_weight(result, prefix + name, scale)
        index = graph.position(name)
        readers = (each for each in graph.children(index) if graph.op(each) == "DequantizeLinear")
        for each in (index, *readers):
            graph.nodes[each].input[1] = prefix + name
    drop_unused(result)
    return result


def unquantised(
    model: ModelProto,
    bounds: Mapping[str, tuple[float, float]],
    known: Mapping[str, TensorType],
    weights: Mapping[str, Array],
) -> ModelProto:
    """Let these DequantizeLinear nodes give what was quantised, within their bounds.

    One whose result is in `weights` gives that.
    """
    result, prefix = edit.copy(model), edit.unused_prefix(model, "unquantised")
    graph, nodes = Graph(result), list[NodeProto]()
    for node in graph.nodes:
        if node.name not in bounds:
            nodes.append(node)
            continue
        name, dtype = node.output[0], known[node.output[0]].dtype
        if name in weights:
            _add_weight(result, source := prefix + name, weights[name].astype(dtype))
        else:
            source = graph.nodes[graph.producer[node.input[0]]].input[0]
        for op, bound in zip(("Max", "Min"), bounds[node.name], strict=True):
            if np.isfinite(bound):
                step = f"{prefix}{name}/{op}"
                _add_weight(result, f"{step}/bound", np.array(bound, dtype))
                nodes.append(helper.make_node(op, [source, f"{step}/bound"], [step], step))
                source = step
        nodes.append(helper.make_node("Identity", [source], [name], node.name))
    del result.graph.node[:]
    result.graph.node.extend(nodes)
    drop_unused(result)
    return result


def _read_without_cast(cast: NodeProto, source: str) -> None:
    cast.input[0] = source
    if walk.attribute(cast, "to") == TensorProto.FLOAT:
        cast.op_type = "Identity"
        del cast.attribute[:]


def _add_weight(model: ModelProto, name: str, value: Array) -> None:
    model.graph.initializer.append(numpy_helper.from_array(value, name))


def _keep_annotations(model: ModelProto, tensors: Collection[str]) -> None:
    kept = [value for value in model.graph.value_info if value.name in tensors]
    del model.graph.value_info[:]
    model.graph.value_info.extend(kept)
