"""Hold a changed model to the original on inputs that decide otherwise than the user's do.

The samples show one branch of an If, one count of turns and one number of detections. So the
inputs are varied, and the decisions themselves are steered, which reaches those that lie too deep
for that. Only the reference runs, and only for a model whose data decides a shape or a branch.
"""

import random
import time
from collections.abc import Sequence

import numpy as np
from onnx import ModelProto

from trt_bisect.errors import BisectError
from trt_bisect.graph import edit, steering
from trt_bisect.graph.profiles import ranged_by_value
from trt_bisect.graph.steering import Dial
from trt_bisect.judge.memory import on_disk
from trt_bisect.search.oracle import Oracle
from trt_bisect.search.subgraph.known import is_shaped_by_data, known_of
from trt_bisect.search.workarounds.guarding import guarded
from trt_bisect.search.workarounds.judging import Original
from trt_bisect.tensors import Array, Tensors, cast, is_float
from trt_bisect.trials.strands import lazy

_MOST_VARIED, _MOST_STEERED, _MIXTURES = 16, 16, 6
_LONGEST_COUNTS = 8
# A steered Loop may run far longer than the user's does.
_LEAST_SECONDS, _TIMES_USUAL = 5.0, 10
# Outputs that are this close need no error bound.
_CLOSE = 2e-5

_Runs = list[tuple[Tensors, Tensors]]


class FurtherInputs:
    def __init__(self, oracle: Oracle) -> None:
        self._oracle, self._cutter = oracle, oracle.cutter
        self._reference = oracle.session.reference
        self._expected: dict[tuple[Dial, ...], _Runs] = {}
        self._passed: list[ModelProto] = []
        self.count = 0
        """How many inputs the last check that passed had."""

    def agree(self, parts: Sequence[ModelProto]) -> bool:
        """Say whether these models, run in turn, give what the original does wherever that runs."""
        if not is_shaped_by_data(self._cutter) or list(parts) == self._passed:
            return True
        wide = list(map(edit.widen, parts))
        dials = tuple(steering.dials_for(self._model, wide, self._fixed))
        # If the reference does not take the dials, the varied inputs are left.
        if not (runs := self._original_runs(dials)):
            runs = self._original_runs(dials := ())
        values = [sample for sample, _ in runs]
        for part in wide if runs else ():
            results = self.run(steering.steered(part, dials), values)
            if any(each is None for each in results):
                return False
            values = [old | (new or {}) for old, new in zip(values, results, strict=True)]
        if not all(self._is_same(dials, *run, x) for run, x in zip(runs, values, strict=True)):
            return False
        self._passed, self.count = list(parts), len(runs)
        return True

    @lazy
    def _model(self) -> ModelProto:
        return edit.widen(guarded(self._cutter))

    @lazy
    def _seconds(self) -> float:
        """Time a usual run of the model."""
        started = time.monotonic()
        self._reference.run_each(self._model, [self._cutter.sample])
        return time.monotonic() - started

    @lazy
    def _fixed(self) -> set[str]:
        known, cutter = known_of(self._cutter), self._cutter
        computed = cutter.data_free - cutter.constant
        return cutter.constant | {name for name in computed if known.value(name) is not None}

    def _original_runs(self, dials: tuple[Dial, ...]) -> _Runs:
        """List the further inputs that the original can run, each with its outputs."""
        if dials not in self._expected:
            model, sample = steering.steered(self._model, dials), self._cutter.sample
            at_rest = _set(dials, [0] * len(dials))
            samples = [each | at_rest for each in self.varied]
            samples += (sample | _set(dials, each) for each in _settings(dials))
            results = zip(samples, self.run(model, samples), strict=True)
            self._expected[dials] = [(x, outputs) for x, outputs in results if outputs is not None]
        return self._expected[dials]

    @lazy
    def varied(self) -> list[Tensors]:
        """Vary the sample: each kind of change at all inputs of a type, and then at each alone."""
        sample, graph = self._cutter.sample, self._cutter.graph
        # The samples of the proof already span the values that a profile bounds.
        bounded = {n for x in self._cutter.profiles for n in x if ranged_by_value(graph.inputs[n])}
        forms = {name: _other_values(x) for name, x in sample.items() if name not in bounded}
        by_type: dict[str, list[str]] = {}
        for name in forms:
            by_type.setdefault(f"{is_float(sample[name].dtype)} {len(forms[name])}", []).append(
                name
            )
        groups = dict.fromkeys([*map(tuple, by_type.values()), *((name,) for name in forms)])
        changes = (
            {name: forms[name][number] for name in group}
            for group in groups
            for number in range(len(forms[group[0]]))
        )
        return [sample | each for each, _ in zip(changes, range(_MOST_VARIED), strict=False)]

    def run(self, model: ModelProto, samples: Sequence[Tensors]) -> list[Tensors | None]:
        """Give the reference's outputs for each sample, or None where it fails."""
        seconds = _LEAST_SECONDS + _TIMES_USUAL * self._seconds * len(samples)
        try:
            with self._reference.steered(), self._reference.runner.time_limit(seconds):
                outcomes = self._reference.run_each(model, samples)
        except BisectError:
            return [None] * len(samples)
        return [on_disk(each.results[0]) if each.results else None for each in outcomes]

    def _is_same(
        self, dials: Sequence[Dial], sample: Tensors, expected: Tensors, actual: Tensors
    ) -> bool:
        if not expected.keys() <= actual.keys():
            return False
        actual = {name: _where_defined(x, actual[name]) for name, x in expected.items()}
        if all(_is_close(x, actual[name]) for name, x in expected.items()):
            return True
        # The error bound takes many runs, so it is asked only about the rest.
        original = Original(self._oracle, steering.steered(self._model, dials))
        return original.admits(sample, [actual])


