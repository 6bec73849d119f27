"""The process that the user's command starts. It runs the workers, and they end with it.

It never loads TensorRT, so it outlives a crash, and so do the weights that it has been sent.
"""

import contextlib
import json
import os
import shutil
import signal
import sys
import tempfile
import threading
import time
import uuid
from io import BufferedReader
from pathlib import Path
from typing import IO, Callable, Dict

from trt_bisect import machine
from trt_bisect.portable import loader, wire
from trt_bisect.portable.processes import Transcript, start_worker
from trt_bisect.portable.wire import Frame

_ALIVE_SECONDS = 0.5
_LARGEST_STORE = 8 * 2**30
_ENDINGS = [each for each in signal.Signals if each.name in ("SIGTERM", "SIGHUP")]
_FLAGS = {"isolated": "-I", "ignore_environment": "-E", "no_user_site": "-s", "no_site": "-S"}


def main(incoming: IO[bytes], outgoing: IO[bytes], sources: Dict[str, str]) -> None:
    lock, leaving, meter = threading.Lock(), threading.Event(), wire.Meter(incoming)

    def send(frame: Frame) -> None:
        try:
            with lock:
                if not leaving.is_set():
                    wire.write_frame(outgoing, frame)
        except OSError:
            os.kill(os.getpid(), signal.SIGTERM)

    def keep_alive() -> None:
        while True:
            time.sleep(_ALIVE_SECONDS)
            send(Frame(wire.ALIVE, number=meter.count))

    for each in _ENDINGS:
        signal.signal(each, _leave)
    workers: Dict[int, _Worker] = {}
    try:
        # A file with no name is gone with the process, however that ends. It may be in memory.
        with tempfile.TemporaryFile() as store, contextlib.suppress(EOFError):
            room = min(shutil.disk_usage(tempfile.gettempdir()).free, machine.memory()) // 4
            send(Frame(wire.READY, number=min(room, _LARGEST_STORE)))
            threading.Thread(target=keep_alive, daemon=True).start()
            for kind, channel, number, data in iter(lambda: wire.read_frame(meter), _QUIT):
                if kind == wire.OPEN:
                    workers[channel] = _Worker(channel, sources, send)
                elif kind == wire.KILL:
                    workers.pop(channel).kill()
                else:
                    workers[channel].write(_through(store, kind, number, data))
    finally:
        leaving.set()  # A worker that we kill must not be reported as a crash.
        for each in _ENDINGS:
            signal.signal(each, signal.SIG_IGN)
        for worker in workers.values():
            worker.kill()


_QUIT = Frame(wire.QUIT)


def _leave(*_: object) -> None:
    sys.exit()


def _through(store: IO[bytes], kind: int, offset: int, data: bytes) -> bytes:
    if kind != wire.DATA:
        store.seek(offset)
    if kind == wire.STORE:
        store.write(data)
    return store.read(int(data)) if kind == wire.RECALL else data


class _Worker:
    def __init__(
        self, channel: int, sources: Dict[str, str], send: Callable[[Frame], None]
    ) -> None:
        self._channel, self._send, self._log = channel, send, Transcript()
        # The worker makes it only for a model that is too large to be one message.
        self._folder = Path(tempfile.gettempdir(), f"trt_bisect-{uuid.uuid4().hex}")
        text = loader.program(sources, "trt_bisect.portable.server")
        flags = [flag for name, flag in _FLAGS.items() if getattr(sys.flags, name)]
        command = [sys.executable, *flags, "-B", "-u", "-c", text, str(self._folder)]
        self._process = start_worker(command, self._log.file)
        assert self._process.stdin
        self._requests = self._process.stdin
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        self._reaper.start()
        threading.Thread(target=self._relay, args=[self._process.stdout], daemon=True).start()
        self.write(json.dumps(sources).encode() + b"\n")

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # If it is dead, the relay says how it died.
            self._requests.write(data)
            self._requests.flush()

    def kill(self) -> None:
        if self._reaper.is_alive():
            self._process.kill()
        self._reaper.join()
        with contextlib.suppress(OSError):
            self._requests.close()

    def _reap(self) -> None:
        self._process.wait()
        self._process.kill()  # What it started would hold the pipe open.
        shutil.rmtree(self._folder, ignore_errors=True)

    def _relay(self, replies: BufferedReader) -> None:
        with contextlib.closing(self._log), replies:
            with contextlib.suppress(EOFError):
                loader.await_greeting(replies, bytearray())  # A sitecustomize.py may print.
            for data in iter(lambda: replies.read1(wire.BLOCK), b""):
                self._send_log()
                self._send(Frame(wire.DATA, self._channel, data=data))
            self._reaper.join()
            self._send_log()
        self._send(Frame(wire.EXITED, self._channel, self._process.returncode))

    def _send_log(self) -> None:
        text = self._log.new()
        for start in range(0, len(text), wire.BLOCK):
            self._send(Frame(wire.LOG, self._channel, data=text[start : start + wire.BLOCK]))
