"""Choose which calls to one model are kept, at little cost to the program that makes them.

Any call may turn out to be the last, and each step of a decoder sets a new extreme. Copying a large
cache at every step would take a good part of the step's own time. So once copies have used up
their share of the time, a call's large arrays are only held, and are copied if the next call leaves
a reason to keep it. If the program has written to them by then, the call is dropped.

A glimpse of a held array misses a small change, such as one new token in a cache of fixed size. So
each call that is copied at once also tests in full whether holding it would have been exact.
"""

import random
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from trt_bisect.loading.stored import Stored
from trt_bisect.recording.sizes import SeenSizes, Sizes

# About how many elements of a held array are read, to see later whether it has changed.
GLIMPSED = 61
_DRAWN = 6
_ALWAYS_COPIED_BYTES = 2**16
_LARGEST_IN_MEMORY = 2**21
_SHARE_FOR_COPIES, _FREE_SECONDS = 0.02, 0.05
_FIRST, _LAST = "first", "last"


class Arrays(NamedTuple):
    """How to handle one library's arrays."""

    copy: Callable[[Any], Any]
    glimpse: Callable[[Any], bytes]
    """Gives a few elements from all over an array."""
    equal: Callable[[Any, Any], bool]


@dataclass(slots=True)
class Taken:
    """The inputs of one call."""

    values: dict[str, Any] | None
    """None if there was no time to copy them, and they cannot be held."""
    sizes: Sizes
    glimpses: dict[str, bytes] = field(default_factory=dict)
    """Of those values that are still the program's own arrays."""
    originals: dict[str, Any] = field(default_factory=dict)
    """The program's own arrays that were copied, and could have been held."""
    number: int = 0
    reasons: set[Hashable] = field(default_factory=set)
    """Why it is kept: it is the first, the last, an extreme, or was drawn for a place."""


class Keeper:
    """Keeps the first call, the last, one for each extreme of each size, and a few at random."""

    def __init__(self, arrays: Arrays) -> None:
        self.calls, self.sizes = 0, SeenSizes()
        self._arrays, self._lock = arrays, threading.Lock()
        self._random = random.Random(0)  # The program's own random numbers must not change.
        self._kept: dict[Hashable, tuple[int, Sequence[dict[str, Any]]]] = {}
        self._latest: Taken | None = None
        self._latest_copy: Taken | None = None
        self._is_growing = False
        self._overwritten: set[str] = set()
        self._next_place: Hashable = _FIRST
        self._copy_from = time.perf_counter() - _FREE_SECONDS / _SHARE_FOR_COPIES

    def take(self, values: dict[str, Any], sizes: Sizes, can_hold: Callable[[str], bool]) -> Taken:
        """Copy or hold a call's inputs, before the model can write to them.

        `can_hold` says whether the memory of an input lasts for as long as its array does.
        """
        copy, began = self._arrays.copy, time.perf_counter()
        large = [name for name, value in values.items() if value.nbytes > _ALWAYS_COPIED_BYTES]
        held = {n: values[n] for n in large if n not in self._overwritten and can_hold(n)}
        is_new = not (self._is_growing or sizes in self.sizes.counts)
        if began >= self._copy_from or is_new or self._next_place is not None:
            values = {name: copy(value) for name, value in values.items()}
            self._count_time(began)
            return Taken(values, sizes, originals=held)
        if len(held) < len(large):
            return Taken(None, sizes)
        values = {name: x if name in held else copy(x) for name, x in values.items()}
        return Taken(values, sizes, {name: self._arrays.glimpse(x) for name, x in held.items()})

    def add(self, call: Taken) -> None:
        """Count a call that has succeeded."""
        with self._lock:
            self.calls = call.number = self.calls + 1
            self._is_growing = call.sizes not in self.sizes.counts
            call.reasons = {_LAST, self._next_place, *self.sizes.add(call.sizes)} - {None}
            # Reservoir sampling: each call after the first is as likely as any to have a place.
            place = int(self._random.random() * call.number)
            place = call.number - 1 if call.number <= _DRAWN else place
            self._next_place = place if place < _DRAWN else None
            self._follow_with(call)

    def close(self) -> None:
        """Copy the last call, and let go of the program's arrays."""
        with self._lock:
            self._follow_with(Taken(None, ()))
            self._latest = self._latest_copy = None

    def samples(self) -> list[dict[str, Any]]:
        """Give copies of the calls that were kept, in order."""
        kept = sorted(dict(self._kept.values()).items())
        return [{n: self._arrays.copy(x) for n, x in each[0].items()} for _, each in kept]

    def _count_time(self, began: float) -> None:
        self._copy_from += (time.perf_counter() - began) / _SHARE_FOR_COPIES

    def _follow_with(self, call: Taken) -> None:
        """Keep the call before this one, for the reasons that this one does not take over."""
        before, self._latest, spare = self._latest, call, self._latest_copy
        if call.values is not None and not call.glimpses:
            self._latest_copy = call
        if not before:
            return
        if before.originals and (copies := before.values):
            began, originals, before.originals = time.perf_counter(), before.originals, {}
            equal = self._arrays.equal
            self._overwritten.update(n for n, x in originals.items() if not equal(x, copies[n]))
            self._count_time(began)
        if (left := before.reasons - call.reasons) and not self._keep(before, left) and spare:
            left = {x for x in left & spare.reasons if self._kept.get(x, (0,))[0] < spare.number}
            self._keep(spare, left)

    def _keep(self, call: Taken, reasons: set[Hashable]) -> bool:
        if not reasons or call.values is None or not self._overwritten.isdisjoint(call.glimpses):
            return False
        held = {name: self._arrays.copy(call.values[name]) for name in call.glimpses}
        if any(self._arrays.glimpse(held[name]) != call.glimpses[name] for name in held):
            self._overwritten.update(held)
            return False
        values = call.values | held
        is_large = sum(value.nbytes for value in values.values()) > _LARGEST_IN_MEMORY
        # A file of its own goes when no reason is left to keep the call.
        self._kept |= dict.fromkeys(
            reasons, (call.number, (Stored if is_large else list)([values]))
        )
        return True
