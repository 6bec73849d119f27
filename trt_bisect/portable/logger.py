"""TensorRT's logger, which keeps the errors. A worker's standard error is a file."""

import os
import re
import sys
from typing import Any, List

_OLD_ERROR = re.compile(r"^\[TensorRT\] (?:INTERNAL.)?ERROR: (.*)", re.MULTILINE)
_STANDARD_ERROR = 2


class Log:
    def __init__(self, trt: Any) -> None:
        self._errors: List[str] = []
        self._levels = levels = trt.Logger.Severity
        self._start = 0
        # TensorRT 7 calls no logger that is written in Python.
        self._is_printed = trt.__name__ == "tensorrt" and trt.__version__.startswith("7.")
        self.logger = trt.Logger(levels.INFO) if self._is_printed else _logger(trt, self._errors)

    def set_verbose(self, verbose: bool) -> None:
        if self._is_printed:
            self.logger.min_severity = self._levels.VERBOSE if verbose else self._levels.INFO
        else:
            self.logger.verbose = verbose

    def clear(self) -> None:
        self._errors.clear()
        if self._is_printed:
            self._start = os.fstat(_STANDARD_ERROR).st_size

    def errors(self) -> List[str]:
        """Since the last `clear`."""
        if not self._is_printed:
            return self._errors
        size = os.fstat(_STANDARD_ERROR).st_size - self._start
        text = os.pread(_STANDARD_ERROR, size, self._start).decode(errors="replace")
        return _OLD_ERROR.findall(text)


def _logger(trt: Any, errors: List[str]) -> Any:
    levels = trt.Logger.Severity  # ILogger has it only from 8.2.

    class Logger(trt.ILogger):  # type: ignore[misc]
        verbose = False

        def log(self, severity: Any, message: str) -> None:
            if int(severity) <= int(levels.ERROR):
                errors.append(message.strip())
            if self.verbose or int(severity) <= int(levels.INFO):
                # In the file, this survives a crash.
                print(f"[{severity.name[0]}] {message}", file=sys.stderr, flush=True)

    return Logger()
