"""Find the columns that have a scale of their own in an output of few rows.

In one row, a score beside a box looks like a logit that happens to be near 0. The model tells them
apart: a score is joined to the box by a Concat, or stays small on other inputs.
"""

from collections.abc import Iterator

import numpy as np
from onnx import ModelProto

from trt_bisect.backends.earlier import other_sample
from trt_bisect.graph import Graph, edit
from trt_bisect.graph.columns import joined_columns
from trt_bisect.judge.reference import Reference
from trt_bisect.judge.shipping import BAND, ENOUGH, Group, as_rows
from trt_bisect.tensors import Array, Tensors, cast, is_float
from trt_bisect.trials.strands import lazy


class Columns:
    """Groups the columns of a model's outputs. Nothing is worked out before it is asked for."""

    def __init__(
        self, reference: Reference, model: ModelProto, inputs: Tensors, expected: Tensors
    ) -> None:
        self._reference, self._model, self._inputs = reference, model, inputs
        self._expected = expected

    def groups(self, name: str, rows: Array) -> Iterator[Group]:
        """Yield the groups of an output's columns. `rows` are its expected values."""
        width = rows.shape[1]
        if sum(widths := self._joined.get(name, ())) == width:
            yield from map(Group, np.split(np.arange(width), np.cumsum(widths)[:-1]))
        # Few rows may be those of a small made-up sample, where the model's own sample has many.
        others = [as_rows(self._expected[name])]
        if len(others[0]) < ENOUGH:
            others = [as_rows(each[name]) for each in self._on_other_inputs]
        yield from _staying_small(np.vstack([rows, *(x for x in others if x.shape[1] == width)]))

    @lazy
    def _joined(self) -> dict[str, list[int]]:
        return joined_columns(self._model, self._inputs)

    @lazy
    def _on_other_inputs(self) -> list[Tensors]:
        graph, rng = Graph(self._model), np.random.default_rng(0)
        sample, samples = self._inputs, []
        for _ in range(ENOUGH - 1):
            sample = other_sample(graph, sample)
            samples.append({n: _uneven(x, self._inputs[n], rng) for n, x in sample.items()})
        outcomes = self._reference.run_each(edit.widen(self._model), samples)
        return [each.first for each in outcomes if each.first]


def _uneven(array: Array, given: Array, rng: np.random.Generator) -> Array:
    """Give each varied fraction a random factor, since a model may ignore a shift or a scale."""
    if not is_float(array.dtype) or np.array_equal(array, given):
        return array
    values = cast(array, np.float64)
    least = -1 if (values < 0).any() else 0
    factors = np.where(values == np.rint(values), 1, rng.uniform(least, 1, array.shape))
    return cast(np.asarray(values * factors), array.dtype)


def _staying_small(rows: Array) -> Iterator[Group]:
    """Group by scale the columns that are far smaller than the others, and vary far less.

    A logit may be near 0 in all of these rows, which are alike, but it varies as the others do.
    """
    rows = np.where(np.isfinite(rows), rows, 0).astype(np.float64)
    largest, variation = abs(rows).max(0), rows.std(0)
    is_small = rows.all(0) & (BAND * largest < _root_mean_square(rows))
    is_small &= BAND * variation < _root_mean_square(variation)
    small, others = np.flatnonzero(is_small), largest[~is_small & (largest > 0)]
    bands = np.log(largest[small].max(initial=0) / largest[small]) // np.log(BAND)
    for members in (small[bands == each] for each in np.unique(bands)):
        # Features come in all sizes, and the smallest of many have no scale of their own.
        if np.count_nonzero(others < BAND * largest[members].max()) < ENOUGH:
            yield Group(members, _root_mean_square(rows[:, members]))


def _root_mean_square(array: Array) -> float:
    return float(np.sqrt(np.square(array).mean()))
