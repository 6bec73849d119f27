"""The verdict on a model that the reference cannot run."""

from trt_bisect.graph.index import Graph
from trt_bisect.judge.causes import undefined
from trt_bisect.judge.reference import Reference
from trt_bisect.search.result import Diagnosis, Result
from trt_bisect.search.subgraph.gaps import values_around_gaps
from trt_bisect.tensors import Tensors


def explain_reference_failure(
    reference: Reference, graph: Graph, sample: Tensors, message: str
) -> Result:
    values, gaps = values_around_gaps(reference, graph, sample)
    if not gaps:
        return Result(reason=f"The reference cannot judge this model: {message}")
    gap = next((each for each in gaps if not each.lacks_op), gaps[0])
    node = graph.nodes[gap.node]
    where = f"'{node.name}' ({node.op_type})"
    result = Result(notes=[f"The reference said: {gap.message}"])
    if gap.lacks_op:
        result.verdict = "unchecked"
        result.reason = "The reference lacks some ops, and no values were compared."
        lacking = sorted(index for each in gaps for index in (each.node, *each.alike))
        result.skipped = [graph.nodes[index] for index in lacking]
    elif use := next(undefined.gaps(node, values), None):
        result.add(Diagnosis("undefined", culprit=gap.node, reason=use.reason))
    else:
        result.reason = f"The reference cannot run the model; it stops at {where}."
    return result
