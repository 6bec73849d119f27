"""Imitate the usual mistakes with sizes and offsets in copying one input to the GPU."""

import itertools
import math
from collections.abc import Callable, Iterator
from functools import partial
from typing import NamedTuple

import numpy as np

from trt_bisect.judge.user_errors import sizes
from trt_bisect.tensors import Array, as_bytes

Change = Callable[[Array], Array]
# In bytes: those of bitmaps, SIMD code, video decoders and cudaMallocPitch.
_ALIGNMENTS = (4, 8, 16, 32, 64, 128, 256, 512)
_OFFSET = "Check the offset of each item, on both sides of the copy."


class Miscopy(NamedTuple):
    words: str
    """They follow the input's name, and are the same for any input."""
    change: Change
    aside: str = ""


def miscopies(
    array: Array, before: Array | None, batch: int, right_items: int
) -> Iterator[Miscopy]:
    """Yield each mistake. `before` is what the call before has left in the buffer."""
    for copy in sizes.short_copies(array.shape, array.size, array.itemsize, batch, "items"):
        if sizes.is_worth_a_run(copy, array.nbytes, batch, right_items):
            words = f"got only {copy.words}"
            yield Miscopy(words, partial(_cut_short, copy.size, None), copy.aside)
            if before is not None:
                words = f"kept values from the call before, and {words}"
                yield Miscopy(words, partial(_cut_short, copy.size, before), copy.aside)
    if batch > 1 and array.shape[:1] == (batch,):
        yield from itertools.starmap(Miscopy, _misplaced_items(array))
    yield from itertools.starmap(Miscopy, _padded_rows(array))


def _cut_short(size: int, before: Array | None, array: Array) -> Array:
    memory = np.zeros(array.nbytes, np.uint8)
    if before is not None:
        memory[: before.nbytes] = as_bytes(before)[: array.nbytes]
    memory[:size] = as_bytes(array)[:size]
    return memory.view(array.dtype).reshape(array.shape)


def _misplaced_items(array: Array) -> Iterator[tuple[str, Change]]:
    slots, item = np.arange(len(array)), array[0].size
    for words, order in (
        ("item 0 in every slot of the batch", slots * 0),
        ("the last item in every slot of the batch", slots * 0 + slots[-1]),
        ("the items of the batch in reverse order", slots[::-1]),
        ("each item of the batch one slot late", np.roll(slots, 1)),
        ("each item of the batch one slot early", np.roll(slots, -1)),
    ):
        yield f"got {words}. {_OFFSET}", partial(np.take, indices=order, axis=0)
    whole = item * array.itemsize
    yield f"got every item in slot 0 of the batch. {_OFFSET}", partial(_by_item, whole, whole, 0)
    if array.itemsize > 1:
        counted = f"counted in elements where bytes are wanted. {sizes.BY_BYTES}"
        for what, counts in (
            ("size", (item, whole, whole)),
            ("offset in the source", (whole, item, whole)),
            ("offset in the buffer", (whole, whole, item)),
        ):
            yield f"was copied with each item's {what} {counted}", partial(_by_item, *counts)


def _by_item(size: int, source_step: int, target_step: int, array: Array) -> Array:
    """Copy the items one by one into a zeroed buffer. All three counts are in bytes."""
    data, memory = as_bytes(array), np.zeros(array.nbytes, np.uint8)
    for item in range(len(array)):
        memory[item * target_step :][:size] = data[item * source_step :][:size]
    return memory.view(array.dtype).reshape(array.shape)


def _padded_rows(array: Array) -> Iterator[tuple[str, Change]]:
    # A row of an image with its channels last spans two axes.
    axes = 2 if array.ndim > 2 and array.shape[-1] in (3, 4) else 1
    row = math.prod(array.shape[-axes:]) * array.itemsize
    pitches = dict.fromkeys(-(-row // each) * each for each in _ALIGNMENTS)
    for pitch in (each for each in pitches if row < array.nbytes and each > row):
        words = (
            f"was copied from rows that are {pitch} bytes apart, where the engine's are {row}. "
            "Leave the padding out, as cudaMemcpy2D does."
        )
        yield words, partial(_with_pitch, row, pitch)


def _with_pitch(row: int, pitch: int, array: Array) -> Array:
    rows = as_bytes(array).reshape(-1, row)[: array.nbytes // pitch + 1]
    memory = np.pad(rows, [(0, 0), (0, pitch - row)]).ravel()[: array.nbytes]
    return memory.view(array.dtype).reshape(array.shape)
