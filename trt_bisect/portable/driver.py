"""Call the CUDA driver, through cuda-bindings if it is there."""

import ctypes
import functools
import importlib
import sys
from typing import Any

INT, SIZE, POINTER = ctypes.c_int, ctypes.c_size_t, ctypes.c_void_p
# For each function: the suffix of its symbol, the types of its results, and of its arguments.
SIGNATURES: Any = {
    "cuInit": ("", [], [INT]),
    "cuDriverGetVersion": ("", [INT], []),
    "cuDeviceGetCount": ("", [INT], []),
    "cuDeviceGet": ("", [INT], [INT]),
    "cuDeviceGetName": ("", [ctypes.c_char * 256], [INT, INT]),
    "cuDeviceGetAttribute": ("", [INT], [INT, INT]),
    "cuDevicePrimaryCtxRetain": ("", [POINTER], [INT]),
    "cuCtxSetCurrent": ("", [], [POINTER]),
    "cuCtxGetCurrent": ("", [POINTER], []),
    "cuCtxGetDevice": ("", [INT], []),
    "cuCtxSynchronize": ("", [], []),
    "cuStreamCreate": ("", [POINTER], [INT]),
    "cuStreamSynchronize": ("", [], [POINTER]),
    "cuStreamDestroy": ("_v2", [], [POINTER]),
    "cuStreamBeginCapture": ("_v2", [], [POINTER, INT]),
    "cuStreamEndCapture": ("", [], [POINTER, POINTER]),  # It takes the result's address last.
    "cuGraphInstantiateWithFlags": ("", [POINTER], [POINTER, ctypes.c_ulonglong]),
    "cuGraphLaunch": ("", [], [POINTER, POINTER]),
    "cuGraphExecDestroy": ("", [], [POINTER]),
    "cuGraphDestroy": ("", [], [POINTER]),
    "cuMemGetInfo": ("_v2", [SIZE, SIZE], []),
    "cuMemAlloc": ("_v2", [POINTER], [SIZE]),
    "cuMemFree": ("_v2", [], [POINTER]),
    "cuMemAllocHost": ("_v2", [POINTER], [SIZE]),
    "cuMemFreeHost": ("", [], [POINTER]),
    "cuMemsetD8": ("_v2", [], [POINTER, ctypes.c_ubyte, SIZE]),
    "cuMemsetD8Async": ("", [], [POINTER, ctypes.c_ubyte, SIZE, POINTER]),
    "cuMemcpyHtoD": ("_v2", [], [POINTER, POINTER, SIZE]),
    "cuMemcpyHtoDAsync": ("_v2", [], [POINTER, POINTER, SIZE, POINTER]),
    "cuMemcpyDtoH": ("_v2", [], [POINTER, POINTER, SIZE]),
}


class DriverError(RuntimeError):
    """A function returned an error."""


@functools.lru_cache(maxsize=None)
def driver_bindings() -> Any:
    try:
        return importlib.import_module("cuda.bindings.driver")
    except ImportError:
        return None


@functools.lru_cache(maxsize=None)
def driver_library() -> ctypes.CDLL:
    return ctypes.CDLL("nvcuda.dll" if sys.platform == "win32" else "libcuda.so.1")


def call_driver(function: str, *arguments: Any) -> Any:
    """Gives its first result. With no driver, raises OSError or RuntimeError."""
    if driver_bindings() is None:
        return call_library(function, *arguments)
    status, *results = getattr(driver_bindings(), function)(*arguments)
    if int(status):
        raise DriverError(f"{function} failed with {status.name}")
    return results[0] if results else None


def call_library(function: str, *arguments: Any) -> Any:
    suffix, result_types, types = SIGNATURES[function]
    results = [each() for each in result_types]
    typed = (kind(value) for kind, value in zip(types, arguments))
    status = getattr(driver_library(), function + suffix)(*map(ctypes.byref, results), *typed)
    if status:
        name = ctypes.c_char_p()
        driver_library().cuGetErrorName(status, ctypes.byref(name))
        raise DriverError(f"{function} failed with {name.value.decode() if name.value else status}")
    return results[0].value if results else None
