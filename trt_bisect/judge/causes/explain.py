"""Look for a cause that is no defect, before the target is blamed for wrong values."""

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph.index import Graph
from trt_bisect.judge.causes.divisors import explain_by_quotient
from trt_bisect.judge.causes.folding import folded_nans
from trt_bisect.judge.causes.inner_overflow import inner_overflows
from trt_bisect.judge.causes.overflow import losses, overflows
from trt_bisect.judge.causes.undefined import explain_undefined, other_lengths
from trt_bisect.judge.causes.what_if import first_explaining
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.judge.values import Cause, ModelValues
from trt_bisect.tensors import Tensors


def explain(bound: ErrorBound, actual: Tensors) -> Cause | None:
    try:
        values = ModelValues(bound.reference, Graph(bound.model), bound.inputs)
        wrong = {name: actual[name] for name, x in bound.measure(actual).items() if x.is_wrong}
        masks = {name: bound.wrong_mask(name, array) for name, array in wrong.items()}
        return (
            _played_out(bound, wrong, values)
            or explain_undefined(bound, actual, masks, values)
            or explain_by_quotient(values, bound.expected, actual, masks)
        )
    except ReferenceFailed:
        return None


def may_overflow(bound: ErrorBound, precision: Arithmetic) -> bool:
    """Say whether a value could overflow at this precision, or a whole tensor could vanish.

    Nearly every model has some elements that underflow, to no effect.
    """
    values = ModelValues(bound.reference, Graph(bound.model), bound.inputs)
    lost = (not x.is_underflow or not x.outcomes[0].any() for x in losses(values, precision))
    return any(lost) or any(inner_overflows(values, range(len(values.graph.nodes)), precision))


def _played_out(bound: ErrorBound, wrong: Tensors, values: ModelValues) -> Cause | None:
    if not all(array.size for array in wrong.values()):
        return None
    nodes = values.graph.ancestors(values.graph.producers(wrong))
    for kind in (
        overflows(values, nodes, bound.precision),
        inner_overflows(values, nodes, bound.precision),
        folded_nans(values, nodes),
        other_lengths(values, nodes),
    ):
        if cause := first_explaining(list(kind), wrong, bound, values):
            return cause
    return None
