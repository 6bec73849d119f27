"""Find the elements of a divisor that hold only rounding, because a sum has cancelled there.

The quotient can then be anything: a runtime that sums in another order may get exactly 0. The phase
of a spectrum is such a quotient, wherever the signal is steady. Noise draws miss this, since they
make the divisor larger.
"""

from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from trt_bisect.graph import cut
from trt_bisect.graph.index import FOURIER_OPS, PRODUCT_OPS, Graph
from trt_bisect.judge.difference import distance
from trt_bisect.judge.error_bound.rounding import is_exact
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.judge.values import Cause, ModelValues
from trt_bisect.tensors import Array, Tensors, cast, is_float

_SUMS = PRODUCT_OPS | {"Add", "CumSum", "ReduceMean", "ReduceSum", "Sub", "Sum"}
# A few of FP32's steps.
_ROUNDING = 2.0**-21
_NUDGES = 3
_STAND_INS = (-np.inf, -1e4, -1, 0, 1, 1e4, np.inf)
# The stand-ins are a few of many ways for the quotients to fall.
_MARGIN = 3


class LostQuotient(NamedTuple):
    """Marks the quotients of a Div that divide by mere rounding, or divide that by 0."""

    result: str
    lost: Array
    may_be_nan: Array
    """Those of them whose dividend is next to nothing too."""

    def variants(self, values: ModelValues) -> list[Array]:
        """Give results that span what a runtime may get, short of NaN."""
        mixed = np.random.default_rng(0).choice(_STAND_INS, (_NUDGES, *self.lost.shape))
        return [np.where(self.lost, each, values[self.result]) for each in (*_STAND_INS, *mixed)]

    def outputs_with(self, quotient: float, values: ModelValues) -> Tensors:
        """Give the model's outputs if every 0/0 came about, and gave that quotient.

        Empty if none can, or the model cannot run so.
        """
        spoilt = np.where(self.may_be_nan, quotient, values[self.result])
        return (values.run_with({self.result: spoilt}) or {}) if self.may_be_nan.any() else {}


def sum_behind(graph: Graph, name: str) -> int | None:
    """Give the sum from whose result a tensor's elements are selected, if there is one."""
    source = graph.producer.get(name)
    while source is not None and graph.reads[source] and is_exact(node := graph.nodes[source]):
        source = graph.producer.get(node.input[node.op_type == "Where"])
    return source if source is not None and graph.op(source) in _SUMS else None


def lost_quotient(values: ModelValues, index: int) -> LostQuotient | None:
    """Find the quotients of a node that rounding decides. None if it has none, or is no Div."""
    node = values.graph.nodes[index]
    if values.graph.op(index) != "Div" or not all(x in values for x in (*node.input, *node.output)):
        return None
    (dividend, divisor), (result,) = node.input, node.output
    if not is_float(values.dtype(divisor)):
        return None
    lost = _is_rounding(values, divisor)
    if (is_zero := values[divisor] == 0).any():
        lost = lost | (is_zero & _is_rounding(values, dividend))
    if not lost.any():
        return None
    lost = np.broadcast_to(lost, values.outline(result).shape)
    return LostQuotient(result, lost, lost & _is_tiny(values[dividend]))


def lost_quotients(values: ModelValues, nodes: Iterable[int]) -> dict[int, LostQuotient]:
    """Find those of these nodes that divide by a sum which holds only rounding."""
    graph = values.graph
    divisions = (index for index in sorted(nodes) if graph.op(index) == "Div")
    by_sums = (i for i in divisions if sum_behind(graph, graph.nodes[i].input[1]) is not None)
    return {index: found for index in by_sums if (found := lost_quotient(values, index))}


def explain_by_quotient(
    values: ModelValues, expected: Tensors, actual: Tensors, wrong: Tensors
) -> Cause | None:
    """Find the first lost quotient that can take each wrong element as far as it is off.

    `wrong` marks those elements, by output.
    """
    graph = values.graph
    if any(expected[name].shape != actual[name].shape for name in wrong):
        return None
    for index in sorted(graph.ancestors(graph.producers(wrong))):
        found = lost_quotient(values, index)
        if found and _reaches(found, values, expected, actual, wrong):
            reason = (
                f"In {found.lost.sum()} of {found.lost.size} elements it divides by next to "
                "nothing, where a sum cancels and holds only rounding. That can give anything."
            )
            name, may_be_nan = graph.nodes[index].name, bool(found.may_be_nan.any())
            return Cause("undefined", name, reason, may_divide_zeros=may_be_nan)
    return None


def _reaches(
    found: LostQuotient, values: ModelValues, expected: Tensors, actual: Tensors, wrong: Tensors
) -> bool:
    """Say whether other values of these quotients can move each wrong element far enough."""
    runs = [values.run_with({found.result: each}) or {} for each in found.variants(values)]
    runs.append(found.outputs_with(np.nan, values))
    for name, is_wrong in wrong.items():
        shape = actual[name].shape
        results = (run[name] for run in runs if name in run and run[name].shape == shape)
        moves = np.array([distance(expected[name], x) for x in (expected[name], *results)])
        error, is_spoilt = distance(expected[name], actual[name]), np.isinf(moves).any(0)
        reach = _MARGIN * moves.max(0, initial=0, where=np.isfinite(moves))
        if (is_wrong & ~np.where(np.isinf(error), is_spoilt, error <= reach)).any():
            return False
    return True


def _is_rounding(values: ModelValues, name: str) -> Array:
    """Mark the elements of a tensor that a nudge to the terms of its sum would outweigh."""
    if (source := sum_behind(values.graph, name)) is None or not _is_tiny(values[name]).any():
        return np.zeros((), bool)
    return np.asarray(np.abs(values[name]) < _moves(values, source, name))


def _is_tiny(array: Array) -> Array:
    size = np.abs(array)
    return np.asarray(size <= 8 * _ROUNDING * size.max(initial=0, where=np.isfinite(size)))


def _moves(values: ModelValues, source: int, tensor: str) -> Array:
    """Give how far each element of a tensor moves if the terms of its sum are nudged."""
    graph, random = values.graph, np.random.default_rng(0)
    later = graph.descendants([source])
    known = {n: x for n, x in values.computed.items() if graph.producer.get(n) not in later}
    sizes = _sizes_of_terms(values, source)
    model = cut.continuing(graph, [tensor], known | {name: values[name] for name in sizes})
    moves = np.zeros(())
    for _ in range(_NUDGES):
        nudges = {n: x * random.choice((-1, 1), values[n].shape) for n, x in sizes.items()}
        nudged = {n: cast(values[n] + _ROUNDING * x, values[n].dtype) for n, x in nudges.items()}
        try:
            moved = values.reference.run(model, known | nudged)[tensor]
        except ReferenceFailed:
            break
        if moved.shape == values[tensor].shape:
            moves = np.maximum(moves, distance(values[tensor], moved))
    return moves


def _sizes_of_terms(values: ModelValues, source: int) -> Tensors:
    """Give the tensors to nudge for a sum, each with the size that its rounding goes by."""
    graph = values.graph
    if graph.op(source) in FOURIER_OPS:  # Their waves are rounded too, and are no operand.
        return {n: np.abs(values[n]).max((-2, -1), keepdims=True) for n in graph.writes[source]}
    computed = (name for name in graph.reads[source] if name in values.found)
    return {name: np.abs(values[name]) for name in computed if is_float(values.dtype(name))}
