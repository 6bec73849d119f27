"""A worker in another Python: it calls the methods of `Library` and `Build` that it is asked to.

A request is (method, arguments, keywords, seconds). The reply is (kind, content, seconds spent),
and the kind is "done", "same" (as the last run's outputs), "failed" or "misuse". In calibration
it may first send "sample", and gets the next one, or None.
"""

import faulthandler
import sys
import time
import traceback
from pathlib import Path
from typing import IO, Any, Dict, Iterator, Optional, Tuple

from trt_bisect.errors import BisectError, RuntimeFailure
from trt_bisect.portable import wire
from trt_bisect.portable.library import Library
from trt_bisect.portable.processes import die_quietly_and_with_parent

WEIGHTS_FILE = "weights"


def main(incoming: IO[bytes], outgoing: IO[bytes], _: object) -> None:
    die_quietly_and_with_parent()
    server = _Server(incoming, outgoing, Path(sys.argv[1]))
    while True:
        server.serve(*server.receive())


class _Server:
    def __init__(self, incoming: IO[bytes], outgoing: IO[bytes], folder: Path) -> None:
        self._incoming, self._outgoing, self._folder = incoming, outgoing, folder
        self._library = Library()
        self._build: Any = None
        self._last: Any = None

    def receive(self) -> Any:
        return wire.decode(lambda size: wire.exactly(self._incoming, size))

    def serve(
        self, method: str, arguments: Any, keywords: Dict[str, Any], seconds: Optional[float]
    ) -> None:
        """The time limit is kept here, so that a slow link is never taken for a hang."""
        started = time.monotonic()
        if seconds:  # Its watchdog needs neither a signal nor Python's global lock.
            faulthandler.dump_traceback_later(seconds, exit=True)
        try:
            kind, content = self._call(method, arguments, keywords)
        except BisectError as error:
            kind, content = "misuse", str(error)
        except RuntimeFailure as error:
            kind, content = "failed", str(error)
        except AttributeError as error:  # A gap in our use of this release is no node's fault.
            kind, content = "misuse", f"This TensorRT is not supported: {error}. Please report it."
        except Exception as error:
            traceback.print_exc()
            kind, content = "failed", f"{type(error).__name__}: {error}"
        faulthandler.cancel_dump_traceback_later()
        self._send(kind, content, time.monotonic() - started)

    def _call(self, method: str, arguments: Any, keywords: Dict[str, Any]) -> Tuple[str, Any]:
        if method == "start":
            return "done", self._library.start(*arguments)
        if method == "add_weight":
            return "done", self._add_weight(*arguments)
        if method in ("begin", "end"):
            self._build = self._last = None
            if self._folder.exists():
                (self._folder / WEIGHTS_FILE).write_bytes(b"")
            self._build = self._library.begin(*arguments) if method == "begin" else None
            return "done", None
        if keywords.get("samples"):
            keywords["samples"] = self._samples()
        result = getattr(self._build, method)(*arguments, **keywords)
        if method == "run":
            last, self._last = self._last, wire.encode(result[0])
            if last == self._last:
                return "same", result[1]
        return "done", result

    def _add_weight(self, data: bytes) -> str:
        self._folder.mkdir(mode=0o700, exist_ok=True)
        with (self._folder / WEIGHTS_FILE).open("ab") as file:
            file.write(data)
        return str(self._folder)

    def _samples(self) -> Iterator[Any]:
        while True:
            self._send("sample", None, 0)
            sample = self.receive()
            if sample is None:
                return
            yield sample

    def _send(self, *message: Any) -> None:
        self._outgoing.writelines(wire.encode(message))
        self._outgoing.flush()
