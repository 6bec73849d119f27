"""Test the usual mistakes, and name only those that make the numbers agree."""

import heapq
import itertools
import math
from collections.abc import Container, Iterator, Sequence
from typing import NamedTuple

import numpy as np
from onnx import ModelProto

from trt_bisect.graph import edit
from trt_bisect.judge.difference import distance, gap, norm, relative_gap
from trt_bisect.judge.error_bound.elements import ElementBound
from trt_bisect.judge.extent import leading
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.judge.user_errors.buffers import Buffers, Explanation
from trt_bisect.judge.user_errors.calls import Calls, batch_size
from trt_bisect.judge.user_errors.chance import PLAINLY_WRONG, Chance
from trt_bisect.judge.user_errors.misfeeding import Misfeed, misfeeds
from trt_bisect.judge.user_errors.screening import RUNS_AT_ONCE, Screen
from trt_bisect.tensors import Array, Tensors, is_float, widened
from trt_bisect.trials.strands import lazy

_MOST_MISTAKES_AT_ONCE = 3
# A candidate further off than this is not worth the noisy runs that judge it properly.
_ROUGHLY = 0.25
# The share of the worst output's error that a mistake in feeding may leave.
_LEFT_OVER = 0.5
_MOST_JUDGED = 4
_AS_CLOSE, _FP32_NOISE, _EXACT = 2.0, 1e-6, 1e-4


class _Candidate(NamedTuple):
    error: float
    misfeed: Misfeed
    results: Tensors
    """What the reference gives with that mistake."""
    in_reading: tuple[str, ...] = ()
    """Once it is proved, the hints on reading that go with it."""

    @property
    def mistakes(self) -> int:
        return len(self.misfeed.hints)

    def is_as_close(self, error: float) -> bool:
        return self.error <= _AS_CLOSE * error + _FP32_NOISE


