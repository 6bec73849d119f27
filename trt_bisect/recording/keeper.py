"""Choose which calls to one model are kept, at little cost to the program that makes them.

Any call may turn out to be the last, and each step of a decoder sets a new extreme. Copying a large
cache at every step would take a good part of the step's own time. So once copies have used up
their share of the time, a call's large arrays are only held, and are copied if the next call leaves
a reason to keep it. If the program has written to them by then, the call is dropped.
"""

import random
import threading
import time
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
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


@dataclass(slots=True)
class Taken:
    """The inputs of one call."""

    values: dict[str, Any]
    sizes: Sizes
    glimpses: dict[str, bytes]
    """Of those values that are still the program's own arrays."""
    number: int = 0
    reasons: set[Hashable] | None = None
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
        self._copy_from = time.perf_counter() - _FREE_SECONDS / _SHARE_FOR_COPIES

    def take(self, values: dict[str, Any], sizes: Sizes) -> Taken:
        """Copy or hold a call's inputs, before the model can write to them."""
        copy, began = self._arrays.copy, time.perf_counter()
        if began >= self._copy_from or not (self._is_growing or sizes in self.sizes.counts):
            values = {name: copy(value) for name, value in values.items()}
            self._copy_from += (time.perf_counter() - began) / _SHARE_FOR_COPIES
            return Taken(values, sizes, {})
        large = (name for name, value in values.items() if value.nbytes > _ALWAYS_COPIED_BYTES)
        glimpses = {name: self._arrays.glimpse(values[name]) for name in large}
        values = {name: x if name in glimpses else copy(x) for name, x in values.items()}
        return Taken(values, sizes, glimpses)

    def add(self, call: Taken) -> None:
        """Count a call that has succeeded."""
        with self._lock:
            self.calls = call.number = self.calls + 1
            self._is_growing = call.sizes not in self.sizes.counts
            reasons = call.reasons = {_LAST, *self.sizes.add(call.sizes)}
            if call.number == 1:
                reasons.add(_FIRST)
            # Reservoir sampling: each call so far is as likely as any other to have a place.
            elif (place := int(self._random.random() * (call.number - 1))) < _DRAWN:
                reasons.add(call.number - 2 if call.number - 2 < _DRAWN else place)
            before, self._latest = self._latest, call
            if not call.glimpses:
                self._latest_copy = call
            if before and before.reasons and (left := before.reasons - reasons):
                self._keep(before, left)

    def close(self) -> None:
        """Copy the last call, and let go of the program's arrays."""
        with self._lock:
            last, spare = self._latest, self._latest_copy
            self._latest = self._latest_copy = None
            if last and last.reasons and not self._keep(last, last.reasons) and spare:
                self._keep(spare, {_LAST})

    def samples(self) -> list[dict[str, Any]]:
        """Give copies of the calls that were kept, in order."""
        kept = sorted(dict(self._kept.values()).items())
        return [{n: self._arrays.copy(x) for n, x in each[0].items()} for _, each in kept]

    def _keep(self, call: Taken, reasons: set[Hashable]) -> bool:
        held = {name: self._arrays.copy(call.values[name]) for name in call.glimpses}
        if any(self._arrays.glimpse(held[name]) != call.glimpses[name] for name in held):
            return False
        values = call.values | held
        is_large = sum(value.nbytes for value in values.values()) > _LARGEST_IN_MEMORY
        # A file of its own goes when no reason is left to keep the call.
        self._kept |= dict.fromkeys(
            reasons, (call.number, (Stored if is_large else list)([values]))
        )
        return True
