"""Device memory and streams through the CUDA driver API, which needs no CUDA toolkit."""

import contextlib
import ctypes
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import (
    Any,
    Callable,
    Dict,
    List,
    Optional,
    Sequence,
    Tuple,
    Union,
    cast,
)

import numpy as np

from trt_bisect.errors import BisectError, RuntimeFailure
from trt_bisect.portable.driver import DriverError, call_driver, call_library, driver_bindings

# All bits set is NaN in every float type, so elements that an engine never writes stand out.
_POISON = 0xFF
# A kernel that writes past its output lands here, not in a neighbour that would take the blame.
_GUARD_BYTES = 64 * 1024
_THREAD_LOCAL = 1  # CU_STREAM_CAPTURE_MODE_THREAD_LOCAL
_MAJOR, _MINOR = 75, 76  # CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR and _MINOR


class NoGpu(Exception):
    """There is no driver or no device."""


def _call(function: str, *arguments: Any, through: Callable[..., Any] = call_driver) -> Any:
    try:
        return through(function, *arguments)
    except DriverError as error:
        raise RuntimeFailure(str(error)) from None


def choose_devices(wanted: Union[int, Sequence[int], str]) -> List[int]:
    """A fault may need one kind of GPU, so "all" means all that are like the first."""
    return devices_among(device_names(), wanted)


def device_names() -> List[str]:
    try:
        _call("cuInit", 0)
        count = _call("cuDeviceGetCount")
    except RuntimeFailure as error:
        raise NoGpu(f"no GPU was found ({error})") from None
    except (RuntimeError, OSError):
        raise NoGpu(why_no_driver(driver_major(), _bindings_version())) from None
    return [_name(ordinal) for ordinal in range(count)]


def why_no_driver(driver: Optional[int], bindings: str) -> str:
    """The bindings find no function in a driver of an earlier major release than their own."""
    if driver is None:
        return "no NVIDIA driver was found"
    if driver >= int(bindings.partition(".")[0]):
        return f"cuda-bindings {bindings} cannot use the NVIDIA driver"
    return (
        f"the NVIDIA driver is for CUDA {driver}, which is too old for cuda-bindings {bindings} "
        f"(run `pip install 'cuda-bindings=={driver}.*'`, or upgrade the driver)"
    )


def driver_major() -> Optional[int]:
    """Give the newest CUDA that the driver supports, or None. It needs no bindings."""
    try:
        return int(call_library("cuDriverGetVersion")) // 1000
    except (OSError, AttributeError, DriverError):
        return None


def _bindings_version() -> str:
    return str(getattr(sys.modules.get("cuda.bindings"), "__version__", "0"))


def devices_among(names: Sequence[str], wanted: Union[int, Sequence[int], str]) -> List[int]:
    if isinstance(wanted, str):
        return [ordinal for ordinal, name in enumerate(names) if name == names[0]]
    chosen = [wanted] if isinstance(wanted, int) else list(wanted)
    if max(chosen) >= len(names):
        raise BisectError(f"There is no GPU {max(chosen)}. Choose a device below {len(names)}.")
    kinds = sorted({names[ordinal] for ordinal in chosen})
    if len(kinds) > 1:
        raise BisectError(f"The GPUs {chosen} are of several kinds, {kinds}. Choose one kind.")
    return chosen


def select_device(ordinal: int) -> str:
    """Make the device current, for TensorRT too, and return its name."""
    try:
        _call("cuCtxSetCurrent", _call("cuDevicePrimaryCtxRetain", _call("cuDeviceGet", ordinal)))
    except RuntimeFailure as error:
        raise NoGpu(f"the GPU cannot be used ({error})") from None
    return _name(ordinal)


def compute_major() -> int:
    return _attribute(_MAJOR)


def compute_capability() -> str:
    return f"{_attribute(_MAJOR)}.{_attribute(_MINOR)}"


def _attribute(number: int) -> int:
    wanted = driver_bindings().CUdevice_attribute(number) if driver_bindings() else number
    return int(_call("cuDeviceGetAttribute", wanted, _call("cuCtxGetDevice")))


def free_bytes() -> int:
    return int(_call("cuMemGetInfo"))


def _name(ordinal: int) -> str:
    name = _call("cuDeviceGetName", 256, _call("cuDeviceGet", ordinal))
    return str(name.split(b"\0")[0].decode())


def versions() -> Dict[str, str]:
    """The driver's version, and the newest CUDA that it supports."""
    major, minor = divmod(int(_call("cuDriverGetVersion")), 1000)
    found = {"cuda": f"{major}.{minor // 10} (the driver's)"}
    with contextlib.suppress(OSError, AttributeError):
        nvml = ctypes.CDLL("nvml.dll" if sys.platform == "win32" else "libnvidia-ml.so.1")
        text = ctypes.create_string_buffer(80)
        if not nvml.nvmlInit_v2():
            if not nvml.nvmlSystemGetDriverVersion(text, len(text)):
                found["driver"] = text.value.decode()
            nvml.nvmlShutdown()
    return found


