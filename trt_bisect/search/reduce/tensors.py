"""Passes that make inputs, weights and the profile smaller."""

import itertools
from collections.abc import Hashable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

from trt_bisect.graph import Graph, profiles, resize
from trt_bisect.graph.profiles import Place
from trt_bisect.graph.resize import Slot
from trt_bisect.search.fault import Fault
from trt_bisect.search.minimise import Gain, Minimiser
from trt_bisect.search.reduce.editor import Editor
from trt_bisect.search.subgraph import Subgraph, TestCase
from trt_bisect.tensors import Shape

# Which dimensions must move together is found by asking the reference, at most this many times
# for each size. That needs no knowledge of any op.
_MOST_GROUPS = 48


class _Shrink(NamedTuple):
    """Takes a group of slots from one size to another, and keeps the position `at` of each axis."""

    group: Sequence[Slot]
    size: int
    new: int
    at: int = 0

    @property
    def key(self) -> Hashable:
        """Name it in a way that holds after these or other slots have shrunk."""
        return tuple((slot.tensor, slot.index) for slot in self.group), self.new


def make_static(editor: Editor) -> None:
    editor.first([editor.cutter.test_case(Subgraph(editor.cutter.whole.nodes, static=True))])


def narrow_profile(editor: Editor) -> None:
    test_case = editor.best.test_case
    if len(test_case.profiles) != 1:
        return
    declarations = editor.cutter.graph.inputs
    for group in profiles.dynamic_groups(test_case.profiles[0], declarations):
        if not profiles.ranged_by_value(declarations[group[0][0]]):
            while editor.first(_narrower(editor.best.test_case, group)):
                pass


def shrink_all_dimensions(editor: Editor) -> None:
    if fault := at_smallest(editor):
        editor.keep(fault)


def at_smallest(editor: Editor) -> Fault | None:
    """Try the smallest sizes that are valid. Many faults need no size, which one build shows."""
    return editor.failing(_smallest_valid(editor))


def shrink_dimensions(editor: Editor) -> None:
    """Shrink one group of each size, side by side, and merge those. Repeat while that gains."""
    refused: set[Hashable] = set()
    while True:
        start = editor.best.test_case
        minimiser = Minimiser(editor.schedule, partial(_failing_with, editor, start))
        sizes = sorted({slot.size for slot in _slots(start)}, reverse=True)
        apart, taken = [], set[Slot]()
        for gain in editor.schedule.each(sizes, partial(_shrunk, editor, minimiser, refused)):
            if gain and taken.isdisjoint(group := gain.items[0].group):
                apart.append(gain)
                taken.update(group)
        if not (merged := minimiser.merged(apart)):
            return
        editor.keep(merged.result)


