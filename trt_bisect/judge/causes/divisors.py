"""Find the elements of a divisor that hold only rounding, because a sum has cancelled there.

The quotient can then be anything: a runtime that sums in another order may get exactly 0. The phase
of a spectrum is such a quotient, wherever the signal is steady. Noise draws miss this, since they
make the divisor larger.
"""

import numpy as np

from trt_bisect.graph.index import PRODUCT_OPS, Graph
from trt_bisect.judge.error_bound.rounding import is_exact
from trt_bisect.judge.values import ModelValues
from trt_bisect.tensors import Array, is_float

_SUMS = PRODUCT_OPS | {"Add", "CumSum", "ReduceMean", "ReduceSum", "Sub", "Sum"}
# A few of FP32's steps, at the size of the tensor's largest element.
_ROUNDING = 2.0**-21


def divides_by_sum(graph: Graph, index: int) -> bool:
    """Say whether a node is a Div whose divisor is copied from the result of a sum."""
    if graph.op(index) != "Div":
        return False
    source = graph.producer.get(graph.nodes[index].input[1])
    while source is not None and graph.reads[source] and is_exact(graph.nodes[source]):
        source = graph.producer.get(graph.nodes[source].input[0])
    return source is not None and graph.op(source) in _SUMS


def lost_divisors(values: ModelValues, index: int) -> Array | None:
    """Mark the elements of a node's result whose divisor is only rounding. None if it has none."""
    node = values.graph.nodes[index]
    if not divides_by_sum(values.graph, index):
        return None
    if not all(name in values for name in (*node.input, *node.output)):
        return None
    divisor = values[node.input[1]]
    # Terms of one sign do not cancel, so a small sum of those is as exact as a large one.
    if not is_float(divisor.dtype) or not divisor.min(initial=0) < 0 < divisor.max(initial=0):
        return None
    lost = _is_tiny(divisor) & (divisor != 0)
    return np.broadcast_to(lost, values.outline(node.output[0]).shape) if lost.any() else None


def may_give_nan(values: ModelValues, index: int) -> bool:
    """Say whether rounding may turn a node's quotient into 0/0."""
    if (lost := lost_divisors(values, index)) is None:
        return False
    return bool((lost & _is_tiny(values[values.graph.nodes[index].input[0]])).any())


def _is_tiny(array: Array) -> Array:
    size = np.abs(array)
    return np.asarray(size <= _ROUNDING * size.max(initial=0, where=np.isfinite(size)))
