"""Test the usual mistakes, and name only those that make the numbers agree."""

import hashlib
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import edit, types
from trt_bisect.judge.difference import distance, norm, relative
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.judge.user_errors import misfeeding, misreading
from trt_bisect.loading.outputs import Given
from trt_bisect.tensors import Array, Tensors, format_shape, is_float

_MOST_MISTAKES_AT_ONCE = 3
_BATCH = 16
# A candidate further off than this is not worth the noisy runs that judge it properly.
_ROUGHLY = 0.25
_AS_CLOSE, _FP32_NOISE = 2.0, 1e-6


class _Explanation(NamedTuple):
    error: float
    """The relative error that it leaves."""
    hints: tuple[str, ...]


class Hints:
    """Finds the mistakes in feeding or reading an engine that would explain the user's outputs."""

    def __init__(self, bound: ErrorBound, given: Mapping[str, Given]) -> None:
        self._reference, self._model = bound.reference, bound.model
        self._inputs, self._expected = bound.inputs, bound.expected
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
        """Give the outputs as the user's code takes them."""
        return {
            name: misreading.plain_reading(each, self._expected[name], self._dtypes[name])
            for name, each in self._given.items()
        }

    def odd_sizes(self) -> Iterator[str]:
        """Yield a hint for each raw output with the wrong number of bytes.

        Raw bytes have no shape, so the one that `plain` gives them says little.
        """
        for name, array in self.plain().items():
            given, expected, dtype = self._given[name], self._expected[name], self._dtypes[name]
            if given.is_raw and array.shape != expected.shape:
                yield (
                    f"The raw output '{name}' has {given.array.size} bytes, where "
                    f"{format_shape(expected.shape)} in {dtype} takes "
                    f"{expected.size * dtype.itemsize}."
                )

    def find(self, precision: Arithmetic) -> list[str]:
        """Give the explanation with the fewest mistakes in feeding the engine, then its rivals."""
        for count in range(_MOST_MISTAKES_AT_ONCE + 1):
            found = []
            for hints, inputs in self._near_misfeeds(count):
                try:
                    bound = ErrorBound(self._reference, self._model, inputs, precision)
                    reading = self._read(bound.expected, bound, is_misfed=count > 0)
                except ReferenceFailed:
                    continue
                if reading:
                    found.append(reading._replace(hints=(*hints, *reading.hints)))
            if found:
                return _best_first(found)
        return []

    def _near_misfeeds(self, count: int) -> list[tuple[tuple[str, ...], Tensors]]:
        """Find the inputs, with this many mistakes, that give roughly the user's outputs."""
        if count not in self._near:
            self._near[count] = []
            wide, candidates = edit.widen(self._model), self._misfed(count)
            while batch := list(itertools.islice(candidates, _BATCH)):
                outcomes = self._reference.run_each(wide, [inputs for _, inputs in batch])
                results = [outcome.first for outcome in outcomes]
                self._near[count] += [
                    candidate
                    for candidate, outputs in zip(batch, results, strict=True)
                    if outputs and not _only_spoils(self._expected, outputs)
                    if self._read(outputs, None, is_misfed=count > 0) is not None
                ]
        return self._near[count]

    def _misfed(self, count: int) -> Iterator[tuple[tuple[str, ...], Tensors]]:
        if not count:
            yield (), self._inputs
        seen = {_digest(self._inputs)}
        # Of two mistakes with one effect, the one that comes later is the more specific.
        for misfeed in reversed(misfeeding.misfeeds(self._inputs)):
            if len(misfeed.hints) == count:
                inputs = self._inputs | misfeed.changed()
                if (digest := _digest(inputs)) not in seen:
                    seen.add(digest)
                    yield misfeed.hints, inputs

    def _read(
        self, expected: Tensors, bound: ErrorBound | None, *, is_misfed: bool
    ) -> _Explanation | None:
        """Find the mistakes in reading that make every output agree; roughly, with no bound."""
        found: list[str] = []
        error, unread = 0.0, list(self._given)
        for name in self._given:
            for source, hints, array in self._readings(name, expected[name], unread, is_misfed):
                if _roughly(expected[name], array) and (
                    bound is None or bound.agrees({name: array})
                ):
                    unread.remove(source)
                    found += hints
                    error = max(error, relative(distance(expected[name], array), expected[name]))
                    break
            else:
                return None
        return _Explanation(error, tuple(dict.fromkeys(found)))

    def _readings(
        self, name: str, expected: Array, unread: Sequence[str], is_misfed: bool
    ) -> Iterator[tuple[str, Sequence[str], Array]]:
        """Yield each way to read an output, with the buffer that it uses and its hints."""
        dtype = self._dtypes[name]
        for source in sorted(unread, key=lambda each: each != name):
            swap = []
            if source != name:
                first, second = sorted((name, source))
                swap = [
                    f"The outputs '{first}' and '{second}' are swapped. "
                    "Bind buffers by name, not by position."
                ]
            given = self._given[source]
            yield source, swap, misreading.plain_reading(given, expected, dtype)
            for hints, array in misreading.misreadings(name, given, expected, dtype):
                yield source, (*swap, *hints), array
            # Missing values would fit any mistake, so they are not combined with a guess.
            if source == name and not is_misfed:
                omitted = misreading.omissions(name, given, expected, dtype)
                yield from ((source, hints, array) for hints, array in omitted)


def _best_first(found: Sequence[_Explanation]) -> list[str]:
    """List the hints of the best explanation, then those of any that are nearly as good.

    Where a model cares little for its input, many mistakes give nearly the same outputs.
    """
    best, *others = sorted(found)
    close = (each for each in others if each.error <= _AS_CLOSE * best.error + _FP32_NOISE)
    rivals = dict.fromkeys(each.hints for each in close if each.hints != best.hints)
    return [*best.hints, *(f"Or else: {' '.join(hints)}" for hints in rivals)]


def _only_spoils(expected: Tensors, misfed: Tensors) -> bool:
    """Say whether all the floats that a mistake changes become NaN or inf.

    Many faults do that too.
    """
    floats = (n for n, x in expected.items() if is_float(x.dtype) and x.shape == misfed[n].shape)
    changed = [misfed[n][distance(expected[n], misfed[n]) > 0] for n in floats]
    return any(x.size for x in changed) and not any(np.isfinite(x).any() for x in changed)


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