def unwritten(array: Any) -> int:
    """How many elements still hold what `Stream.allocate` put there."""
    return int((array.ravel().view(f"i{array.itemsize}") == -1).sum())


def wait_for_stream(handle: int) -> None:
    _call("cuStreamSynchronize", handle)


class Stream:
    """A stream and the buffers used on it, released together."""

    def __init__(self) -> None:
        self.handle = int(_call("cuStreamCreate", 0))
        self._buffers: List[int] = []
        self._shared: List[int] = []
        self._graph: Optional[int] = None

    def __enter__(self) -> "Stream":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        # After an error the context may be poisoned. The worker is replaced, which frees all.
        if error_type is None:
            self.close()

    def close(self) -> None:
        if self._graph is not None:
            _call("cuGraphExecDestroy", self._graph, through=call_library)
        for address in self._buffers:
            _call("cuMemFree", address)
        for address in self._shared:
            _call("cuMemFreeHost", address)
        _call("cuStreamDestroy", self.handle)

    def allocate(self, size: int) -> int:
        start = int(_call("cuMemAlloc", size + 2 * _GUARD_BYTES))
        self._buffers.append(start)
        self.poison(start + _GUARD_BYTES, size)
        return start + _GUARD_BYTES

    def poison(self, address: int, size: int) -> None:
        """Fill a buffer and its guards with what no result should hold."""
        total = size + 2 * _GUARD_BYTES
        _call("cuMemsetD8Async", address - _GUARD_BYTES, _POISON, total, self.handle)
        self.synchronize()

    def share(self, array: Any) -> Any:
        """A copy in pinned memory, which host and device both reach. It ends with the stream."""
        size = max(array.nbytes, 1)
        self._shared.append(int(_call("cuMemAllocHost", size)))
        memory = (ctypes.c_char * size).from_address(self._shared[-1])
        shared = np.frombuffer(cast(bytes, memory), array.dtype, array.size).reshape(array.shape)
        shared[...] = array
        return shared

    def upload(self, array: Any, address: Optional[int] = None) -> int:
        """Copy an array to that address, or to a new buffer."""
        address = self.allocate(array.nbytes) if address is None else address
        if array.nbytes:
            _call("cuMemcpyHtoDAsync", address, array.ctypes.data, array.nbytes, self.handle)
            self.synchronize()
        return address

    @staticmethod
    def download(address: int, shape: Tuple[int, ...], dtype: Any) -> Any:
        array = np.empty(shape, dtype)
        if array.nbytes:
            _call("cuMemcpyDtoH", array.ctypes.data, address, array.nbytes)
        return array

    def overrun(self, address: int, size: int) -> bool:
        """Whether anything was written just outside a buffer."""
        guards = (address - _GUARD_BYTES, address + size)
        byte = np.dtype(np.uint8)
        return any((self.download(at, (_GUARD_BYTES,), byte) != _POISON).any() for at in guards)

    def synchronize(self) -> None:
        wait_for_stream(self.handle)

    def capture(self, enqueue: Callable[[], bool]) -> bool:
        """Record what a function enqueues as a CUDA graph, and say whether that worked.

        The bindings name these functions differently from release to release, so ctypes is used.
        """
        graph = ctypes.c_void_p()
        _call("cuStreamBeginCapture", self.handle, _THREAD_LOCAL, through=call_library)
        is_enqueued = enqueue()
        with contextlib.suppress(DriverError):  # Work that waits for the device spoils a capture.
            call_library("cuStreamEndCapture", self.handle, ctypes.addressof(graph))
            if is_enqueued:
                self._graph = call_library("cuGraphInstantiateWithFlags", graph.value, 0)
        if graph.value:
            _call("cuGraphDestroy", graph.value, through=call_library)
        return self._graph is not None

    def replay(self) -> bool:
        """Launch the captured graph, and say whether there is one."""
        if self._graph is not None:
            _call("cuGraphLaunch", self._graph, self.handle, through=call_library)
        return self._graph is not None


def at_once(jobs: Sequence[Callable[[], None]]) -> None:
    """Call each function in a thread of its own, on this thread's GPU, from the same moment."""
    if len(jobs) == 1:
        jobs[0]()
        return
    context, start = _call("cuCtxGetCurrent"), threading.Barrier(len(jobs))

    def work(job: Callable[[], None]) -> None:
        start.wait()
        _call("cuCtxSetCurrent", context)
        job()

    with ThreadPoolExecutor(len(jobs)) as threads:
        list(threads.map(work, jobs))
