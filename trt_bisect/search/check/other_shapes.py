"""Make samples at other shapes of the profile, since an engine can be right at only some.

The engine is built anyway, so what they cost is the reference's time. A few shapes are chosen, and
each is run there once.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from trt_bisect import machine
from trt_bisect.graph import profiles, types
from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.choices.sources import choices_in
from trt_bisect.judge.reference import plain
from trt_bisect.loading.case import Case, Made, blank_sample
from trt_bisect.loading.shape_grid import Space, all_over, few_points, odd_size
from trt_bisect.search.check.unrunnable import flaw_at
from trt_bisect.search.findings import Findings
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import lacks_op, samples_at
from trt_bisect.tensors import FEW_SAMPLES, Profile, Shape, Tensors, first_shapes

# Judging the user's own sample takes about as long as this many plain runs of the reference.
_RUNS_IN_ALL = 48
# So many elements in all tensors take no time to speak of, however small the user's sample is.
_ALWAYS_AFFORDABLE = 2**26
# Indices and rows that near ties have changed take noisy draws at each shape, too.
_COST_OF_CHOICES = 4
_SHARE_OF_MEMORY = 1 / 32


class _Wanted(NamedTuple):
    point: Profile
    instead: Sequence[Profile] = ()
    """What to try if the model does not take it."""
    is_named: bool = False
    """Whether it is a min, opt or max, or in `shapes`, and so must be valid."""


def at_other_shapes(session: Session, findings: Findings) -> list[Made]:
    """Make samples at other shapes that the model takes, smallest first.

    A refused corner is recorded as a flaw.
    """
    case = session.case
    if not (wanted := _wanted(session, findings)):
        return []
    session.target.progress.enter("Trying other shapes")
    like = None if case.is_generated else case.samples[0]
    made = samples_at(case.graph, [each.point for each in wanted], session.reference, like)
    refused = [(x, each) for x, each in zip(wanted, made, strict=True) if not each.expected]
    if refused and not _runs_as_given(session, refused[0][1]):
        return []
    left = [x.instead for x, _ in refused]
    while left := [points for points in left if points]:
        again = samples_at(case.graph, [points[0] for points in left], session.reference, like)
        left = [points[1:] for points, each in zip(left, again, strict=True) if not each.expected]
        made += again
    if refused:
        _explain(refused, session, findings)
    seen = {_key_of(each, case) for each in case.samples}
    found = {_key_of(each.sample, case): each for each in made if each.expected}
    new = (each for key, each in found.items() if key not in seen)
    return sorted(new, key=lambda each: _elements(each.sample))


def _wanted(session: Session, findings: Findings) -> list[_Wanted]:
    case = session.case
    if not case.profiles or not (case.shapes or (case.has_given_profile and case.shapes is None)):
        return []
    if case.shapes is not None:
        at_first = profiles.exact(case.graph.inputs, case.profiles[0], case.samples[0])
        return [_Wanted(at_first | point, is_named=True) for point in case.shapes]
    can_run = not session.target.capabilities.cannot_run
    if case.is_generated and can_run:
        points = all_over(case.graph, case.profiles)
        corners = [x.at(x.corner(end)) for x in _spaces(case) for end in range(3)]
        return [_Wanted(point, is_named=point in corners) for point in points]
    budget, seen = _Budget(case), {_key_of(each, case) for each in case.samples}
    found: dict[str, _Wanted] = {}
    for profile, space in zip(case.profiles, _spaces(case), strict=True):
        corners_here = [space.corner(end) for end in range(3)]
        tied = Space(case.graph, profile, ties_sums=True)
        # With no run on the target, all that is left to check is that the corners are valid.
        for point in few_points(space) if can_run else corners_here:
            for sizes in _ever_smaller(point, space.corner(0)):
                at = space.at(sizes) or tied.at(sizes)
                if not at or _key(at) in seen or _key(at) in found:
                    break
                if budget.spend(at, is_whole=sizes == point):
                    instead = (tied.at(sizes), space.at(_rounder(sizes, space)))
                    others = [each for each in instead if each and each != at]
                    found[_key(at)] = _Wanted(at, others, sizes in corners_here)
                    break
        highest = space.at(corners_here[2])
        if can_run and highest and _key(highest) not in found.keys() | seen:
            findings.record(is_partial=True)
            case.notes.append(
                f"The profile's max, {_in_words(highest)}, is unchecked: it would take far longer "
                "than your inputs. To test it too, list it in `shapes`."
            )
    return list(found.values())


class _Budget:
    """Limits how much the reference may compute for other shapes, in elements of all tensors."""

    def __init__(self, case: Case) -> None:
        self._graph, self._like = case.graph, max(case.samples[:FEW_SAMPLES], key=_elements)
        self._computed = case.graph.producer.keys() - case.graph.data_free(shapes=False)
        self._sizes = self._sizes_at(self._like)
        self._left = max(_ALWAYS_AFFORDABLE, _RUNS_IN_ALL * sum(self._sizes))
        self._left //= _COST_OF_CHOICES if choices_in(case.graph.model, self._like) else 1

    def spend(self, point: Profile, *, is_whole: bool) -> bool:
        """Take a point's cost if it is covered. One that was made smaller leaves room for more."""
        sample = blank_sample(self._graph, point, self._like)
        sizes = self._sizes_at(sample)
        # Shapes that cannot be inferred are taken to grow as the inputs do.
        growth = max(sample[name].size / max(1, self._like[name].size) for name in point)
        cost = max(sum(sizes), growth * sum(self._sizes))
        fits = 4 * max(sizes) <= _SHARE_OF_MEMORY * machine.memory() or growth <= 1
        if is_covered := fits and cost <= self._left / (1 if is_whole else 2):
            self._left -= int(cost)
        return is_covered

    def _sizes_at(self, sample: Tensors) -> list[int]:
        known = types.infer(self._graph.model, sample)
        return [_elements(sample), *(known[n].size or 0 for n in self._computed if n in known)]


