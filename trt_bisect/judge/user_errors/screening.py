"""Rule out mistakes in feeding by one item of the batch each, so that one run tries many."""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import numpy as np
from onnx import ModelProto

from trt_bisect.judge.difference import relative_gap
from trt_bisect.judge.reference import Reference
from trt_bisect.judge.user_errors.misfeeding import Misfeed
from trt_bisect.tensors import Array, Tensors, as_bytes, shapes_of

# Each call of the reference makes a session, and holds all its samples in memory.
RUNS_AT_ONCE = 16
_SAME = 1e-4

Fits = Callable[[Tensors, Array], bool]
"""Says whether the user's outputs are roughly these, in the items with these indices."""


class _Probe(NamedTuple):
    misfeed: Misfeed
    slot: int
    key: bytes
    """Names the item that the mistake puts in that slot."""


class Screen:
    """Sifts the mistakes in feeding one sample. It passes all if the model mixes the items."""

    def __init__(
        self, reference: Reference, wide: ModelProto, inputs: Tensors, expected: Tensors, batch: int
    ) -> None:
        self._reference, self._wide, self._batch = reference, wide, batch
        self._inputs, self._expected = inputs, expected
        self._batched = [
            name for name, x in inputs.items() if x.shape[:1] == (batch,) and x.dtype.kind != "O"
        ]
        self._seen = {digest(inputs)}
        self._results: dict[bytes, Tensors | None] = {}
        """By item. None where its run failed, which another item may have caused."""
        self._is_usable = batch > 1 and self._keeps_items_apart()

    def passing(
        self, misfeeds: Iterable[Misfeed], fits: Fits, first_wrong: int
    ) -> Iterator[Misfeed]:
        """Give the mistakes that may explain the outputs, each effect only once.

        `first_wrong` is the first item with a wrong result, which few mistakes will fit.
        """
        order = list(misfeeds)
        passed, probes, waiting = list[Misfeed](), list[_Probe](), dict[bytes, Tensors]()
        for misfeed in order:
            inputs = self._inputs | misfeed.changed()
            if (key := digest(inputs)) in self._seen:
                continue
            self._seen.add(key)
            if (changed := self._changed_items(inputs)) is None:
                passed.append(misfeed)
            elif changed.all() or fits(self._expected, np.flatnonzero(~changed)):
                slot = first_wrong % self._batch if changed.all() else int(changed.argmax())
                item = {name: inputs[name][slot : slot + 1].copy() for name in self._batched}
                probes.append(_Probe(misfeed, slot, key := digest(item)))
                waiting |= {} if key in self._results else {key: item}
                if len(waiting) == RUNS_AT_ONCE * self._batch:
                    self._run(waiting)
        self._run(waiting)
        passed += (each.misfeed for each in probes if self._fits(each, fits))
        return (each for each in order if each in passed)

    def _changed_items(self, inputs: Tensors) -> Array | None:
        """Mark the items that a mistake changes, or give None if it changes more than items."""
        is_rest_kept = all(inputs[n] is x or n in self._batched for n, x in self._inputs.items())
        if not self._is_usable or not is_rest_kept or shapes_of(inputs) != shapes_of(self._inputs):
            return None
        unequal = (as_bytes(inputs[n]) != as_bytes(self._inputs[n]) for n in self._batched)
        return np.asarray(np.any([x.reshape(self._batch, -1).any(1) for x in unequal], axis=0))

    def _fits(self, probe: _Probe, fits: Fits) -> bool:
        if (result := self._results[probe.key]) is None:
            return True
        outputs = {name: array.copy() for name, array in self._expected.items()}
        for name, array in outputs.items():
            array[probe.slot] = result[name]
        return fits(outputs, np.array([probe.slot]))

    def _run(self, waiting: dict[bytes, Tensors]) -> None:
        """Run the items that are waiting, in full batches, and empty the list."""
        keys = list(waiting)
        groups = [keys[first : first + self._batch] for first in range(0, len(keys), self._batch)]
        feeds = [self._stacked([waiting[key] for key in group]) for group in groups]
        outcomes = self._reference.run_each(self._wide, feeds)
        for group, outcome in zip(groups, outcomes, strict=True):
            self._results |= {key: self._item(outcome.first, n) for n, key in enumerate(group)}
        waiting.clear()

    def _stacked(self, items: list[Tensors]) -> Tensors:
        """Make a whole batch, as a static model needs, by repeating the items."""
        whole = list(itertools.islice(itertools.cycle(items), self._batch))
        return self._inputs | {n: np.concatenate([x[n] for x in whole]) for n in self._batched}

    def _item(self, outputs: Tensors | None, slot: int) -> Tensors | None:
        if not outputs or shapes_of(outputs) != shapes_of(self._expected):
            return None
        return {name: array[slot, ...] for name, array in outputs.items()}

    def _keeps_items_apart(self) -> bool:
        """Say whether item 0 gives the same result in another slot, among other items."""
        if not self._batched or any(x.shape[:1] != (self._batch,) for x in self._expected.values()):
            return False
        first = {name: self._inputs[name][:1] for name in self._batched}
        zeros = {name: np.zeros_like(array) for name, array in first.items()}
        feed = self._stacked([*[zeros] * (self._batch - 1), first])
        moved = self._item(self._reference.run_each(self._wide, [feed])[0].first, -1)
        return moved is not None and all(
            relative_gap(x[0, ...], moved[name]) <= _SAME for name, x in self._expected.items()
        )


def digest(inputs: Tensors) -> bytes:
    found = hashlib.sha256()
    for array in inputs.values():
        found.update(
            repr(array.tolist()).encode() if array.dtype.kind == "O" else as_bytes(array).data
        )
    return found.digest()
