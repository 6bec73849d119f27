"""Stands for `portable.library.Library`, and for the `Build` that it gives, in another Python."""

import re
import struct
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

from onnx import ModelProto

from trt_bisect.errors import BisectError, RuntimeFailure
from trt_bisect.graph import external
from trt_bisect.portable import wire
from trt_bisect.portable.server import WEIGHTS_FILE
from trt_bisect.tensors import Tensors, as_bytes
from trt_bisect.trials.exits import describe_exit
from trt_bisect.trials.link.connection import Connection, Lost
from trt_bisect.trials.link.store import cut_at_weights
from trt_bisect.trials.process import WorkerDied

_MALFORMED = (ValueError, TypeError, KeyError, RecursionError, OverflowError, struct.error)
_SHORTEST_LIMIT = 1e-3
_ALIGNMENT = 4096
# What faulthandler prints before it ends a worker whose time is up.
_TIME_IS_UP = re.compile(rb"Timeout \(\d+:\d\d:[\d.]+\)!\n")


class Proxy:
    """Calls TensorRT's methods in a worker of the other Python.

    A call may raise what the method does, or WorkerDied, TimeoutError, Lost or Abandoned.
    """

    def __init__(self, connection: Connection, is_unwanted: Callable[[], bool]) -> None:
        self.connection, self._channel = connection, connection.open()
        self.is_unwanted = is_unwanted
        self.timeout: float | None = None
        self.seconds_left: float | None = None
        """For work on the other side. The link's time does not count."""
        self._received, self._log = bytearray(), bytearray()
        self._outputs: Tensors = {}
        self._samples: Iterator[Tensors] = iter(())
        self._offsets: dict[tuple[Path, int], int] = {}
        self._folder, self._weight_bytes = "", 0

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, method)

    def begin(self, *arguments: Any) -> "Proxy":
        self._offsets, self._weight_bytes = {}, 0
        self._call("begin", *arguments)
        return self

    def parse(self, model: bytes, folder: str | None) -> Any:
        if folder:
            model = self._with_weights_there(model, Path(folder))
        return self._call("parse", cut_at_weights(model), folder and self._folder)

    def build(self, *arguments: Any, samples: Iterable[Tensors] | None, **keywords: Any) -> Any:
        self._samples = iter(samples or ())
        return self._call(
            "build", *arguments, samples=None if samples is None else True, **keywords
        )

    def run(self, *arguments: Any) -> Any:
        self._outputs, seconds = self._call("run", *arguments)
        return dict(self._outputs), seconds

    def log(self, line: str) -> None:
        self._log += f"{line}\n".encode()

    def new_log(self) -> str:
        log, self._log = self._log, bytearray()
        return log.decode(errors="replace")

    def kill(self) -> None:
        self.connection.kill(self._channel)

    def _with_weights_there(self, model: bytes, folder: Path) -> bytes:
        parsed = ModelProto.FromString(model)
        for weight in external.weights(parsed):
            external.set_folder(weight, folder)
            if (place := external.place(weight)) not in self._offsets:
                data = as_bytes(external.to_array(weight)).data
                pieces = wire.Pieces([data, bytes(-len(data) % _ALIGNMENT)])
                self._folder = self._call("add_weight", pieces)
                self._offsets[place] = self._weight_bytes
                self._weight_bytes += sum(map(len, pieces))
            external.point_at(weight, Path(WEIGHTS_FILE), self._offsets[place])
            external.set_folder(weight, None)
        return bytes(parsed.SerializeToString())

    def _call(self, method: str, *arguments: Any, **keywords: Any) -> Any:
        limit = None if self.seconds_left is None else max(self.seconds_left, _SHORTEST_LIMIT)
        self.connection.send(self._channel, (method, arguments, keywords, limit))
        while (reply := self._receive())[0] == "sample":
            self.connection.send(self._channel, next(self._samples, None))
        kind, content, seconds = reply
        if self.seconds_left is not None:
            self.seconds_left -= seconds
        if kind in ("misuse", "failed"):
            raise (BisectError if kind == "misuse" else RuntimeFailure)(str(content))
        return (self._outputs, content) if kind == "same" else content

    def _receive(self) -> tuple[str, Any, float]:
        try:
            kind, content, seconds = wire.decode(self._read)
            return kind, content, float(seconds)
        except _MALFORMED:
            self.connection.lose(why := "what came back could not be read")
            raise Lost(why) from None

    def _read(self, size: int) -> bytearray:
        while len(self._received) < size:
            frame = self.connection.receive(
                self._channel, self.is_unwanted, self.timeout, self.seconds_left
            )
            if frame.kind == wire.EXITED:
                is_late = self.seconds_left is not None and _TIME_IS_UP.search(self._log)
                raise TimeoutError if is_late else WorkerDied(describe_exit(frame.number))
            (self._log if frame.kind == wire.LOG else self._received).extend(frame.data)
        data, self._received = self._received, self._received[size:]
        del data[size:]
        return data
