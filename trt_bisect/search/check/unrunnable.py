"""The evidence on a model that the reference cannot run."""

from onnx import NodeProto, defs

from trt_bisect.graph import Graph, walk
from trt_bisect.graph.shaping import is_shaped_by
from trt_bisect.judge import Cause, Evidence, Flaw, Obstacle, Reference, undefined
from trt_bisect.search.result import Diagnosis, Result
from trt_bisect.search.subgraph import values_around_gaps
from trt_bisect.tensors import Tensors


def explain_reference_failure(
    reference: Reference, graph: Graph, sample: Tensors, message: str
) -> Result:
    values, gaps = values_around_gaps(reference, graph, sample)
    if not gaps:
        return Result(obstacle=Obstacle.REFERENCE_FAILS, detail=message)
    gap = next((each for each in gaps if not each.lacks_op), gaps[0])
    node, notes = graph.nodes[gap.node], [f"The reference said: {gap.message}"]
    if gap.lacks_op:
        lacking = sorted(index for each in gaps for index in (each.node, *each.alike))
        skipped = [graph.nodes[index] for index in lacking]
        flaw = next(filter(None, (_too_new(each, graph) for each in skipped)), None)
        return Result(obstacle=Obstacle.REST_NOT_CHECKED, flaw=flaw, skipped=skipped, notes=notes)
    if use := next(undefined.gaps(node, values), None):
        cause = Cause("undefined", node.name, use.reason)
        return Result([Diagnosis(Evidence(cause=cause), graph)], notes=notes)
    return Result(flaw=Flaw("invalid", node, gap.message))


def flaw_at(
    reference: Reference, graph: Graph, sample: Tensors, *, is_made_up: bool
) -> Flaw | None:
    """Find what is wrong with a model that the reference refuses at a sample, if it is to blame.

    It is not if made-up values may be: those that are indices, or that decide a shape.
    """
    values, gaps = values_around_gaps(reference, graph, sample)
    if not (gap := next((each for each in gaps if not each.lacks_op), None)):
        return next(filter(None, (_too_new(graph.nodes[x.node], graph) for x in gaps)), None)
    node, fixed = graph.nodes[gap.node], graph.data_free(shapes=True)
    if any(undefined.gaps(node, values)) and not fixed.issuperset(graph.reads[gap.node][1:2]):
        return None
    earlier = (graph.nodes[index] for index in graph.ancestors([gap.node]))
    if is_made_up and any(is_shaped_by(each, fixed) for each in earlier):
        return None
    return Flaw("invalid", node, gap.message)


def _too_new(node: NodeProto, graph: Graph) -> Flaw | None:
    opset = walk.opset(graph.model)
    if walk.op(node) != node.op_type or not defs.has(node.op_type) or defs.has(node.op_type, opset):
        return None
    return Flaw("invalid", node, f"The model's opset, {opset}, does not have that op yet.")
