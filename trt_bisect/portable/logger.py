"""TensorRT's logger, which keeps errors and warnings. A worker's standard error is a file."""

import os
import sys
from typing import Any, List

from trt_bisect.portable.messages import NEXT_NODE, Message, in_log

_STANDARD_ERROR = 2


class Log:
    def __init__(self, trt: Any) -> None:
        self._kept: List[Message] = []
        self._levels = levels = trt.Logger.Severity
        self._start = 0
        # TensorRT 7 calls no logger that is written in Python.
        self._is_printed = trt.__name__ == "tensorrt" and trt.__version__.startswith("7.")
        self.logger = trt.Logger(levels.INFO) if self._is_printed else _logger(trt, self._kept)

    def set_verbose(self, verbose: bool) -> None:
        if self._is_printed:
            self.logger.min_severity = self._levels.VERBOSE if verbose else self._levels.INFO
        else:
            self.logger.verbose = verbose

    def clear(self) -> None:
        self._kept.clear()
        if self._is_printed:
            self._start = os.fstat(_STANDARD_ERROR).st_size

    def messages(self) -> List[Message]:
        """Give at least the errors and warnings since the last `clear`."""
        if not self._is_printed or sys.platform == "win32":  # TensorRT 7 has no Python there.
            return self._kept
        size = os.fstat(_STANDARD_ERROR).st_size - self._start
        return in_log(os.pread(_STANDARD_ERROR, size, self._start).decode(errors="replace"))


def _logger(trt: Any, kept: List[Message]) -> Any:
    levels = trt.Logger.Severity  # ILogger has it only from 8.2.

    class Logger(trt.ILogger):  # type: ignore[misc]
        verbose = False

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(levels.WARNING) or message.startswith(NEXT_NODE):
                kept.append(Message(int(severity) <= int(levels.ERROR), message.strip()))
            if self.verbose or int(severity) <= int(levels.INFO):
                # In the file, this survives a crash.
                print(f"[{severity.name[0]}] {message}", file=sys.stderr, flush=True)

    return Logger()
