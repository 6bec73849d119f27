"""What passes between two Pythons: JSON and the bytes of arrays, and never a pickle.

Each worker has a channel, which carries messages. Frames share one pair of streams among them.
"""

import json
import struct
import time
import zlib
from typing import IO, Any, Callable, List, NamedTuple, Union

# To the supervisor. STORE is DATA that is also kept at an offset, and RECALL stands for that.
OPEN, KILL, STORE, RECALL, QUIT = range(5)
# From it. DATA goes both ways. ALIVE has the number of bytes of frames that it has read.
DATA, READY, ALIVE, LOG, EXITED = range(5, 10)

BLOCK = 2**18
"""The most that a frame holds."""
_PIECE = 2**15
_FRAME, _NUMBER = struct.Struct("<BIqI"), struct.Struct("<I")


class Frame(NamedTuple):
    kind: int
    channel: int = 0
    number: int = 0
    data: Any = b""

    @property
    def size(self) -> int:
        """Its bytes on the stream."""
        return _FRAME.size + _NUMBER.size + len(self.data)


class Meter:
    """Reads a stream a little at a time, so that a slow link can be told from one that stalls."""

    def __init__(self, stream: IO[bytes]) -> None:
        self._stream, self.count, self.last_read = stream, 0, time.monotonic()

    def read(self, size: int) -> bytes:
        pieces = []
        for start in range(0, size, _PIECE):
            pieces.append(exactly(self._stream, min(_PIECE, size - start)))
            self.count, self.last_read = self.count + len(pieces[-1]), time.monotonic()
        return b"".join(pieces)


class Pieces(List[Any]):
    """Bytes, cut where the same piece is likely to be sent again. They arrive joined."""


def write_frame(stream: IO[bytes], frame: Frame) -> None:
    head = _FRAME.pack(frame.kind, frame.channel, frame.number, len(frame.data))
    stream.write(head + _NUMBER.pack(zlib.crc32(frame.data, zlib.crc32(head))))
    stream.write(frame.data)
    stream.flush()


def read_frame(stream: Union[IO[bytes], Meter]) -> Frame:
    """Raises EOFError if the stream has ended, or is garbled."""
    head, checksum = exactly(stream, _FRAME.size), exactly(stream, _NUMBER.size)
    kind, channel, number, size = _FRAME.unpack(head)
    data = exactly(stream, size) if size <= BLOCK else b""
    if _NUMBER.pack(zlib.crc32(data, zlib.crc32(head))) != checksum:
        raise EOFError("something else wrote to the stream")
    return Frame(kind, channel, number, data)


def exactly(stream: Union[IO[bytes], Meter], size: int) -> bytes:
    data = stream.read(size)
    if len(data) < size:
        raise EOFError
    return data


def encode(message: Any) -> List[Any]:
    """Gives buffers to send in turn."""
    import numpy as np  # The supervisor does without it.

    buffers: List[Any] = []

    def plain(value: Any) -> Any:
        if isinstance(value, np.ndarray):
            buffers.append(np.ascontiguousarray(value).reshape(-1).view(np.uint8).data)
            return {"array": [value.dtype.str, value.shape, value.nbytes]}
        if isinstance(value, (bytes, Pieces)):
            pieces = value if isinstance(value, Pieces) else [value]
            buffers.extend(pieces)
            return {"bytes": sum(map(len, pieces))}
        if isinstance(value, dict):
            return {"dict": [[key, plain(each)] for key, each in value.items()]}
        if isinstance(value, (tuple, range)):
            return {"tuple": list(map(plain, value))}
        if isinstance(value, list):
            return list(map(plain, value))
        return value.item() if isinstance(value, np.generic) else value

    text = json.dumps(plain(message)).encode()
    return [_NUMBER.pack(len(text)), text, *buffers]


def decode(read: Callable[[int], Any]) -> Any:
    """`read` gives so many bytes. Raises ValueError or the like for what `encode` does not make."""
    import numpy as np

    def whole(value: Any) -> Any:
        if isinstance(value, list):
            return list(map(whole, value))
        if not isinstance(value, dict):
            return value
        ((kind, content),) = value.items()
        if kind == "array":
            dtype, shape, size = content
            if np.dtype(dtype).kind not in "biuf":
                raise ValueError("an array holds no numbers")
            return (np.frombuffer(read(size), dtype) if size else np.empty(0, dtype)).reshape(shape)
        if kind == "bytes":
            return bytes(read(content))
        return {k: whole(x) for k, x in content} if kind == "dict" else tuple(map(whole, content))

    return whole(json.loads(bytes(read(_NUMBER.unpack(read(_NUMBER.size))[0]))))
