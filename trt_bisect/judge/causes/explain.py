"""Before the target is blamed for wrong values, look for a cause that is no defect."""

from trt_bisect.graph.index import Graph
from trt_bisect.judge.causes.overflow import explain_overflow
from trt_bisect.judge.causes.undefined import explain_undefined
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.judge.values import Cause, ModelValues
from trt_bisect.tensors import Tensors


def explain(bound: ErrorBound, actual: Tensors) -> Cause | None:
    try:
        values = ModelValues(bound.reference, Graph(bound.model), bound.inputs)
        return explain_overflow(bound, actual, values) or explain_undefined(bound, actual, values)
    except ReferenceFailed:
        return None
