"""The evidence on a model that the reference cannot run."""

from trt_bisect.graph import Graph
from trt_bisect.judge import Cause, Evidence, Obstacle, Reference, undefined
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
        return Result(obstacle=Obstacle.REST_NOT_CHECKED, skipped=skipped, notes=notes)
    if use := next(undefined.gaps(node, values), None):
        cause = Cause("undefined", node.name, use.reason)
        return Result([Diagnosis(Evidence(cause=cause), graph)], notes=notes)
    where = f"'{node.name}' ({node.op_type})"
    return Result(obstacle=Obstacle.INVALID_MODEL, detail=where, notes=notes)
