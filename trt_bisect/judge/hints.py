"""Test the usual mistakes, and name only those that make the numbers agree."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence

from trt_bisect.backends.base import Precision
from trt_bisect.graph import edit, types
from trt_bisect.judge import mistakes
from trt_bisect.judge.difference import distance, norm
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.judge.yardstick import Yardstick
from trt_bisect.loading.outputs import Given
from trt_bisect.tensors import Array, Tensors, is_float, widened

_MOST_MISTAKES_AT_ONCE = 3
_BATCH = 16
# A candidate further off than this is not worth the noisy runs that judge it properly.
_ROUGHLY = 0.25


class Hints:
    def __init__(self, yardstick: Yardstick, given: Mapping[str, Given]) -> None:
        self._reference, self._model = yardstick.reference, yardstick.model
        self._inputs, self._expected = yardstick.inputs, yardstick.expected
        self._given = {name: each for name, each in given.items() if name in self._expected}
        self._dtypes = {
            value.name: types.declared(value).dtype
            if types.declared(value).element
            else self._expected[value.name].dtype
            for value in self._model.graph.output
            if value.name in self._given
        }
        self._near: dict[int, list[tuple[tuple[str, ...], Tensors]]] = {}

    def plain(self) -> Tensors:
        """The outputs as the user's code takes them."""
        return {
            name: mistakes.plain_reading(each, self._expected[name], self._dtypes[name])
            for name, each in self._given.items()
        }

    def find(self, precision: Precision) -> list[str]:
        """The explanations that need the fewest mistakes in feeding the engine."""
        if untouched := self._untouched():
            return untouched
        for count in range(_MOST_MISTAKES_AT_ONCE + 1):
            found = []
            for hints, inputs in self._near_misfeeds(count):
                try:
                    yardstick = Yardstick(self._reference, self._model, inputs, precision)
                    readings = self._read(yardstick.expected, yardstick)
                except ReferenceFailed:
                    continue
                if readings is not None:
                    found += [*hints, *readings]
            if found:
                return list(dict.fromkeys(found))
        return []

    def _untouched(self) -> list[str]:
        return [
            f"The buffer of '{name}' is untouched: every element is {array.flat[0]:g}. Check that "
            "the run succeeded, and that you copy the result back and synchronise the stream."
            for name, array in widened(self.plain()).items()
            if mistakes.looks_untouched(array, self._expected[name])
        ]

    def _near_misfeeds(self, count: int) -> list[tuple[tuple[str, ...], Tensors]]:
        """The inputs, with this many mistakes, that give roughly the user's outputs."""
        if count not in self._near:
            self._near[count] = []
            wide, candidates = edit.widen(self._model), self._misfed(count)
            while batch := list(itertools.islice(candidates, _BATCH)):
                outcomes = self._reference.run_each(wide, [inputs for _, inputs in batch])
                results = [outcome.first for outcome in outcomes]
                self._near[count] += [
                    candidate
                    for candidate, outputs in zip(batch, results, strict=True)
                    if outputs and self._read(outputs, None) is not None
                ]
        return self._near[count]

    def _misfed(self, count: int) -> Iterator[tuple[tuple[str, ...], Tensors]]:
        if not count:
            yield (), self._inputs
        seen = {_digest(self._inputs)}
        # Of two mistakes with one effect, the one that comes later is the more specific.
        for misfeed in reversed(mistakes.misfeeds(self._inputs)):
            if len(misfeed.hints) == count:
                inputs = self._inputs | misfeed.changed()
                if (digest := _digest(inputs)) not in seen:
                    seen.add(digest)
                    yield misfeed.hints, inputs

    def _read(self, expected: Tensors, yardstick: Yardstick | None) -> list[str] | None:
        """The mistakes in reading that make every output agree; roughly, with no yardstick."""
        found: list[str] = []
        for name in self._given:
            for hints, array in self._readings(name, expected[name]):
                if _roughly(expected[name], array) and (
                    yardstick is None or yardstick.agrees({name: array})
                ):
                    found += hints
                    break
            else:
                return None
        return found

    def _readings(self, name: str, expected: Array) -> Iterator[tuple[Sequence[str], Array]]:
        dtype = self._dtypes[name]
        for source in dict.fromkeys([name, *self._given]):
            swap = []
            if source != name:
                first, second = sorted((name, source))
                swap = [
                    f"The outputs '{first}' and '{second}' are swapped. "
                    "Bind buffers by name, not by position."
                ]
            given = self._given[source]
            yield swap, mistakes.plain_reading(given, expected, dtype)
            for hints, array in mistakes.misreadings(name, given, expected, dtype):
                yield (*swap, *hints), array


def _roughly(expected: Array, actual: Array) -> bool:
    if expected.shape != actual.shape:
        return False
    error = distance(expected, actual)
    if is_float(expected.dtype):
        return bool(error.max(initial=0) < float("inf")) and norm(error) <= _ROUGHLY * norm(
            expected
        )
    return bool((error > 0).sum() <= _ROUGHLY * error.size)


def _digest(inputs: Tensors) -> bytes:
    return hashlib.sha256(b"".join(array.tobytes() for array in inputs.values())).digest()
