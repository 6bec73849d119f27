"""Keep the inner tensors that are in memory at once within a budget."""

import math
import tempfile
from collections.abc import Mapping
from numbers import Real
from typing import TypeVar

import numpy as np

from trt_bisect import machine
from trt_bisect.errors import BisectError
from trt_bisect.tensors import Tensors, as_bytes, seek_aligned

_Key = TypeVar("_Key")

# A batch is held several times over: by the target, by the caller, and by the reference.
_SHARE_OF_MEMORY = 1 / 32
# Looking at a tensor costs time by its bytes in the reference, and a build by its nodes. So a model
# is allowed this many bytes for each of its tensors, but in all between the fewest and the most.
_FOR_EACH, _FEWEST, _MOST = 2**20, 2**28, 2**30
_ALIGNMENT = 64
_WORTH_A_FILE = 2**20  # Each one stays open, and a process may open only so many.


class MemoryLimit:
    def __init__(self, most: float | None = None) -> None:
        """Set the limit of one batch to `most` bytes, or by default to a share of the memory."""
        if most is not None and not (isinstance(most, Real) and float(most) > 0):
            raise BisectError(f"max_marked_bytes is {most!r}. Give a positive number, or None.")
        self._is_given, self._most = bool(most), most or machine.memory() * _SHARE_OF_MEMORY

    def in_all(self, tensors: int) -> float:
        """Give how many bytes of one sample's inner tensors to look at, over all batches."""
        return math.inf if self._is_given else min(max(_FEWEST, _FOR_EACH * tensors), _MOST)

    def allow_for(self, memory_bytes: int | None) -> None:
        """Lower the default limit for a target on a smaller machine."""
        if memory_bytes and not self._is_given:
            self._most = min(self._most, memory_bytes * _SHARE_OF_MEMORY)

    def batches(self, sizes: Mapping[_Key, int], most: float = math.inf) -> list[list[_Key]]:
        """Split the tensors, in order, into batches that fit the limit.

        A tensor that is too large by itself is a batch of one.
        """
        batches: list[list[_Key]] = []
        left = 0.0
        for name, size in sizes.items():
            if not batches or size > left:
                batches.append([])
                left = min(self._most, most)
            batches[-1].append(name)
            left -= size
        return batches


def on_disk(tensors: Tensors) -> Tensors:
    """Give the same values, mapped from a file that has no name and goes when they do."""
    plain = {name: x for name, x in tensors.items() if x.size and x.dtype.kind not in "OSU"}
    if sum(x.nbytes for x in plain.values()) < _WORTH_A_FILE:
        return tensors
    try:
        with tempfile.TemporaryFile() as file:
            starts = []
            for array in plain.values():
                starts.append(seek_aligned(file, _ALIGNMENT))
                file.write(as_bytes(array).data)
            file.flush()
            mapped = np.asarray(np.memmap(file, np.uint8, "r"))
    except OSError as error:
        raise BisectError(
            f"The inner tensors fit neither in memory nor in {tempfile.gettempdir()}: {error}. "
            "Set TMPDIR to a larger disk, or use a smaller batch."
        ) from None
    return tensors | {
        name: mapped[start : start + x.nbytes].view(x.dtype).reshape(x.shape)
        for start, (name, x) in zip(starts, plain.items(), strict=True)
    }
