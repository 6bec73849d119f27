"""Our record of the blocks that the other side has kept, so that each is sent once."""

import hashlib
import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import Any

from onnx import ModelProto, TensorProto

from trt_bisect.graph import walk
from trt_bisect.portable import wire
from trt_bisect.portable.wire import Frame

_WORTH_KEEPING = 1024


class Store:
    """Tracks the blocks that the other side keeps, so that they need not be sent again.

    They lie in a file of bounded size, written in a ring. Frames must be sent in the order given.
    """

    def __init__(self, size: int) -> None:
        self._size = size
        self._end = 0
        """Of all that was ever written, as if the file did not wrap."""
        self._starts: dict[bytes, int] = {}
        self._oldest_first: deque[bytes] = deque()

    def frames(self, channel: int, buffers: Sequence[Any]) -> Iterator[Frame]:
        for view in (memoryview(each) for each in buffers):
            for start in range(0, len(view), wire.BLOCK):
                yield self._frame(channel, view[start : start + wire.BLOCK])

    def _frame(self, channel: int, block: memoryview) -> Frame:
        if not _WORTH_KEEPING <= len(block) <= self._size:
            return Frame(wire.DATA, channel, data=block)
        if (digest := hashlib.sha256(block).digest()) in self._starts:
            return Frame(
                wire.RECALL, channel, self._starts[digest] % self._size, b"%d" % len(block)
            )
        left = self._size - self._end % self._size
        start = self._end + (left if len(block) > left else 0)
        self._end, self._starts[digest] = start + len(block), start
        self._oldest_first.append(digest)
        while self._starts[self._oldest_first[0]] < self._end - self._size:
            del self._starts[self._oldest_first.popleft()]
        return Frame(wire.STORE, channel, start % self._size, block)


def cut_at_weights(model: bytes) -> wire.Pieces:
    """Cut a model's bytes at each weight, so that it gives the same blocks in every subgraph."""
    cuts, end = {0, len(model)}, 0
    for weight in _weights(ModelProto.FromString(model)):
        data = weight.raw_data or weight.SerializeToString()
        if len(data) >= _WORTH_KEEPING:
            start = model.find(data, end)
            if (start := model.find(data) if start < 0 else start) >= 0:
                cuts |= {start, end := start + len(data)}
    view, places = memoryview(model), sorted(cuts)
    return wire.Pieces(view[a:b] for a, b in itertools.pairwise(places))


def _weights(model: ModelProto) -> Iterator[TensorProto]:
    for node in walk.every_node(model):
        yield from (each.t for each in node.attribute if each.HasField("t"))
        yield from (each for body in walk.bodies(node) for each in body.initializer)
    yield from model.graph.initializer