def _spaces(case: Case) -> list[Space]:
    return [Space(case.graph, profile) for profile in case.profiles]


def _ever_smaller(point: Shape, low: Shape) -> Iterator[Shape]:
    """Yield the point, and then odd sizes ever nearer to the profile's min."""
    yield point
    for halvings in range(1, max(point, default=0).bit_length()):
        pairs = zip(low, point, strict=True)
        yield tuple(odd_size(least, size, 0.5**halvings) for least, size in pairs)


def _rounder(point: Shape, space: Space) -> Shape:
    """Round each size up to a multiple of the greatest common divisor of its min, opt and max."""
    steps = (math.gcd(*bounds) or 1 for bounds in space.ranges)
    sizes = zip(point, steps, space.ranges, strict=True)
    return tuple(min(-(-size // step) * step, bounds[2]) for size, step, bounds in sizes)


def _runs_as_given(session: Session, refused: Made) -> bool:
    """Say whether the reference runs the user's own sample. If not, the check of that says why."""
    if lacks_op(refused.refusal):
        return False
    try:
        session.reference.run(session.case.graph.model, session.case.samples[0])
    except ReferenceFailed:
        return False
    return True


def _explain(refused: Sequence[tuple[_Wanted, Made]], session: Session, findings: Findings) -> None:
    """Record a refused corner as a flaw of the model, or else note the shapes that are left out.

    Sizes between the corners may need to be multiples of a stride, which no profile can say.
    """
    for wanted, made in (each for each in refused if each[0].is_named):
        if flaw := flaw_at(session.reference, session.case.graph, made.sample, is_made_up=True):
            shapes = {name: bounds[1] for name, bounds in wanted.point.items()}
            findings.record(flaw=replace(flaw, kind="shape", shapes=shapes))
            return
    wanted, made = refused[0]
    session.case.notes.append(
        f"The reference refuses the inputs that were made for {len(refused)} of the shapes, such "
        f"as {_in_words(wanted.point)}, so those are unchecked. It said: {plain(made.refusal)}"
    )


def _key_of(sample: Tensors, case: Case) -> str:
    return _key(profiles.exact(case.graph.inputs, case.profiles[0], sample))


def _key(point: Profile) -> str:
    return repr(sorted(point.items()))


def _in_words(point: Profile) -> str:
    return first_shapes({name: bounds[1] for name, bounds in point.items()})


def _elements(sample: Tensors) -> int:
    return sum(array.size for array in sample.values())