class Hints:
    """Finds the mistakes in feeding or reading an engine that would explain the user's outputs."""

    def __init__(self, bound: ElementBound, calls: Calls) -> None:
        self._reference, self._model, self._calls = bound.reference, bound.model, calls
        self._inputs, self._expected = bound.inputs, bound.expected
        self._batch = batch_size(self._inputs, self._expected)
        self.buffers = Buffers(self._model, calls, self._expected, self._batch)

    def find(self, bound: ElementBound, wrong: Container[str] = ()) -> list[str]:
        """Give the simplest explanation that is about as close as any, then its rivals.

        `bound` is for the right inputs, and says how much rounding to allow. `wrong` names the
        outputs that it is known to fail, which saves judging them again.
        """
        found = self._proved(bound, wrong, is_misfed=False)
        if found and (not found.is_guess or self._chance.is_ruled_out(found.error)):
            return list(found.hints)
        proved: list[_Candidate] = []
        for each in self._candidates:
            if proved and not (
                each.mistakes == proved[0].mistakes and each.is_as_close(proved[0].error)
            ):
                break
            inputs = self._inputs | each.misfeed.changed()
            misfed = bound.of(self._model, inputs, expected=each.results)
            if found := self._proved(misfed, (), is_misfed=True):
                proved.append(each._replace(in_reading=found.hints))
        return _with_rivals([(*each.misfeed.hints, *each.in_reading) for each in proved])

    def _proved(
        self, bound: ElementBound, wrong: Container[str], *, is_misfed: bool
    ) -> Explanation | None:
        """Find the mistakes in reading by which every output is within a bound."""

        def agrees(name: str, array: Array) -> bool:
            if name in wrong and array is self.buffers.plain[name]:
                return False
            return _roughly(bound.expected[name], array) and bound.agrees({name: array})

        try:
            return self.buffers.read_as(bound.expected, agrees, is_misfed=is_misfed)
        except ReferenceFailed:
            return None

    @lazy
    def _candidates(self) -> list[_Candidate]:
        """List the few sets of mistakes in feeding that come near the outputs, the best first.

        A wide bound may pass a part of the truth, so more mistakes are tried unless one is exact.
        """
        found: list[_Candidate] = []
        if not self._chance.is_ruled_out(0):
            return found
        right_items = self._right_items()
        every = misfeeds(self._inputs, self._calls, self._batch, right_items)
        screen = Screen(self._reference, self._wide, self._inputs, self._expected, self._batch)
        least = math.inf
        for count in range(1, _MOST_MISTAKES_AT_ONCE + 1):
            chosen = (each for each in every if len(each.hints) == count)
            passed = screen.passing(chosen, lambda *x: bool(self._read_roughly(*x)), right_items)
            found += heapq.nsmallest(_MOST_JUDGED, self._run(passed), lambda x: x.error)
            if (least := min((each.error for each in found), default=math.inf)) <= _EXACT:
                break
        return sorted(found, key=lambda each: not each.is_as_close(least))

    def _run(self, candidates: Iterator[Misfeed]) -> Iterator[_Candidate]:
        while some := list(itertools.islice(candidates, RUNS_AT_ONCE)):
            feeds = [self._inputs | each.changed() for each in some]
            for each, outcome in zip(
                some, self._reference.run_each(self._wide, feeds), strict=True
            ):
                results = outcome.first
                if results and not _only_spoils(self._expected, results):
                    found = self._read_roughly(results)
                    if found and self._is_telling(found.error, len(each.hints), results):
                        yield _Candidate(found.error, each, results)

    def _is_telling(self, error: float, mistakes: int, results: Tensors) -> bool:
        # A reading may use only a few of the user's bytes, so the results must tell as much.
        own = Chance(self._expected, {name: results[name] for name in self.buffers.plain})
        return all(each.is_ruled_out(error, mistakes, results) for each in (self._chance, own))

    def _read_roughly(self, results: Tensors, items: Array | None = None) -> Explanation | None:
        """Find a reading that is roughly what a mistake in feeding gives, in these items or all."""

        def agrees(name: str, array: Array) -> bool:
            if items is None:
                return _roughly(results[name], array, self._most_left.get(name, math.inf))
            most = self._most_left.get(name, math.inf)
            return _roughly(results[name][items], array[items], most, spare=1)

        return self.buffers.read_as(results, agrees, is_misfed=True)

    @lazy
    def _most_left(self) -> dict[str, float]:
        """Give the error that a mistake may leave in an ordinary element of the worst output."""
        name, expected, actual = self._worst
        return {name: _LEFT_OVER * gap(expected, actual) / math.sqrt(actual.size or 1)}

    def _right_items(self) -> int:
        """Count the items at the start of the batch that are right in the worst output."""
        _, expected, actual = self._worst
        if expected.size != actual.size or expected.size % self._batch or not expected.size:
            return 0
        errors = distance(expected, actual).reshape(self._batch, -1).max(1)
        return leading(errors < PLAINLY_WRONG * errors.max())

    @lazy
    def _worst(self) -> tuple[str, Array, Array]:
        """Give the name of the worst output, with its expected values and the user's, both flat."""
        plain = widened(self.buffers.plain)
        outputs = ((n, self._expected[n].ravel(), x.ravel()) for n, x in plain.items())
        return max(outputs, key=lambda each: relative_gap(*each[1:]))

    @lazy
    def _chance(self) -> Chance:
        return Chance(self._expected, self.buffers.plain)

    @lazy
    def _wide(self) -> ModelProto:
        return edit.widen(self._model)


def _with_rivals(found: Sequence[tuple[str, ...]]) -> list[str]:
    """List the hints of the first explanation, then those of the others.

    Where a model cares little for its input, many mistakes give nearly the same outputs.
    """
    best, *others = dict.fromkeys(found or [()])
    return [*best, *(f"Or else: {' '.join(hints)}" for hints in others)]


def _only_spoils(expected: Tensors, misfed: Tensors) -> bool:
    """Say whether all the floats that a mistake changes become NaN or inf.

    Many faults do that too.
    """
    floats = (n for n, x in expected.items() if is_float(x.dtype) and x.shape == misfed[n].shape)
    changed = [misfed[n][distance(expected[n], misfed[n]) > 0] for n in floats]
    return any(x.size for x in changed) and not any(np.isfinite(x).any() for x in changed)


def _roughly(expected: Array, actual: Array, most: float = math.inf, spare: int = 0) -> bool:
    """Say whether two arrays of one shape are roughly equal.

    Floats must also have a root mean square error of at most `most`. Of other elements, `spare`
    more may differ, as they do at a tie.
    """
    if is_float(expected.dtype):
        error = gap(expected, actual)
        return error <= min(_ROUGHLY * norm(expected), most * math.sqrt(expected.size or 1))
    return bool(np.count_nonzero(distance(expected, actual)) <= _ROUGHLY * expected.size + spare)
