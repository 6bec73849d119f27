"""Work out how far rounding can take each element of a model's outputs from its expected value."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from typing import NamedTuple, TypeVar

import numpy as np
from onnx import ModelProto

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import types
from trt_bisect.judge.difference import Difference, describe, distance, norm
from trt_bisect.judge.error_bound import loss, noise, rounding, typical
from trt_bisect.judge.error_bound.draws import FIRST, FULL, LIGHT, PARTS, Draws, Sums
from trt_bisect.judge.error_bound.estimate import Estimate, Unpassed
from trt_bisect.judge.error_bound.loss import Remainder
from trt_bisect.judge.error_bound.spread import MARGIN, Spread, storage_floor
from trt_bisect.judge.error_bound.sums import plausible
from trt_bisect.judge.error_bound.trend import Trend
from trt_bisect.judge.int8 import Scales
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.tensors import FP16_MAX, Array, Tensors, cast, in_common, is_float, total_bytes
from trt_bisect.trials.progress import Count
from trt_bisect.trials.strands import Lock, aside, lazy

_Result = TypeVar("_Result")


class _Round(NamedTuple):
    draws: int
    lead: float
    """An error of this many times the largest allowance is wrong without more draws."""
    typical_lead: float
    """So is a tensor with a wrong element, if an ordinary one is this many times as far off."""


# The allowance only grows with more draws, so a tensor that passes early has passed.
_ROUNDS = (_Round(FIRST, 20.0, 4.0), _Round(8, 4.0, 3.0), _Round(FULL, 1.0, 1.0))
# Each batch of draws costs each worker a session, but its results must fit in memory.
_BATCH, _SMALL_BYTES = 8, 2**22


class _Unexplained(NamedTuple):
    excess: float
    """Its ratio to the largest trend that rounding explains."""
    limit: float
    """Takes the place of any larger allowance, so that a check of the elements sees the fault."""


class _Excuse(NamedTuple):
    wider: "ElementBound"
    typical: float
    """The norm of the error that the wider bound's sums typically give."""