def _other_values(x: Array) -> list[Array]:
    """Give values of the same shape that are likely to fall on the other side of a threshold."""
    forms: list[Array] = []
    if is_float(x.dtype):
        wide = cast(x, np.float32)
        beyond = 2 * np.abs(wide[np.isfinite(wide)]).max(initial=0) + 1
        forms = [np.zeros_like(x), wide - beyond, wide + beyond, -wide]
    elif x.dtype == np.bool_:
        forms = [~x, np.zeros_like(x), np.ones_like(x)] if x.size > 1 else [~x]
    elif x.dtype.kind in "iu":
        forms = [np.zeros_like(x), np.ones_like(x)]
        # A few integers may be counts or sizes, and many bytes an image.
        if x.size <= _LONGEST_COUNTS:
            forms += [np.add(x, np.array(step).astype(x.dtype)) for step in (-1, 1, 3)]
        elif x.itemsize == 1:
            forms.append(np.full_like(x, np.iinfo(x.dtype).max))
    return [cast(np.asarray(each), x.dtype) for each in forms]


def _settings(dials: Sequence[Dial]) -> list[tuple[int, ...]]:
    """Choose settings: all dials at their least and most, each alone, and some at random."""
    rng, count = random.Random(0), len(dials)
    together = [(1,) * count, (2,) * count]
    alone = [
        tuple(setting * (each is dial) for each in dials)
        for dial in dials
        for setting in range(1, len(dial.settings))
    ]
    alone = rng.sample(alone, min(len(alone), _MOST_STEERED))
    mixed = (tuple(rng.randrange(len(x.settings)) for x in dials) for _ in range(_MIXTURES))
    return [each for each in dict.fromkeys([*together, *alone, *mixed]) if any(each)]


def _set(dials: Sequence[Dial], settings: Sequence[int]) -> Tensors:
    return {n: x for dial, at in zip(dials, settings, strict=True) for n, x in dial.at(at).items()}


def _where_defined(expected: Array, actual: Array) -> Array:
    """Ignore the elements at which the original gives inf or NaN, as a stabler form need not."""
    if expected.shape != actual.shape or expected.dtype.kind != "f":
        return actual
    return np.where(np.isfinite(expected), actual, expected)


def _is_close(expected: Array, actual: Array) -> bool:
    if expected.shape != actual.shape or expected.dtype.kind != "f":
        return bool(np.array_equal(expected, actual))
    # The median, since a few large values must not hide an error in the others.
    usual = np.median(np.abs(finite)) if (finite := expected[np.isfinite(expected)]).size else 0
    return bool(np.allclose(actual, expected, _CLOSE, _CLOSE * usual, equal_nan=True))
