"""Find the way to read the user's output buffers by which they hold some given results."""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import NamedTuple

from onnx import ModelProto

from trt_bisect.graph import Graph, types
from trt_bisect.judge.difference import SHIPPABLE, distance, relative, relative_gap
from trt_bisect.judge.user_errors import misreading, omissions
from trt_bisect.judge.user_errors.calls import Calls
from trt_bisect.judge.user_errors.misplacing import item_order, misplaced
from trt_bisect.judge.user_errors.misreading import BY_NAME, NAMES, Reading, named
from trt_bisect.judge.user_errors.postprocessing import postprocessed
from trt_bisect.tensors import Array, Tensors, format_shape, is_float
from trt_bisect.trials.strands import lazy

_MOST_ORDERS = 4


class Explanation(NamedTuple):
    error: float
    """The relative error that it leaves."""
    hints: tuple[str, ...]
    is_guess: bool
    """Whether a few wrong values could fit its readings by chance."""


class Buffers:
    """Holds the outputs of one call, as the user's code has them."""

    def __init__(self, model: ModelProto, calls: Calls, expected: Tensors, batch: int) -> None:
        self._model, self._calls, self._expected, self._batch = model, calls, expected, batch
        self._given = {n: x for n, x in calls.outputs[calls.index].items() if n in expected}
        self._dtypes = {
            value.name: types.declared(value).dtype
            if types.declared(value).element
            else expected[value.name].dtype
            for value in model.graph.output
            if value.name in self._given
        }
        self.plain = {
            name: misreading.plain_reading(each, expected[name], self._dtypes[name])
            for name, each in self._given.items()
        }
        """The outputs as the user's code takes them."""

    def odd_sizes(self) -> Iterator[str]:
        """Yield a note for each raw output with the wrong number of bytes.

        Raw bytes have no shape, so the one that `plain` gives them says little.
        """
        for name, array in self.plain.items():
            given, expected, dtype = self._given[name], self._expected[name], self._dtypes[name]
            if given.is_raw and array.shape != expected.shape:
                yield (
                    f"The raw output '{name}' has {given.array.size} bytes, where "
                    f"{format_shape(expected.shape)} in {dtype} takes "
                    f"{expected.size * dtype.itemsize}."
                )

    def read_as(
        self, results: Tensors, agrees: Callable[[str, Array], bool], *, is_misfed: bool
    ) -> Explanation | None:
        """Find the mistakes in reading by which every output agrees with these results."""
        sources: dict[str, str] = {}
        readings: dict[str, Reading] = {}
        for name in self._given:
            unread = [each for each in self._given if each not in sources.values()]
            for source, reading in self._readings(name, results[name], unread, is_misfed):
                if reading.array.shape == results[name].shape and agrees(name, reading.array):
                    sources[name], readings[name] = source, reading
                    break
            else:
                return None
        mistaken = [each for each in readings.values() if each.hints]
        if mistaken and all(each.is_weak for each in mistaken):
            return None
        errors = (relative(distance(results[n], x.array), results[n]) for n, x in readings.items())
        return Explanation(
            max(errors, default=math.inf),
            (*_mixed_up(sources), *_merged(readings)),
            any(each.is_guess for each in readings.values()),
        )

    def _readings(
        self, name: str, result: Array, unread: Sequence[str], is_misfed: bool
    ) -> Iterator[tuple[str, Reading]]:
        """Yield each way to read an output, the likeliest first, with the buffer that it uses."""
        dtype = self._dtypes[name]
        for source in sorted(unread, key=lambda each: each != name):
            given = self._given[source]
            yield source, Reading((), misreading.plain_reading(given, result, dtype))
            yield from ((source, x) for x in misreading.misreadings(name, given, result, dtype))
            if source == name and not is_misfed:
                sides = (self._of_call(name, later) for later in (-1, 1))
                found = omissions.unwritten(name, self.plain[name], result, *sides)
                yield from ((name, each) for each in found)
        if name in unread:
            yield from ((name, x) for x in self._of_own_buffer(name, result, is_misfed))

    def _of_own_buffer(self, name: str, result: Array, is_misfed: bool) -> Iterator[Reading]:
        plain, before = self.plain[name], self._of_call(name, -1)
        width = self._dtypes[name].itemsize if self._given[name].is_printed else plain.itemsize
        yield from omissions.cut_short(plain, result, before, width, self._batch)
        shaped = misreading.reshaped(name, plain, result.shape) or Reading((), plain)
        yield from (each.after(shaped) for each in postprocessed(shaped.array, result))
        if is_misfed:  # The rest is fitted to the results, and so would fit too many mistakes.
            return
        if shaped.array.shape == result.shape:
            yield from (
                each.after(shaped) for each in misplaced(shaped.array, result, self._orders)
            )
        yield from omissions.misbound(plain, result, self._other_buffers(name))

    @lazy
    def _orders(self) -> dict[str, Array]:
        """Give the orders of the batch that the outputs suggest, by their hints.

        Those of floats come first, since labels fit several.
        """
        names = sorted(self.plain, key=lambda name: not is_float(self._expected[name].dtype))
        found = (item_order(self.plain[n], self._expected[n], self._batch) for n in names)
        return dict(itertools.islice(filter(None, found), _MOST_ORDERS))

    def _other_buffers(self, name: str) -> Tensors:
        """Give the buffers that could have been read in place of an output's own.

        Those that it is computed from in the same shape are left out, since an engine that has
        dropped a node gives their values too.
        """
        graph = Graph(self._model)
        read = {x for index in graph.ancestors(graph.producers([name])) for x in graph.reads[index]}
        return {
            other: array
            for other, array in {**self._calls.inputs[self._calls.index], **self.plain}.items()
            if other != name and (other not in read or array.shape != self._expected[name].shape)
            if other not in self.plain or self._is_nearer(array, other, name)
        }

    def _is_nearer(self, array: Array, name: str, other: str) -> bool:
        """Say whether values that two buffers share are those of the first output."""
        ours, theirs = (
            relative_gap(self._expected[n].ravel(), array.ravel()) for n in (name, other)
        )
        return ours < min(theirs, SHIPPABLE)

    def _of_call(self, name: str, later: int) -> Array | None:
        given = self._calls.output(name, later)
        if given is None:
            return None
        return misreading.plain_reading(given, self._expected[name], self._dtypes[name])


def _mixed_up(sources: Mapping[str, str]) -> Iterator[str]:
    for name, source in sources.items():
        if sources[source] != name:
            yield f"The output '{name}' is in the buffer of '{source}'. {BY_NAME}"
        elif name < source:
            yield f"The outputs '{name}' and '{source}' are swapped. {BY_NAME}"


def _merged(readings: Mapping[str, Reading]) -> Iterator[str]:
    """Yield each hint once, with the names of all the outputs that it is about."""
    names = defaultdict[str, list[str]](list)
    for name, reading in readings.items():
        for hint in reading.hints:
            names[hint].append(name)
    return (hint.replace(NAMES, named(each)) for hint, each in names.items())
