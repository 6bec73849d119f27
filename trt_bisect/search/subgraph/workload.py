"""Count the work of each of a model's nodes at its sample, bodies and functions included."""

from collections.abc import Iterable

from onnx import NodeProto, ValueInfoProto

from trt_bisect.graph import cut, edit, inline, types, walk
from trt_bisect.graph.work import Work, work_of
from trt_bisect.search.subgraph.cutter import Cutter
from trt_bisect.tensors import Shape


def workload(cutter: Cutter) -> list[Work]:
    """Give each node's work, in order. What follows from weights or shapes alone counts as none."""
    graph, values = cutter.graph, cutter.values

    def shape(name: str) -> Shape:
        return values.outline(name).shape if name in values else ()

    def of(index: int) -> Work:
        if cutter.data_free.issuperset(graph.writes[index]):
            return Work()
        if walk.holds_nodes(graph.model, graph.nodes[index]):
            return _inside(cutter, index) * _turns(cutter, index)
        return work_of(graph.nodes[index], shape, cutter.constant.__contains__)

    return [of(index) for index in range(len(graph.nodes))]


def _inside(cutter: Cutter, index: int) -> Work:
    """Count one run of a node's body. A size that ONNX cannot infer counts as 1."""
    graph, values = cutter.graph, cutter.values
    known = (name for name in cut.entering(graph, [index]) if name in values)
    inputs = [cut.declare(n, values.outline(n), values.outline(n).shape) for n in known]
    outputs = [ValueInfoProto(name=name) for name in graph.writes[index]]
    model = edit.inline_functions(cut.extract(graph, [index], inputs, outputs))
    kinds = types.infer(model, {})

    def shape(name: str) -> Shape:
        return tuple(size or 1 for size in (kinds[name].dims or ())) if name in kinds else ()

    def of(nodes: Iterable[NodeProto]) -> Work:
        total = Work()
        for node in nodes:
            taken = inline.body_run(node, values)
            bodies = [walk.attribute(node, taken)] if taken else walk.bodies(node)
            total += max((of(x.node) for x in bodies), key=lambda x: x.total, default=Work())
            total += work_of(node, shape, cutter.constant.__contains__)
        return total

    return of(model.graph.node)


def _turns(cutter: Cutter, index: int) -> int:
    node = cutter.graph.nodes[index]
    if walk.op(node) == "Loop":
        counting = inline.count_turns(cutter.graph, index)
        return len(*cutter.reference.run(counting, cutter.sample).values())
    if walk.op(node) == "Scan":
        sequence = node.input[-walk.attribute(node, "num_scan_inputs")]
        axis: int = walk.attribute(node, "scan_input_axes", [0])[0]
        return int(cutter.values.outline(sequence).shape[axis])
    return 1
