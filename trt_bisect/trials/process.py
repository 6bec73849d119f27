"""The parent's handle on one worker process.

This is a plain subprocess, not a pool. `multiprocessing` imports `__main__` again, which
breaks scripts with no guard, and pools hide what a search needs: the signal that killed one
job, its log up to that moment, and a way to end a hung job with all that it started.
"""

import contextlib
import pickle
import queue
import sys
import threading
import time
from collections.abc import Callable
from pathlib import Path
from typing import IO, Any

from trt_bisect.errors import BisectError
from trt_bisect.portable.processes import Group, Transcript, start_worker
from trt_bisect.trials import messages
from trt_bisect.trials.exits import describe_exit
from trt_bisect.trials.waiting import POLL_SECONDS, Abandoned, abandonable

# Takes the pipes before any import can print to them, and the parent's path before any import.
_BOOTSTRAP = """\
import os, sys
pipes = os.dup(0), os.dup(1)
os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
os.dup2(2, 1)
end = sys.argv.index("--")
sys.path[:], sys.argv[:] = sys.argv[1:end], sys.argv[end + 1 :]
from trt_bisect.trials.worker import serve
serve(*pipes)
"""
_LAST_WORDS_SECONDS = 0.2
_PIPE_BYTES = 2**20


class WorkerDied(Exception):
    """Reports that a worker's process has ended. The message says how."""


class Process:
    def __init__(self) -> None:
        try:
            self._log = Transcript()
        except OSError as error:
            raise BisectError(
                f"Cannot make a temporary file: {error.strerror}. "
                "Free some space, or set TMPDIR to another disk."
            ) from None
        self._child = _launch(self._log.file)
        self._widen_pipes()
        self._replies: queue.SimpleQueue[tuple[str, Any] | None] = queue.SimpleQueue()
        threading.Thread(target=self._read_replies, daemon=True).start()

    def send(
        self, message: object, is_unwanted: Callable[[], bool], deadline: float | None = None
    ) -> None:
        """Write a message, unless the worker stops reading. receive() then says what came of it."""
        pipe = self._child.stdin
        assert pipe

        def is_in_vain() -> bool:
            return is_unwanted() or (deadline is not None and time.monotonic() > deadline)

        with contextlib.suppress(OSError, Abandoned):
            abandonable(lambda: messages.send(pipe, message), is_in_vain)

    def receive(
        self, is_unwanted: Callable[[], bool], deadline: float | None = None
    ) -> tuple[str, Any]:
        """Wait for the next reply.

        Raises WorkerDied, or TimeoutError past a `time.monotonic` deadline.
        """
        exited: float | None = None
        last_words = _LAST_WORDS_SECONDS
        while True:
            if is_unwanted():
                raise Abandoned
            try:
                reply = self._replies.get(timeout=POLL_SECONDS)
            except queue.Empty:
                if deadline is not None and time.monotonic() > deadline:
                    raise TimeoutError from None
                # A forked child of the worker can hold the pipe open after the worker dies.
                if exited is None and self._child.poll() is not None:
                    exited = time.monotonic()
                if exited is None or time.monotonic() < exited + last_words:
                    continue
                raise WorkerDied(describe_exit(self._child.wait())) from None
            if reply is not None:
                return reply
            last_words = 0  # The pipe has closed. The worker may yet hang on its way out.

    def new_log(self) -> str:
        """Read what the worker has printed since the last call."""
        return self._log.new().decode(errors="replace")

    def kill(self) -> None:
        self._child.kill()
        self._child.wait()
        assert self._child.stdin
        with contextlib.suppress(OSError):
            self._child.stdin.close()
        self._log.close()

    def _widen_pipes(self) -> None:
        """Enlarge both pipes, as a reader needs Python's global lock whenever it empties one."""
        if sys.platform == "linux":
            import fcntl

            for pipe in filter(None, (self._child.stdin, self._child.stdout)):
                with contextlib.suppress(OSError):
                    fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)

    def _read_replies(self) -> None:
        assert self._child.stdout
        try:
            with self._child.stdout as pipe, contextlib.suppress(EOFError, pickle.PickleError):
                while True:
                    self._replies.put(messages.receive(pipe))
        finally:
            self._replies.put(None)


def _launch(log: IO[bytes]) -> Group:
    package_root = str(Path(__file__).resolve().parents[2])
    inherited = [*sys.path, package_root, "--", *sys.argv]
    return start_worker([sys.executable, "-u", "-c", _BOOTSTRAP, *map(str, inherited)], log)
