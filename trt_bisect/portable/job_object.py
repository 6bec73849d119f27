"""Windows' job objects, through ctypes, since another Python may have no pywin32."""

import ctypes
import sys
import time
import weakref
from ctypes.wintypes import DWORD, HANDLE
from typing import Any

assert sys.platform == "win32"

CREATE_SUSPENDED = 0x4
_BASIC_ACCOUNTING, _EXTENDED_LIMITS = 1, 9
_DIE_ON_UNHANDLED_EXCEPTION, _KILL_ON_JOB_CLOSE = 0x400, 0x2000
_SECONDS_TO_END, _POLL_SECONDS = 5, 0.005

_kernel32 = ctypes.WinDLL("kernel32", use_last_error=True)
_kernel32.CreateJobObjectW.restype = HANDLE


class _Limits(ctypes.Structure):
    """JOBOBJECT_EXTENDED_LIMIT_INFORMATION, with the fields that stay zero taken together."""

    _fields_ = (
        ("times", ctypes.c_int64 * 2),
        ("flags", DWORD),
        ("other_basic_limits", ctypes.c_size_t * 5),
        ("io_counters", ctypes.c_uint64 * 6),
        ("memory", ctypes.c_size_t * 4),
    )


class _Accounting(ctypes.Structure):
    """JOBOBJECT_BASIC_ACCOUNTING_INFORMATION."""

    _fields_ = (
        ("times", ctypes.c_int64 * 4),
        ("page_faults", DWORD),
        ("total_processes", DWORD),
        ("active_processes", DWORD),
        ("terminated_processes", DWORD),
    )


class JobObject:
    """Holds processes that end when ours does, however it ends. Their crashes open no dialog."""

    def __init__(self) -> None:
        self._handle = HANDLE(_checked(_kernel32.CreateJobObjectW(None, None)))
        weakref.finalize(self, _kernel32.CloseHandle, self._handle).atexit = False
        limits = _Limits(flags=_KILL_ON_JOB_CLOSE | _DIE_ON_UNHANDLED_EXCEPTION)
        self._call("SetInformationJobObject", _EXTENDED_LIMITS, *_with_size(limits))

    def adopt_and_resume(self, process: int) -> None:
        """Take a suspended process by its handle, and let it run."""
        self._call("AssignProcessToJobObject", HANDLE(process))
        # Popen has closed the thread's handle, which ResumeThread needs. psutil does the same.
        ctypes.WinDLL("ntdll").NtResumeProcess(HANDLE(process))

    def end(self) -> None:
        """End every process, and wait for that, since no file can be removed that one has open."""
        self._call("TerminateJobObject", 1)
        counts, deadline = _Accounting(active_processes=1), time.monotonic() + _SECONDS_TO_END
        while counts.active_processes and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)
            self._call("QueryInformationJobObject", _BASIC_ACCOUNTING, *_with_size(counts), None)

    def _call(self, function: str, *arguments: Any) -> None:
        _checked(getattr(_kernel32, function)(self._handle, *arguments))


def _with_size(structure: ctypes.Structure) -> Any:
    return ctypes.byref(structure), ctypes.sizeof(structure)


def _checked(result: int) -> int:
    if not result:
        raise ctypes.WinError(ctypes.get_last_error())
    return result