class ElementBound:
    """Judges a model's outputs on one sample, element by element.

    Any use raises ReferenceFailed if the reference cannot run the model or its noisy copy.
    """

    def __init__(
        self,
        reference: Reference,
        model: ModelProto,
        inputs: Tensors,
        precision: Arithmetic,
        *,
        forgive_overflow: bool = False,
        expected: Tensors | None = None,
        sums: Sums = Sums.NONE,
        scales: Scales | None = None,
    ) -> None:
        """Set it up, and run nothing. `expected` saves a run of the reference."""
        self.reference, self.model, self.inputs = reference, model, inputs
        self.precision, self.scales = precision, scales
        self._forgive_overflow = forgive_overflow
        self._elements = {value.name: types.declared(value).element for value in model.graph.output}
        self._spreads: dict[str, Spread] = {}
        self._estimates: dict[str, Estimate] = {}
        """From the light draws."""
        self._estimated: set[str] = set()
        """The outputs that their estimate has passed. Only then does it count as the allowance."""
        self._trends: dict[str, _Unexplained] = {}
        """For the outputs that were last found wrong by their trend alone."""
        self._given = expected
        self._judging = Lock()
        """Steps that run side by side may share a bound, and must not count a draw twice."""
        self._draws = Draws(reference, model, inputs, precision, sums=sums, scales=scales)
        self._sums_in_fp16 = sums is not Sums.NONE
        self._excused: dict[str, _Excuse] = {}
        """The outputs that only sums in FP16 explain."""
        self._lost: dict[str, Remainder] = {}
        """The outputs that passed only without what long sums lose."""
        self.kept_draws: list[Tensors] = []
        """Each draw so far, with the outputs for which `keeps_draws_of` holds."""
        self.has_weakened_draws = False
        """Whether the model could run only with less noise, whose effect was then scaled up."""
        self.known_faulty: frozenset[str] = frozenset()
        """The outputs that a fault is known to reach. They need no full draws to be failed."""

    def of(
        self,
        model: ModelProto,
        inputs: Tensors,
        *,
        expected: Tensors | None = None,
        sums: Sums = Sums.NONE,
    ) -> "ElementBound":
        """Make a bound on the same terms for another model."""
        return type(self)(
            self.reference,
            model,
            inputs,
            self.precision,
            forgive_overflow=self._forgive_overflow,
            expected=expected,
            sums=sums,
            scales=self.scales,
        )

    def share_runs_of(self, other: "ElementBound") -> None:
        """Spare this new bound the runs that another has made, if that is for the same thing."""
        is_same = other.model is self.model and other.inputs is self.inputs
        if is_same and other.precision == self.precision:
            self._draws, self._given = other._draws, other.expected

    def keeps_draws_of(self, name: str) -> bool:
        return False

    @property
    def expected(self) -> Tensors:
        if isinstance(self._expected, str):
            raise ReferenceFailed(self._expected)
        return self._expected

    @lazy
    def _expected(self) -> Tensors | str:
        """Give the reference's outputs or its refusal, which may have taken as long."""
        try:
            return self._given or self._draws.run_plain()
        except ReferenceFailed as refusal:
            return str(refusal)

    def prepare(self, *, with_typical: bool = False) -> None:
        """Make the runs that need none of the target's results. Their errors wait for `measure`."""
        steps: list[Callable[[], object]] = [lambda: self.expected]
        if not self._spreads:
            steps.append(self._draws.prepare)
        if with_typical and self._draws.width > 1:
            steps.append(lambda: self._noisy.truncates and self._draws.typical)
            steps.append(self._draws.prepare_loss)
        with contextlib.suppress(ReferenceFailed):
            self.reference.runner.schedule.each(steps, lambda step: step())

    def measure(self, actual: Mapping[str, Array], *, quick: bool = False) -> dict[str, Difference]:
        """Judge each output that both sides have. If `quick`, a pass is sure but a fault is not."""
        with self._judging:
            return self._measure(actual, quick=quick)

    def _measure(self, actual: Mapping[str, Array], *, quick: bool) -> dict[str, Difference]:
        actual = aside(partial(in_common, self.expected, actual), total_bytes(actual))
        found, pending = self._measure_lightly(actual)
        pending = [n for n in pending if not (n in self.known_faulty and found[n].is_wrong)]
        unasked = set() if quick or self._sums_in_fp16 else set(pending)
        for each in _ROUNDS[:-1] if quick else _ROUNDS:
            if not pending or self._noisy.is_exact:
                break
            if each.draws == FULL:  # These take fewer runs than the last round does.
                found |= self._excused_by_sums(actual, unasked.intersection(pending))
                unasked.difference_update(pending)
                pending = [name for name in pending if found[name].is_wrong]
            self._draw(pending, each.draws)
            found |= self._differences(actual, pending)
            wrong = (name for name in pending if found[name].is_wrong)
            pending = [name for name in wrong if not self._gross(found[name], actual[name], each)]
        if not quick and (far := [name for name in pending if self._is_nonlinear(name)]):
            self._draw(far, FULL + len(PARTS))
            found |= self._differences(actual, far)
        return found | self._excused_by_sums(actual, {n for n in unasked if found[n].is_wrong})

    def needing_costly_draws(self, actual: Mapping[str, Array]) -> list[str]:
        """List the outputs that light draws cannot pass, if the model is large enough for those."""
        with self._judging:
            if not self._draws.light:
                return []
            _, pending = self._measure_lightly(in_common(self.expected, actual))
            return [n for n in pending if n in self._estimates and self._estimates[n].points]

    def _measure_lightly(self, actual: Tensors) -> tuple[dict[str, Difference], list[str]]:
        """Judge with no new full draw. Give the differences, and the outputs still in doubt."""
        self._excused = {n: x for n, x in self._excused.items() if n not in actual}
        self._lost = {n: x for n, x in self._lost.items() if n not in actual}
        found = self._differences(actual, list(actual))
        # An earlier estimate has judged only the elements, so a trend needs its test too.
        pending = [n for n, x in found.items() if x.is_wrong or (x.trend and n in self._estimated)]
        passed = self._passed_lightly(actual, pending)
        return found | passed, [name for name in pending if name not in passed]

    def _passed_lightly(self, actual: Tensors, names: Sequence[str]) -> dict[str, Difference]:
        """Give the differences of those outputs that light draws can pass."""
        names = [n for n in names if is_float(actual[n].dtype) and not self.keeps_draws_of(n)]
        names = [n for n in names if actual[n].shape == self.expected[n].shape]
        passed: dict[str, Difference] = {}
        left: dict[str, Remainder] = {}

        def judge(name: str) -> Difference | Unpassed:
            expected, rest = self.expected[name], left.get(name)
            tensor, size = (rest.trimmed, rest.size) if rest else (actual[name], 0.0)
            trend = self.trend(name, expected, rest.restored if rest else tensor)
            error, floor = self._error(name, tensor), self.floor(name, expected)
            return self._estimates[name].judge(name, tensor, error, floor, trend, size)

        for count in range(1, LIGHT + 1):
            names = self._draw_lightly(names, count)
            found = dict(zip(names, self._for_each(judge, names), strict=True))
            if count == 1:
                unpassed = [name for name, x in found.items() if isinstance(x, Unpassed)]
                left |= self._after_usual_loss(actual, unpassed)
                found |= zip(left, self._for_each(judge, list(left)), strict=True)
            passed |= {name: x for name, x in found.items() if isinstance(x, Difference)}
            names = [name for name, x in found.items() if x is Unpassed.NEEDS_A_LIGHT_DRAW]
        for name in passed:
            self._estimated.add(name)
            self._trends.pop(name, None)
        return self._with_loss(passed, actual, left)

    def _after_usual_loss(self, actual: Tensors, names: Sequence[str]) -> dict[str, Remainder]:
        errors = self._for_each(lambda name: norm(self._error(name, actual[name])), names)
        scatter = {name: self._estimates[name].usual for name in names}
        near = loss.within_reach(
            self._draws, actual, dict(zip(names, errors, strict=True)), scatter
        )
        return loss.after_usual_loss(self._draws, self.expected, near)

    def _with_loss(
        self, passed: dict[str, Difference], actual: Tensors, left: Mapping[str, Remainder]
    ) -> dict[str, Difference]:
        """Allow for the loss of each output whose remainder passed, and give its whole error."""
        for name in passed.keys() & left.keys():
            self._lost[name], error = left[name], self._error(name, actual[name])
            allowance = np.maximum(self.allowance_so_far(name), error)
            whole = describe(name, self.expected[name], actual[name], error, allowance, 0.0)
            passed[name] = replace(whole, excess=passed[name].excess)
        return passed

    def _draw_lightly(self, names: Sequence[str], count: int) -> list[str]:
        """Bring these outputs to so many light draws, and list those for which that can be done."""
        for name in names:
            self._estimates.setdefault(name, Estimate(self.expected[name]))
        behind = [name for name in names if self._estimates[name].draws < count]
        if behind and (drawn := self._draws.light_draw(count - 1, behind)):
            self._for_each(lambda name: self._estimates[name].add(drawn[name], 1.0), behind)
        each = ((name, self._estimates[name]) for name in names)
        return [name for name, x in each if x.draws >= count and x.has_kept_shape]

    def agrees(self, actual: Mapping[str, Array], *, quick: bool = False) -> bool:
        return not any(each.is_wrong for each in self.measure(actual, quick=quick).values())

    def ever_wider(self, names: Sequence[str], *, quick: bool) -> Iterator["ElementBound"]:
        """Yield this bound after each round of draws, and then the one with sums in FP16."""
        if self._noisy.is_exact:
            yield self
            return
        for each in _ROUNDS[:-1] if quick else _ROUNDS:
            self._draw(names, each.draws)
            yield self
        if not (quick or self._sums_in_fp16 or self._noisy.after_fp16_sums.isdisjoint(names)):
            yield from self._with_lossy_sums.ever_wider(names, quick=False)

    def has_moved(self, name: str) -> Array:
        """Mark the elements that any draw so far has moved."""
        spread = self._spreads.get(name)
        return spread.largest > 0 if spread else np.zeros(self.expected[name].shape, bool)

    def close_to(self, other: Tensors, actual: Tensors, names: Iterable[str]) -> bool:
        """Say whether `actual` would pass if `other` were the expected result.

        In a large model that is estimated, since the full draws would take minutes.
        """
        for name in names:
            if other[name].shape != actual[name].shape:
                return False
            allowed = self.floor(name, other[name])
            if other[name].shape == self.expected[name].shape:
                allowed = allowed + self._likely_allowance(name)
            if (distance(other[name], actual[name]) > allowed).any():
                return False
        return True

    def _likely_allowance(self, name: str) -> Array:
        estimate = self._estimates.get(name)
        if not estimate or not estimate.points:
            return self.allowance(name)
        likely = estimate.likely_allowance(self.floor(name, self.expected[name]))
        return np.asarray(np.maximum(likely, self.allowance_so_far(name)))

    def wrong_mask(self, name: str, actual: Array) -> Array:
        """Mark the elements of an output that are beyond their allowance.

        Call it after `measure`. With the wrong shape, every element is wrong.
        """
        if actual.shape != self.expected[name].shape:
            return np.ones(actual.shape, bool)
        return np.asarray(self._error(name, actual) > self.allowance_so_far(name))

    def allowance(self, name: str) -> Array:
        """Give how far each element of an output may be off, after the full draws."""
        if name in self._excused:
            self._excused[name].wider.allowance(name)
        elif not self._noisy.is_exact:
            self._draw([name], FULL)
        return self.allowance_so_far(name)

    def allowances(self, *, in_full: bool) -> Tensors:
        """Give the allowance of every output.

        Unless `in_full`, it is by the draws made so far, so that nothing is run.
        """
        if in_full and not self._noisy.is_exact:
            self._draw(list(self.expected), FULL)
        return {name: cast(self.allowance_so_far(name), np.float32) for name in self.expected}

    def typical_error(self) -> dict[str, tuple[float, float]]:
        """Give each output's likely relative error, if kernels round and if they truncate."""
        moves = {name: self._relative_move(name) for name in self._estimated.union(self._spreads)}
        by_sums = {name: each.typical for name, each in self._excused.items()}
        by_sums |= {n: x.lost + by_sums.get(n, 0.0) for n, x in self._lost.items()}
        return typical.of_rounding(self._draws, self.expected, moves, by_sums)

    def has_lost_terms(self, name: str) -> bool:
        """Say whether an output passed only without what long sums lose at these very inputs."""
        return name in self._lost

    def _relative_move(self, name: str) -> float:
        spread = self._spreads.get(name) or self._estimates[name]
        return spread.usual / (norm(self.expected[name]) or 1.0)

    def _is_nonlinear(self, name: str) -> bool:
        """Say whether the draws truncate, and move an output too far for that to be in proportion.

        If so, a part of the loss from truncation may move an element more than all of it.
        """
        has_loss = self._noisy.truncates and not self.scales  # INT8's steps dwarf it.
        return has_loss and self._relative_move(name) > typical.PROPORTIONAL

    @property
    def _noisy(self) -> noise.NoisyModel:
        return self._draws.outline

    @lazy
    def _with_fp16_sums(self) -> "ElementBound":
        return self.of(self.model, self.inputs, expected=self.expected, sums=Sums.SCATTER)

    @lazy
    def _with_lossy_sums(self) -> "ElementBound":
        return self.of(self.model, self.inputs, expected=self.expected, sums=Sums.SCATTER_AND_LOSS)

    @property
    def _has_moving_shapes(self) -> bool:
        return any(each.shape_moves is not None for each in self._spreads.values())

    def _excused_by_sums(self, actual: Tensors, names: set[str]) -> dict[str, Difference]:
        """Give the differences of those outputs that sums in FP16 explain."""
        wrong = {
            name: array
            for name, array in actual.items()
            if name in names and name in self._noisy.after_fp16_sums
            if array.shape == self.expected[name].shape
            if np.isfinite(self._error(name, array)).all()
        }
        found: dict[str, Difference] = {}
        if floats := {name: x for name, x in wrong.items() if is_float(x.dtype)}:
            found |= self._excused_by(self._with_fp16_sums, floats)
        integers = (name for name, x in wrong.items() if x.dtype.kind in "iub")
        if steps := {name: wrong[name] for name in integers if not self.keeps_draws_of(name)}:
            found |= self._excused_by(self._with_lossy_sums, steps)
        return found

    def _excused_by(self, wider: "ElementBound", actual: Tensors) -> dict[str, Difference]:
        """Give the differences of those outputs that pass a bound with sums in FP16."""
        fitting = plausible(wider._draws, self.expected, actual, self._error)
        left = {name: each.left for name, each in fitting.items() if each.left}
        tensors = {name: left[name].trimmed if name in left else actual[name] for name in fitting}
        found = ElementBound.measure(wider, tensors) if tensors else {}
        passed = {name: each for name, each in found.items() if not each.is_wrong}
        self._excused |= {name: _Excuse(wider, fitting[name].typical) for name in passed}
        return self._with_loss(passed, actual, left)

    def _differences(self, actual: Tensors, names: Sequence[str]) -> dict[str, Difference]:
        self._trends = {name: x for name, x in self._trends.items() if name not in names}
        found = self._for_each(lambda name: self._difference(name, actual[name]), names)
        return {each.tensor: self._with_trend(each, actual[each.tensor]) for each in found}

    def trend(self, name: str, expected: Array, actual: Array) -> Trend | None:
        """Find a trend in an output's error. INT8 steps have their own test."""
        is_tested = not self.scales and expected.shape == actual.shape
        return Trend.find(expected, actual, self._storage_slack(name)) if is_tested else None

    def _with_trend(self, found: Difference, actual: Array) -> Difference:
        """Fail an output whose elements have passed, if its error has a trend that no draw has."""
        name, expected = found.tensor, self.expected[found.tensor]
        if not found.unequal_elements or not (trend := self.trend(name, expected, actual)):
            return found
        if not found.is_wrong and (spread := self._spreads.get(name)):
            one_sided = self._draws.one_sided(name, expected.shape)
            if (excess := trend.excess(spread.points, one_sided, MARGIN)) > 1:
                limit = trend.limit(expected, actual, self._error(name, actual))
                self._trends[name] = _Unexplained(excess, limit)
                found = self._difference(name, actual)
        return replace(found, trend=(trend.factor, trend.offset))

    def _for_each(self, work: Callable[[str], _Result], names: Sequence[str]) -> list[_Result]:
        def each() -> list[_Result]:
            if self._draws.width == 1 or len(names) <= 1:
                return list(map(work, names))
            with ThreadPoolExecutor(self._draws.width) as threads:
                return list(threads.map(work, names))

        return aside(each, sum(self.expected[name].nbytes for name in names))

    def _difference(self, name: str, actual: Array) -> Difference:
        expected, spread = self.expected[name], self._spreads.get(name)
        moves = spread.shape_moves if spread else None
        shapes = (name, expected.shape, actual.shape)
        if actual.shape != expected.shape:
            excused = (
                moves is not None
                and actual.ndim == expected.ndim
                and (np.abs(np.subtract(actual.shape, expected.shape)) <= MARGIN * moves).all()
            )
            return Difference(*shapes, is_wrong=not excused, is_compared=not excused)
        if np.array_equal(expected, actual):
            return Difference(*shapes, is_wrong=False)
        usual = spread.usual if spread else 0.0
        error = self._error(name, actual)
        found = describe(name, expected, actual, error, self.allowance_so_far(name), usual)
        if found.is_wrong and moves is not None:
            # One element in and another out would shift all between them.
            return Difference(*shapes, is_wrong=False, is_compared=False)
        return found

    def _error(self, name: str, actual: Array) -> Array:
        expected = self.expected[name]
        error = distance(expected, actual)
        slack = self._storage_slack(name)
        if self._forgive_overflow and slack and slack.subnormal:
            with np.errstate(all="ignore"):
                # Sums of a clamped mask and a score land a little short of the limit.
                pegged = cast(actual, np.float32) * np.sign(expected) > FP16_MAX / 2
            error[pegged & (np.abs(expected) > FP16_MAX)] = 0
        return error

    def _storage_slack(self, name: str) -> rounding.Slack | None:
        return rounding.storage_slack(self._elements[name], self.precision)

    def allowance_so_far(self, name: str) -> Array:
        """Give how far each element may be off, by the draws that have been made."""
        allowance = self._drawn_allowance(name)
        return allowance + self._lost[name].excused if name in self._lost else allowance

    def _drawn_allowance(self, name: str) -> Array:
        if name in self._excused:
            return self._excused[name].wider.allowance_so_far(name)
        floor = self.floor(name, self.expected[name])
        if spread := self._spreads.get(name):
            allowance = spread.allowance(floor, has_poles=self._noisy.has_poles)
            return (
                allowance.clip(max=self._trends[name].limit) if name in self._trends else allowance
            )
        if name in self._estimated or name in self.known_faulty:
            return self._estimates[name].allowance(floor, has_poles=False)
        return floor

    def floor(self, name: str, expected: Array) -> Array:
        """Give what storing the result alone may cost."""
        return storage_floor(self._storage_slack(name), expected)

    def _gross(self, difference: Difference, actual: Array, after: _Round) -> bool:
        """Say whether a wrong output is so far off that more draws cannot pass it."""
        name = difference.tensor
        if not self._noisy.is_smooth:
            return False
        if trend := self._trends.get(name):
            return trend.excess > after.lead
        is_comparable = is_float(actual.dtype) and actual.shape == difference.expected_shape
        is_linear = is_comparable and not self._is_nonlinear(name)
        if is_linear and self._spreads[name].typical_excess(actual) > after.typical_lead:
            return True
        if self._noisy.has_poles and 2 * difference.wrong_elements < difference.size:
            return False
        limit = after.lead * self.allowance_so_far(name).max(initial=0)
        return bool(np.isfinite(difference.largest_error) and difference.largest_error > limit)

    def _draw(self, names: Sequence[str], total: int) -> None:
        with self._judging, self.reference.runner.progress.counting("noise draws", total) as count:
            self._draw_up_to(names, count)

    def _draws_of(self, name: str) -> int:
        return self._spreads[name].draws if name in self._spreads else 0

    def _draw_up_to(self, names: Sequence[str], count: Count) -> None:
        total, kept = count.total, list(filter(self.keeps_draws_of, self.expected))
        if not set(kept).isdisjoint(names):  # Their rows belong together, so they share draws.
            names = list(dict.fromkeys([*names, *kept]))
        is_small = sum(self.expected[name].nbytes for name in names) < _SMALL_BYTES
        batch = total if is_small and self._draws.noisy.can_be_shared else _BATCH
        while behind := [name for name in names if self._draws_of(name) < total]:
            count.done = first = min(map(self._draws_of, behind))
            gain, runs = self._draws.make(behind, range(first, min(first + batch, total)))
            self._spreads |= {n: Spread(self.expected[n]) for n in behind if n not in self._spreads}
            self.has_weakened_draws |= gain != 1
            for run in runs:
                self._for_each(partial(self._record, run, gain), behind)
            if kept and kept[0] in behind:
                self.kept_draws += ({name: run[name] for name in kept} for run in runs)

    def _record(self, run: Tensors, gain: float, name: str) -> None:
        self._spreads[name].add(run[name], gain)
