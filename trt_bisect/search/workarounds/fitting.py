"""Build one of the target's parts, with a profile that holds whatever the data may bring.

A size that depends on the data is bounded by its op: a selection takes from nothing to everything.
So the reference runs the model at those extremes, and the part is proven on what it then gets.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import product
from typing import NamedTuple

from onnx import ModelProto

from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph, cut, edit, profiles, walk
from trt_bisect.graph.dimensions import names_of
from trt_bisect.graph.extremes import SELECTIONS, is_unbounded, selecting, stretched
from trt_bisect.graph.partition import Part, feeds_of, profiles_of, spanned
from trt_bisect.graph.shaping import is_shaped_by
from trt_bisect.search.oracle import Oracle
from trt_bisect.search.workarounds.further import FurtherInputs
from trt_bisect.search.workarounds.judging import Original
from trt_bisect.search.workarounds.splitting import CannotSplit
from trt_bisect.tensors import Shape, Tensors, shapes_of
from trt_bisect.trials.outcome import Outcome

_MOST_VARIED, _MOST_STRETCH = 4, 16


class Fitted(NamedTuple):
    part: Part
    outcome: Outcome
    """On the feeds alone. If it has a failure, the part has the narrowest profile."""


class Fitter:
    def __init__(self, oracle: Oracle, further: FurtherInputs, samples: Sequence[Tensors]) -> None:
        self._oracle, self._cutter, self._further = oracle, oracle.cutter, further
        self._samples, by_size = samples, sorted(samples, key=_elements)
        self._smallest, self._largest = by_size[0], by_size[-1]
        self._beyond: dict[tuple[str, ...], list[Tensors]] = {}

    def fit(self, part: Part, feeds: Sequence[Tensors], patched: ModelProto | None) -> Fitted:
        """Give a part in the most general form that the target gets right, and its results.

        `patched` is a workaround for its last and narrowest form.
        """
        beyond = self._further_feeds(part, feeds)
        original = Original(self._oracle, part.model)
        if patched and beyond and not original.equals(patched, _ends(beyond)):
            beyond = []
        for form, ends in self._forms(part, feeds, beyond, patched):
            outcome = self._run(form, [*feeds, *ends])
            extra = (outcome.of_sample(len(feeds) + n).distinct for n in range(len(ends)))
            is_judged = outcome.results and self._oracle.session.has_values_to_judge
            if not outcome.failure and (not is_judged or all(map(original.admits, ends, extra))):
                break
        # Of results that differ from run to run, the furthest go on to the next part.
        count = min(len(feeds), len(outcome.results))
        furthest = [outcome.of_sample(n).distinct[-1] for n in range(count)]
        return Fitted(form, replace(outcome, results=furthest))

    def _forms(
        self,
        part: Part,
        feeds: Sequence[Tensors],
        beyond: Sequence[Tensors],
        patched: ModelProto | None,
    ) -> Iterator[tuple[Part, list[Tensors]]]:
        """Yield ever narrower forms of a part, each with the feeds at the ends of its profile.

        A builder may need to know a size that ONNX cannot infer, or refuse an empty tensor.
        """
        steady = patched or _with_steady_sizes(part.model, [*feeds, *beyond], self._cutter.graph)
        filled = [each for each in beyond if all(x.size for x in each.values())]
        tried = []
        # A declared size makes every other an error, so it is never declared without need.
        for more, model in product((beyond, filled, []), (patched or part.model, steady)):
            profile = spanned(model, [*feeds, *more], part.profile or {})
            if (id(model), profile) not in tried:
                tried.append((id(model), profile))
                yield Part(model, True, profile or None), _ends(more)

    def _further_feeds(self, part: Part, feeds: Sequence[Tensors]) -> list[Tensors]:
        """List what a part gets when the data decides its sizes otherwise than in the samples."""
        cutter, graph = self._cutter, self._cutter.graph
        names = tuple(value.name for value in part.model.graph.input)
        earlier = (graph.nodes[index] for index in graph.ancestors(graph.producers(names)))
        if not any(is_shaped_by(node, cutter.data_free) for node in earlier):
            return []
        if names not in self._beyond:
            model = edit.widen(cut.prune(graph, [n for n in names if n not in graph.inputs]))
            self._beyond[names] = self._at_extremes(model)
        found = [feeds_of(part, each) for each in self._beyond[names]]
        found = [x for x in found if all(x[n].ndim == feeds[0][n].ndim for n in names)]
        found += self._resized(feeds, found)
        profile, declared = spanned(part.model, feeds, part.profile or {}), Graph(part.model).inputs
        distinct = {repr(shapes_of(each)): each for each in found}.values()
        new = [each for each in distinct if profiles.outside(profile, declared, each)]
        # The model itself may refuse an empty tensor, or a selection that we have forced.
        results = self._further.run(edit.widen(part.model), new) if new else []
        return [each for each, result in zip(new, results, strict=True) if result is not None]

    def _at_extremes(self, model: ModelProto) -> list[Tensors]:
        """Give the inputs and outputs of each run of a model at an extreme that it can reach."""
        cutter = self._cutter
        ops = sorted({walk.op(node) for node in walk.every_node(model)}.intersection(SELECTIONS))
        # The user's sample stands in for a long one, since a made-up one may be mostly padding.
        growth = _elements(self._largest) // max(1, _elements(cutter.sample))
        extremes = [(0, 0, self._smallest), (1, 0, self._smallest), (None, 2, self._largest)]
        extremes += [(None, min(2 * growth, _MOST_STRETCH), cutter.sample)] * (growth > 1)
        runs = [
            (stretched(selecting(model, count, ops), cutter.data_free, times), [sample])
            for count, times, sample in extremes
        ]
        # One selection may guard what follows it, as that of the indices within a table does.
        runs += [(selecting(model, None, [op]), [self._largest]) for op in ops if len(ops) > 1]
        runs.append((model, self._further.varied[:_MOST_VARIED]))
        return [
            sample | result
            for each, samples in runs
            for sample, result in zip(samples, self._further.run(each, samples), strict=True)
            if result is not None
        ]

    def _resized(self, feeds: Sequence[Tensors], more: Sequence[Tensors]) -> list[Tensors]:
        """Make feeds in which each length that a Loop or a repeat has set is 1, or twice its most.

        Such a length has no bound, and the model has no one place at which it could be forced.
        """
        graph, free = self._cutter.graph, self._cutter.data_free
        later = graph.descendants(i for i, x in enumerate(graph.nodes) if is_unbounded(x, free))
        given = {sizes for name in graph.inputs for sizes in _sizes(self._samples, name)}
        every, lengths = [*feeds, *more], dict[Shape, list[tuple[str, int]]]()
        for name in (name for name in feeds[0] if graph.producer.get(name) in later):
            for axis, sizes in enumerate(_sizes(every, name)):
                # One that moves with an input of the user's has the bounds of that.
                if len(set(sizes)) > 1 and sizes[: len(feeds)] not in given:
                    lengths.setdefault(sizes, []).append((name, axis))
        found = []
        for sizes, axes in lengths.items():
            for length in (1, 2 * max(sizes)):
                found.append(sample := dict(every[sizes.index(max(sizes))]))
                for name, axis in axes:
                    sample[name] = sample[name].take(range(length), axis, mode="wrap")
        return found

    def _run(self, part: Part, feeds: Sequence[Tensors]) -> Outcome:
        target = self._oracle.session.target
        try:
            return target.run(part.model, feeds, profiles_of(part), runs=target.many_runs)
        except BisectError as error:
            raise CannotSplit(str(error)) from None


def _elements(sample: Tensors) -> int:
    return sum(math.prod(array.shape) for array in sample.values())


def _sizes(feeds: Sequence[Tensors], name: str) -> list[Shape]:
    """List, for each axis of a tensor, its size in each of the feeds."""
    return list(zip(*(each[name].shape for each in feeds), strict=True))


def _ends(feeds: Sequence[Tensors]) -> list[Tensors]:
    """Pick the smallest and the largest."""
    by_size = sorted(feeds, key=_elements)
    return by_size[:1] + by_size[1:][-1:]


def _with_steady_sizes(model: ModelProto, feeds: Sequence[Tensors], whole: Graph) -> ModelProto:
    """Declare each open size that is the same in all these feeds, unless the user has named it."""
    users = {name for value in whole.inputs.values() for name in names_of(value) if name}
    steady = [
        (slot, axis, sizes[0])
        for slot, value in enumerate(model.graph.input)
        for axis, sizes in enumerate(_sizes(feeds, value.name))
        for dim in value.type.tensor_type.shape.dim[axis : axis + 1]
        if len(set(sizes)) == 1 and not dim.HasField("dim_value") and dim.dim_param not in users
    ]
    result = edit.copy(model) if steady else model
    for slot, axis, size in steady:
        result.graph.input[slot].type.tensor_type.shape.dim[axis].dim_value = size
    return result
