"""Start a process so that it can be ended with all that it starts, and read what it prints."""

import contextlib
import ctypes
import faulthandler
import os
import signal
import subprocess
import sys
import tempfile
from typing import IO, Any, Sequence

_LARGEST_LOG = 16 * 2**20
_PR_SET_PDEATHSIG = 1


if sys.platform == "win32":
    from trt_bisect.portable.job_object import CREATE_SUSPENDED, JobObject

    class Group(subprocess.Popen):  # type: ignore[type-arg]
        """A process and all that it starts. Ctrl-C does not reach them: it is ours to handle."""

        def __init__(self, command: Sequence[str], **options: Any) -> None:
            self._job = JobObject()
            # Suspended, since a venv's python.exe at once starts another, which would get away.
            flags = subprocess.CREATE_NEW_PROCESS_GROUP | CREATE_SUSPENDED
            super().__init__(command, creationflags=flags, **options)
            try:
                self._job.adopt_and_resume(self._handle)  # type: ignore[attr-defined]
            except BaseException:
                super().kill()
                raise

        def terminate(self) -> None:
            self._job.end()

        kill = terminate

else:

    class Group(subprocess.Popen):  # type: ignore[type-arg]
        """A process and all that it starts. Ctrl-C does not reach them: it is ours to handle."""

        def __init__(self, command: Sequence[str], **options: Any) -> None:
            super().__init__(command, start_new_session=True, **options)

        def send_signal(self, sig: int) -> None:
            with contextlib.suppress(ProcessLookupError, PermissionError):
                os.killpg(self.pid, sig)


class Transcript:
    """A temporary `file` for a process to print to. What is there survives its crash."""

    def __init__(self) -> None:
        self.file: IO[bytes] = tempfile.TemporaryFile("a+b", buffering=0)  # noqa: SIM115
        self._reader: IO[bytes] = self.file
        self._read = 0
        if sys.platform == "win32":
            # There a child inherits the position but not the mode, and would write where we read.
            self._reader = os.fdopen(os.open(self.file.name, os.O_RDONLY | os.O_TEMPORARY), "rb")

    def new(self, most: int = _LARGEST_LOG) -> bytes:
        """Read what has been printed since the last call, or its last `most` bytes."""
        end = self._reader.seek(0, os.SEEK_END)
        start, self._read = self._reader.seek(max(self._read, end - most)), end
        return self._reader.read(end - start).replace(os.linesep.encode(), b"\n")

    def close(self) -> None:
        self._reader.close()
        self.file.close()


def start_worker(command: Sequence[str], log: IO[bytes]) -> Group:
    """Start a Python that takes requests on its standard input, and replies on its output."""
    environment = {
        # Or NumPy's idle threads would spin on every core as each worker starts.
        "OPENBLAS_THREAD_TIMEOUT": "4",
        **os.environ,
        "PYTHONIOENCODING": "utf-8:backslashreplace",
    }
    pipe = subprocess.PIPE
    return Group(command, stdin=pipe, stdout=pipe, stderr=log, env=environment)


def die_quietly_and_with_parent() -> None:
    """Prepare a worker for its end. On Windows most of this is the work of its `JobObject`."""
    faulthandler.enable()
    if sys.platform == "win32":
        # With a handler, abort() would pass for exit(3).
        signal.signal(signal.SIGABRT, signal.SIG_DFL)
    if sys.platform == "linux":
        import resource

        # A search crashes its worker many times, and each core dump can take gigabytes.
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        # A hung worker would not notice that its pipe has closed.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
