"""Keep a validation set on disk, so that its size does not count against memory."""

import itertools
import os
import pickle
import tempfile
import threading
import weakref
from collections.abc import Iterable, Sequence
from typing import Any, overload

from trt_bisect.errors import BisectError
from trt_bisect.tensors import FEW_SAMPLES, Tensors


def kept(samples: Iterable[Tensors]) -> Sequence[Tensors]:
    rest = iter(samples)
    first = list(itertools.islice(rest, FEW_SAMPLES + 1))
    return first if len(first) <= FEW_SAMPLES else Stored(itertools.chain(first, rest))


class Joined(Sequence[Tensors]):
    """Some samples and then others, with none read before it is needed."""

    def __init__(self, first: Sequence[Tensors], then: Sequence[Tensors]) -> None:
        self._first, self._then = first, then

    def __len__(self) -> int:
        return len(self._first) + len(self._then)

    @overload
    def __getitem__(self, index: int) -> Tensors: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tensors]: ...
    def __getitem__(self, index: int | slice) -> Any:
        places, count = range(len(self))[index], len(self._first)
        if isinstance(places, range):
            return [self[each] for each in places]
        return self._first[places] if places < count else self._then[places - count]


def joined(first: Sequence[Tensors], then: Sequence[Tensors]) -> Sequence[Tensors]:
    return [*first, *then] if isinstance(first, list) else Joined(first, then)


class Stored(Sequence[Tensors]):
    """Its file has no name, so nothing else can write it, and it goes with this process."""

    def __init__(self, samples: Iterable[Tensors] = ()) -> None:
        self._lock, self._starts = threading.Lock(), list[int]()
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        for sample in samples:
            self.append(sample)

    def append(self, sample: Tensors) -> None:
        self._starts.append(self._file.seek(0, os.SEEK_END))
        try:
            pickle.dump(sample, self._file, pickle.HIGHEST_PROTOCOL)
            self._file.flush()
        except OSError as error:
            raise BisectError(
                f"Sample {len(self)} does not fit in {tempfile.gettempdir()}: {error}. "
                "Set TMPDIR to a larger disk, or give fewer samples."
            ) from None

    def __len__(self) -> int:
        return len(self._starts)

    @overload
    def __getitem__(self, index: int) -> Tensors: ...
    @overload
    def __getitem__(self, index: slice) -> list[Tensors]: ...
    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return [self[each] for each in range(len(self))[index]]
        with self._lock:  # Each worker has a thread that reads from here.
            self._file.seek(self._starts[index])
            return pickle.load(self._file)

    def __reduce__(self) -> tuple[Any, ...]:
        """An executor's machine cannot read the file."""
        return list, (list(self),)
