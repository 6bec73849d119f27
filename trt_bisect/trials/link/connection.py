"""One run of the user's command, with `portable.supervisor` at its other end."""

import contextlib
import itertools
import json
import os
import queue
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Callable, Sequence
from importlib import resources
from typing import IO, Any

from trt_bisect.errors import BisectError
from trt_bisect.portable import loader, wire
from trt_bisect.portable.supervisor import ALIVE_SECONDS
from trt_bisect.portable.wire import Frame
from trt_bisect.trials.link.store import Store
from trt_bisect.trials.process import POLL_SECONDS, Abandoned

SILENT_SECONDS = 12 * ALIVE_SECONDS
_LEAVING_SECONDS = 3
_LAST_BYTES, _LAST_LINES, _LONGEST = 4096, 4, 400
# An interactive Python reads its program line by line, and leaves us the rest of its input.
# So the command gets no argument that a shell on the way would need to have quoted.
_FLAGS = ("-B", "-i")
_FIRST_LINES = (
    '"exit" "1"\n'  # Nothing to Python. It ends a shell that was started in its place.
    "import os, sys; sys.version_info < (3, 6) and (sys.stderr.write("
    "'Python %s is too old: 3.6 is needed.' % sys.version.split()[0]), os._exit(1)); "
    "exec({!a}, {{}})\n"
)
_PROMPTS = re.compile(
    r'>>> ?|^Python \d.*\n?(\[.*\] )?on \w+$|^Type "help".*|^.exit1.$', re.MULTILINE
)


class Lost(Exception):
    """The connection has ended. The message has the command's last words."""


class Connection:
    def __init__(self, command: Sequence[str], is_unwanted: Callable[[], bool]) -> None:
        self._errors = tempfile.TemporaryFile("a+b")  # noqa: SIM115 - closed by close()
        try:
            self._process = subprocess.Popen(
                [*command, *_FLAGS],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors,
                start_new_session=True,  # Ctrl-C is ours to handle.
            )
        except OSError as error:
            self._errors.close()
            raise BisectError(
                f"Cannot run {shlex.quote(command[0])}: {error.strerror}. "
                "Give the path of a Python, or a command that starts one."
            ) from None
        self._outbox: queue.SimpleQueue[Frame | bytes | None] = queue.SimpleQueue()
        self._inboxes: dict[int, queue.SimpleQueue[Frame]] = {0: queue.SimpleQueue()}
        self._channels, self._lock = itertools.count(1), threading.Lock()
        self._heard, self._printed = time.monotonic(), b""
        self._why_lost: str | None = None
        self._is_closed = False
        for work in (self._write, self._read):
            threading.Thread(target=work, daemon=True).start()
        try:
            self._outbox.put(_first_lines())
            self._store = Store(self.receive(0, is_unwanted).number)
        except BaseException:
            self.close()
            raise

    @property
    def is_lost(self) -> bool:
        return self._why_lost is not None

    def open(self) -> int:
        """Start a worker, and give its channel."""
        channel = next(self._channels)
        self._inboxes[channel] = queue.SimpleQueue()
        self._outbox.put(Frame(wire.OPEN, channel))
        return channel

    def kill(self, channel: int) -> None:
        del self._inboxes[channel]
        self._outbox.put(Frame(wire.KILL, channel))

    def send(self, channel: int, message: Any) -> None:
        """Does not wait for the link."""
        buffers = wire.encode(message)
        with self._lock:
            for frame in self._store.frames(channel, buffers):
                self._outbox.put(frame)

    def receive(self, channel: int, is_unwanted: Callable[[], bool]) -> Frame:
        while not is_unwanted():
            why_lost = self._why_lost  # First, so that no frame before the end is missed.
            with contextlib.suppress(queue.Empty):
                return self._inboxes[channel].get(timeout=POLL_SECONDS)
            if why_lost is not None:
                raise Lost(why_lost)
            if time.monotonic() > self._heard + SILENT_SECONDS:
                self.lose(f"there was no answer for {SILENT_SECONDS} s")
        raise Abandoned

    def lose(self, why: str) -> None:
        with self._lock:
            if self._why_lost is None:
                size = os.fstat(self._errors.fileno()).st_size
                self._errors.seek(max(0, size - _LAST_BYTES))
                text = (self._printed + b"\n" + self._errors.read()).decode(errors="replace")
                lines = list(filter(str.strip, _PROMPTS.sub("", text).splitlines()))
                said = " ".join(" ".join(lines[-_LAST_LINES:]).split())[-_LONGEST:]
                self._why_lost = f"{why}, and it said: {said}" if said else why

    def close(self) -> None:
        """The supervisor ends its workers when it is told to, or when its input ends."""
        self.lose("it was closed")
        self._is_closed = True
        self._outbox.put(None)
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(_LEAVING_SECONDS)
        if self._process.poll() is None and sys.platform != "win32":
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._process.kill()
        self._process.wait()
        self._errors.close()

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError), self._process.stdin as pipe:
            while (item := self._outbox.get()) is not None and not self._is_closed:
                if isinstance(item, Frame):
                    wire.write_frame(pipe, item)
                else:
                    pipe.write(item)
                    pipe.flush()
            if hasattr(self, "_store"):  # A process that was forked here holds the pipe open.
                wire.write_frame(pipe, Frame(wire.QUIT))

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            try:
                self._await_greeting(pipe)
                self._outbox.put(json.dumps(_sources()).encode() + b"\n")
                while True:
                    frame, self._heard = wire.read_frame(pipe), time.monotonic()
                    if frame.kind != wire.ALIVE and (inbox := self._inboxes.get(frame.channel)):
                        inbox.put(frame)
            except EOFError as error:
                with contextlib.suppress(subprocess.TimeoutExpired):
                    self._process.wait(1)
                status = self._process.returncode
                ended = "ended" if status is None else f"ended with status {status}"
                self.lose(str(error) or f"the command {ended}")

    def _await_greeting(self, pipe: IO[bytes]) -> None:
        while not self._printed.endswith(loader.GREETING):
            self._printed = self._printed[-_LAST_BYTES:] + wire.exactly(pipe, 1)
        self._printed = b""


def _first_lines() -> bytes:
    return _FIRST_LINES.format(_sources()[loader.__name__] + "\ntake_over()").encode()


def _sources() -> dict[str, str]:
    package = resources.files("trt_bisect")
    files = {name: package / f"{name}.py" for name in ("errors", "machine")}
    for file in (package / "portable").iterdir():
        if file.name.endswith(".py") and file.name != "__init__.py":
            files[f"portable.{file.name.removesuffix('.py')}"] = file
    return {f"trt_bisect.{name}": file.read_text("utf-8") for name, file in files.items()}
