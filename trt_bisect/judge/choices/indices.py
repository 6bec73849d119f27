"""Judge the indices of an ArgMax, an ArgMin or a TopK by the values that they select.

How far a number is off says nothing: at a near tie, a right index may lie anywhere.
"""

from dataclasses import replace

import numpy as np
from onnx import NodeProto

from trt_bisect.graph import walk
from trt_bisect.judge.difference import Difference, describe, distance, norm
from trt_bisect.tensors import Array, cast


class Ranking:
    """Judges the indices of one ranking node, by its operand as the reference has it."""

    def __init__(self, node: NodeProto, operand: Array) -> None:
        is_list = walk.op(node) == "TopK"
        self._axis = walk.attribute(node, "axis", -1 if is_list else 0) % operand.ndim
        self._is_sorted = bool(walk.attribute(node, "sorted", 1))
        wants_largest = walk.attribute(node, "largest", walk.op(node) != "ArgMin")
        self._shape = operand.shape
        self._scores = self._along_last(operand if wants_largest else -operand)

    def wrong(self, expected: Array, actual: Array, allowance: Array, is_rounded: Array) -> Array:
        """Mark the indices that no values within `allowance` of the operand would give.

        Where rounding touches no value along the axis, ONNX's rule for equal values holds.
        """
        ours, theirs = self._as_lists(expected), self._as_lists(actual)
        places = self._in_range(theirs)
        slack = self._along_last(allowance)
        with np.errstate(invalid="ignore"):  # An infinite value with an infinite allowance.
            highest, lowest = self._scores + slack, self._scores - slack
        rivals = _taken(lowest, places) if self._is_sorted else np.full(places.shape, -np.inf)
        np.put_along_axis(lowest, places, -np.inf, -1)
        # Each must be able to beat those that come after it, and all that were left out.
        rivals = np.fmax.accumulate(rivals[..., ::-1], -1)[..., ::-1]
        rivals = np.fmax(rivals, np.fmax.reduce(lowest, -1, keepdims=True))
        wrong = (_taken(highest, places) < rivals) | (places != theirs) | _repeated(places)
        if self._is_sorted:
            is_exact = ~self._along_last(is_rounded).any(-1, keepdims=True)
            wrong |= is_exact & (ours != theirs)
        return np.asarray(np.moveaxis(wrong, -1, self._axis).reshape(actual.shape))

    def difference(self, name: str, expected: Array, actual: Array, wrong: Array) -> Difference:
        """Describe the indices, with the relative error of the values that they select."""
        error = np.maximum(distance(expected, actual), wrong)
        found = describe(name, expected, actual, error, np.where(wrong, 0.0, np.inf), 0.0)
        ours, theirs = (
            _taken(self._scores, self._in_range(self._as_lists(x))) for x in (expected, actual)
        )
        if not self._is_sorted:
            ours, theirs = np.sort(ours), np.sort(theirs)
        # The best of log-probabilities or of distances is near 0, and so is no measure alone.
        with np.errstate(invalid="ignore"):
            lead = ours - np.median(self._scores, -1, keepdims=True)
        relative = norm(distance(ours, theirs)) / (max(norm(ours), norm(lead)) or 1.0)
        return replace(found, relative_error=relative, is_index=True)

    def _along_last(self, array: Array) -> Array:
        return np.moveaxis(array, self._axis, -1)

    def _as_lists(self, indices: Array) -> Array:
        shape = (*self._shape[: self._axis], -1, *self._shape[self._axis + 1 :])
        return self._along_last(cast(indices, np.int64).reshape(shape))

    def _in_range(self, indices: Array) -> Array:
        return np.asarray(indices.clip(0, self._scores.shape[-1] - 1))


def _taken(values: Array, places: Array) -> Array:
    return np.take_along_axis(values, places, -1)


def _repeated(places: Array) -> Array:
    """Mark each index that has come before in its list."""
    order, repeated = places.argsort(-1, kind="stable"), np.zeros(places.shape, bool)
    ascending = _taken(places, order)
    np.put_along_axis(repeated, order[..., 1:], ascending[..., 1:] == ascending[..., :-1], -1)
    return repeated
