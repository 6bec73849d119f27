"""One run of the user's command, with `portable.supervisor` at its other end."""

import contextlib
import itertools
import json
import math
import queue
import re
import shutil
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Sequence
from importlib import resources
from typing import Any

import oslex

from trt_bisect.errors import BisectError
from trt_bisect.portable import loader, wire
from trt_bisect.portable.processes import Group, Transcript
from trt_bisect.portable.wire import Frame
from trt_bisect.prose import shortened
from trt_bisect.trials.link.store import Store
from trt_bisect.trials.waiting import POLL_SECONDS, Abandoned

# How long a link may stall: the user's time-out, but within these bounds.
_LEAST_PATIENCE, _MOST_PATIENCE = 3.0, 60.0
_LEAVING_SECONDS = 3
_LAST_LINES, _LONGEST = 4, 400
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
    """Reports that the connection has ended. The message has the command's last words."""


class Connection:
    def __init__(self, command: Sequence[str], is_unwanted: Callable[[], bool]) -> None:
        self._errors = Transcript()
        try:
            self._process = Group(
                # Windows itself would not find conda.bat, and would prefer our own python.exe.
                [shutil.which(command[0]) or command[0], *command[1:], *_FLAGS],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=self._errors.file,
            )
        except OSError as error:
            self._errors.close()
            raise BisectError(
                f"Cannot run {oslex.quote(command[0])}: {error.strerror}. "
                "Give the path of a Python, or a command that starts one."
            ) from None
        self._outbox: queue.SimpleQueue[Frame | bytes | None] = queue.SimpleQueue()
        self._inboxes: dict[int, queue.SimpleQueue[Frame]] = {0: queue.SimpleQueue()}
        self._channels, self._lock = itertools.count(1), threading.Lock()
        assert self._process.stdout
        self._meter, self._printed = wire.Meter(self._process.stdout), bytearray()
        self._sent = self._taken = 0
        """Bytes of frames: those that we have queued, and those that the other side has read."""
        self._moved = self._beat = time.monotonic()
        """When anything but a heartbeat last moved, either way, and when the last one came."""
        self._why_lost: str | None = None
        self._is_closed = False
        for work in (self._write, self._read):
            threading.Thread(target=work, daemon=True).start()
        try:
            program = loader.program(_sources(), "trt_bisect.portable.supervisor")
            self._outbox.put(_FIRST_LINES.format(program).encode())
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
        self._post([Frame(wire.OPEN, channel)])
        return channel

    def kill(self, channel: int) -> None:
        del self._inboxes[channel]
        self._post([Frame(wire.KILL, channel)])

    def send(self, channel: int, message: Any) -> None:
        """Queue a message for a channel's worker, without waiting for the link."""
        self._post(self._store.frames(channel, wire.encode(message)))

    def receive(
        self,
        channel: int,
        is_unwanted: Callable[[], bool],
        timeout: float | None = None,
        work: float | None = None,
    ) -> Frame:
        """Give a channel's next frame. `work` is the seconds for which its worker may be busy."""
        patience = min(max(timeout or math.inf, _LEAST_PATIENCE), _MOST_PATIENCE)
        while not is_unwanted():
            why_lost = self._why_lost  # First, so that no frame before the end is missed.
            with contextlib.suppress(queue.Empty):
                return self._inboxes[channel].get(timeout=POLL_SECONDS)
            if why_lost is not None:
                raise Lost(why_lost)
            if stall := self._stall(patience, math.inf if work is None else max(work, 0)):
                self.lose(stall)
        raise Abandoned

    def lose(self, why: str) -> None:
        with self._lock:
            if self._why_lost is None:
                printed = self._printed + b"\n" + self._errors.new(loader.LAST_BYTES)
                text = printed.decode(errors="replace")
                lines = list(filter(str.strip, _PROMPTS.sub("", text).splitlines()))
                said = " ".join(" ".join(lines[-_LAST_LINES:]).split())
                said = shortened(said[::-1], _LONGEST)[::-1]  # The last words matter most.
                self._why_lost = f"{why}, and it said: {said}" if said else why

    def close(self) -> None:
        """End the command and all that it has started here.

        The supervisor ends its workers when it is told to, when its input ends, or on SIGTERM.
        """
        is_listening = not self.is_lost and hasattr(self, "_store")
        self.lose("it was closed")
        self._is_closed = True
        self._outbox.put(None)
        self._await_end(_LEAVING_SECONDS if is_listening else 0)
        self._process.terminate()
        self._await_end(1)
        self._process.kill()
        self._process.wait()
        self._errors.close()

    def _await_end(self, seconds: float) -> None:
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._process.wait(seconds)

    def _post(self, frames: Iterable[Frame]) -> None:
        with self._lock:
            for frame in frames:
                if self._sent == self._taken:  # Until now there was nothing to move.
                    self._moved = time.monotonic()
                self._sent += frame.size
                self._outbox.put(frame)

    def _stall(self, patience: float, work: float) -> str | None:
        """Say how the link has stalled, if it has. Its heartbeat alone proves too little."""
        if time.monotonic() > self._meter.last_read + patience:
            return f"there was no answer for {patience:g} s"
        if self._taken < self._sent:
            is_stalled = self._beat > self._moved + patience
            return f"it read nothing for {patience:g} s" if is_stalled else None
        # A worker ends itself when its time is up, unless it is frozen.
        return "its worker froze" if self._beat > self._moved + work + patience else None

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
                loader.await_greeting(pipe, self._printed)
                self._outbox.put(json.dumps(_sources()).encode() + b"\n")
                while True:
                    self._deliver(wire.read_frame(self._meter))
            except EOFError as error:
                self._await_end(1)
                status = self._process.returncode
                ended = "ended" if status is None else f"ended with status {status}"
                self.lose(str(error) or f"the command {ended}")

    def _deliver(self, frame: Frame) -> None:
        if frame.kind != wire.ALIVE or frame.number != self._taken:
            self._moved = time.monotonic()
        if frame.kind == wire.ALIVE:
            self._taken, self._beat = frame.number, time.monotonic()
        elif inbox := self._inboxes.get(frame.channel):
            inbox.put(frame)


def _sources() -> dict[str, str]:
    package = resources.files("trt_bisect")
    files = {name: package / f"{name}.py" for name in ("errors", "machine")}
    for file in (package / "portable").iterdir():
        if file.name.endswith(".py") and file.name != "__init__.py":
            files[f"portable.{file.name.removesuffix('.py')}"] = file
    return {f"trt_bisect.{name}": file.read_text("utf-8") for name, file in files.items()}