def _narrower(test_case: TestCase, group: Sequence[Place]) -> Iterator[TestCase]:
    """Yield the test case with another min, opt, max and actual size for one dimension."""
    (name, axis), profile = group[0], test_case.profiles[0] if test_case.profiles else {}
    if name not in profile:
        return
    actual = test_case.inputs[name].shape[axis]
    now = low, usual, high, _ = (*profiles.bounds_at(profile, group[0]), actual)
    order = sorted(set(now))
    candidates: list[Shape] = [(size,) * 4 for size in (1, 2, actual)]
    # A fault may turn on which of them are equal, and 1 is often a special case.
    candidates += [tuple(first + order.index(size) for size in now) for first in (1, 2)]
    candidates.append(tuple(-(-size // 2) for size in now))
    candidates.append((min(usual, actual), usual, max(usual, actual), actual))
    candidates += [(low, actual, actual, actual), (actual, actual, high, actual)]
    for sizes in dict.fromkeys(candidates):
        if sizes[3] <= actual:
            model, inputs = test_case.model, test_case.inputs
            yield TestCase(*resize.with_range(model, inputs, profile, group, sizes))


def _smallest_valid(editor: Editor) -> TestCase:
    test_case = editor.best.test_case
    done: set[int] = set()
    while left := {slot.size for slot in _slots(test_case)} - done:
        size = max(left)
        candidates = (
            _resized(test_case, group, size, smaller, 0)
            for group in _groups(editor, size, test_case)
            for smaller in _possible_sizes(group, size)[:1]
        )
        if valid := next(filter(editor.oracle.valid, candidates), None):
            test_case = valid
        else:
            done.add(size)
    return test_case


def _groups(editor: Editor, size: int, test_case: TestCase) -> Iterator[Sequence[Slot]]:
    """Yield sets of slots that can shrink together: all of this size, then the smallest sets."""
    every = _slots(test_case)
    equal = [slot for slot in every if slot.size == size]
    # A Reshape may split the dimension into factors, or merge it with others.
    others = (slot for slot in every if slot.is_entry and slot.size != size)
    related = [slot for slot in others if not max(size, slot.size) % min(size, slot.size)]
    few = (x for n in (1, 2, 3) for x in itertools.combinations(equal + related, n))
    with_one_more = ([*equal, slot] for slot in related)
    subsets = itertools.chain([equal], with_one_more, (x for x in few if x[0] in equal))
    found: list[set[Slot]] = []
    for group in itertools.islice(subsets if equal else (), _MOST_GROUPS):
        smaller = [each for each in _possible_sizes(group, size) if 2 * each <= size][-1:]
        if not smaller or any(known.issubset(group) for known in found):
            continue
        if editor.oracle.valid(_resized(test_case, group, size, smaller[0], 0)):
            found.append(set(group))
            yield group


def _slots(test_case: TestCase) -> list[Slot]:
    return list(resize.slots(Graph(test_case.model), test_case.profiles))


def _possible_sizes(group: Sequence[Slot], size: int) -> list[int]:
    return [new for new in range(1, size) if not any(slot.size * new % size for slot in group)]


def _shrunk(
    editor: Editor, minimiser: Minimiser[_Shrink, Fault], refused: set[Hashable], size: int
) -> Gain[_Shrink, Fault] | None:
    """Shrink the first group of this size that will go, as far as it will."""
    places, offered = _positions(editor, size), list[tuple[_Shrink, Sequence[int]]]()

    def attempt(shrink: _Shrink) -> Gain[_Shrink, Fault] | None:
        return editor.schedule.first([[shrink._replace(at=x)] for x in places], minimiser.attempt)

    def candidates() -> Iterator[_Shrink]:
        for group in _groups(editor, size, editor.best.test_case):
            for new, smaller in _first_tries(group, size):
                if (shrink := _Shrink(group, size, new)).key not in refused:
                    offered.append((shrink, smaller))
                    yield shrink

    count, first = editor.schedule.position(candidates(), attempt) or (len(offered), None)
    refused.update(shrink.key for shrink, _ in offered[:count])
    if not first:
        return None
    (shrink, smaller), gains = offered[count], [first]
    editor.schedule.least(
        range(len(smaller)), lambda n: attempt(shrink._replace(new=smaller[n])), gains.append
    )
    refused.update(shrink._replace(new=new).key for new in range(gains[-1].items[0].new))
    return gains[-1]


def _failing_with(editor: Editor, start: TestCase, shrinks: Sequence[_Shrink]) -> Fault | None:
    for each in shrinks:
        start = _resized(start, *each)
    return editor.failing(start)


def _first_tries(group: Sequence[Slot], size: int) -> list[tuple[int, Sequence[int]]]:
    """List new sizes, each with those left to bisect if it works.

    If neither half nor one less works, the fault needs this very size.
    """
    news = _possible_sizes(group, size)
    middle = (len(news) - 1) // 2
    return [
        *((new, ()) for new in news[:2]),
        (news[middle], news[2:middle]),
        (news[-1], news[len(news) // 2 : -1]),
    ]


def _positions(editor: Editor, size: int) -> list[int]:
    """List where, along an axis of this size, the values that bring out the fault may lie."""
    first = next(iter(editor.best.trial.wrong), None)
    if first is None or first.worst is None or 2 * first.wrong_elements > first.size:
        return [0]
    along = zip(first.worst.index, first.expected_shape, strict=True)
    return list(dict.fromkeys(index for index, length in along if length == size)) or [0, size]


def _resized(start: TestCase, group: Sequence[Slot], size: int, new: int, keep: int) -> TestCase:
    sizes = {slot: slot.size * new // size for slot in group}
    return TestCase(*resize.resized(Graph(start.model), start.inputs, start.profiles, sizes, keep))
