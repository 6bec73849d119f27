"""The process that the user's command starts. It runs the workers, and they end with it.

It never loads TensorRT, so it outlives a crash, and so do the weights that it has been sent.
"""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import uuid
from pathlib import Path
from typing import IO, Callable, Dict

from trt_bisect import machine
from trt_bisect.portable import wire
from trt_bisect.portable.wire import Frame

_ALIVE_SECONDS = 0.5
_LARGEST_STORE, _LARGEST_LOG = 8 * 2**30, 16 * 2**20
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

    for each in (signal.SIGTERM, signal.SIGHUP):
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
        for each in (signal.SIGTERM, signal.SIGHUP):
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
        self._channel, self._send = channel, send
        self._log, self._log_sent = tempfile.TemporaryFile("a+b"), 0  # noqa: SIM115 - see _relay
        # The worker makes it only for a model that is too large to be one message.
        self._folder = Path(tempfile.gettempdir(), f"trt_bisect-{uuid.uuid4().hex}")
        requests, replies = os.pipe(), os.pipe()
        theirs = requests[0], replies[1]
        text = (
            f"{sources['trt_bisect.portable.loader']}\nrun('trt_bisect.portable.server', *{theirs})"
        )
        flags = [flag for name, flag in _FLAGS.items() if getattr(sys.flags, name)]
        self._process = subprocess.Popen(
            [sys.executable, *flags, "-B", "-u", "-c", text, str(self._folder)],
            stdout=self._log,
            stderr=self._log,
            pass_fds=theirs,
            start_new_session=True,
        )
        for each in theirs:
            os.close(each)
        self._requests = os.fdopen(requests[1], "wb")
        self._reaper = threading.Thread(target=self._reap, daemon=True)
        self._reaper.start()
        threading.Thread(target=self._relay, args=[replies[0]], daemon=True).start()
        self.write(json.dumps(sources).encode() + b"\n")

    def write(self, data: bytes) -> None:
        with contextlib.suppress(OSError):  # If it is dead, the relay says how it died.
            self._requests.write(data)
            self._requests.flush()

    def kill(self) -> None:
        if self._reaper.is_alive():
            self._kill_group()
        self._reaper.join()
        with contextlib.suppress(OSError):
            self._requests.close()

    def _kill_group(self) -> None:
        with contextlib.suppress(OSError):
            os.killpg(self._process.pid, signal.SIGKILL)

    def _reap(self) -> None:
        self._process.wait()
        self._kill_group()  # What it started would hold the pipe open.
        shutil.rmtree(self._folder, ignore_errors=True)

    def _relay(self, replies: int) -> None:
        with self._log, os.fdopen(replies, "rb", buffering=0) as pipe:
            for data in iter(lambda: pipe.read(wire.BLOCK), b""):
                self._send_log()
                self._send(Frame(wire.DATA, self._channel, data=data))
            self._reaper.join()
            self._send_log()
        self._send(Frame(wire.EXITED, self._channel, self._process.returncode))

    def _send_log(self) -> None:
        end = os.fstat(self._log.fileno()).st_size
        for start in range(max(self._log_sent, end - _LARGEST_LOG), end, wire.BLOCK):
            text = os.pread(self._log.fileno(), min(wire.BLOCK, end - start), start)
            self._send(Frame(wire.LOG, self._channel, data=text))
        self._log_sent = end
