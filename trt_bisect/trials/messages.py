"""Pickles on a pipe, with their arrays beside them.

NumPy asks for huge pages and pickle does not, which makes a large tensor several times quicker.
"""

import operator
import pickle
from collections.abc import Callable, Sequence
from io import BufferedIOBase
from typing import IO, Any, cast

import numpy as np

_LARGE = 2**16


class AskedFor(Sequence[Any]):
    """Stands for items that stay with the sender. The receiver sets `ask`."""

    ask: Callable[[int], Any]

    def __init__(self, count: int) -> None:
        self._count = count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        return self.ask(range(self._count)[operator.index(index)])


def send(pipe: IO[bytes], message: object) -> None:
    buffers: list[memoryview] = []

    def stays_inside(buffer: pickle.PickleBuffer) -> bool:
        if is_large := buffer.raw().nbytes >= _LARGE:
            buffers.append(buffer.raw())
        return not is_large

    content = pickle.dumps(message, pickle.HIGHEST_PROTOCOL, buffer_callback=stays_inside)
    pickle.dump((content, [each.nbytes for each in buffers]), pipe, pickle.HIGHEST_PROTOCOL)
    pipe.writelines(buffers)
    pipe.flush()


def receive(pipe: IO[bytes]) -> Any:
    """Read one message. Raises EOFError or PickleError if the other side has gone."""
    content, sizes = pickle.load(pipe)
    buffers = [np.empty(size, np.uint8).data for size in sizes]
    if any(cast(BufferedIOBase, pipe).readinto(each) < each.nbytes for each in buffers):
        raise EOFError
    return pickle.loads(content, buffers=buffers)
