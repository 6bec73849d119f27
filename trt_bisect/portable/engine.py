"""Run a built engine, with buffers of the engine's own types and shapes."""

import ctypes
import functools
import sys
from typing import (
    Any,
    Callable,
    Dict,
    Optional,
    Sequence,
    Set,
    Tuple,
)

import numpy as np

from trt_bisect.errors import BisectError, RuntimeFailure
from trt_bisect.portable.contexts import Contexts, Sharing, can_specialise, unshared
from trt_bisect.portable.cuda import Stream, unwritten
from trt_bisect.portable.layouts import (
    LAYOUTS,
    PLAIN_LAYOUTS,
    packed,
    packed_shape,
    quantised,
    unpacked,
)
from trt_bisect.portable.network import io_scales
from trt_bisect.portable.releases import choose_dla, load_plan

Arrays = Dict[str, Any]
Shape = Tuple[int, ...]

# Starts a line of the log that the report should repeat.
NOTICE = "[trt_bisect] "
# NumPy has no BF16, and TensorRT no UINT16.
BF16_BITS = np.uint16
_DTYPES: Dict[str, Any] = {
    "FLOAT": np.float32,
    "HALF": np.float16,
    "BF16": BF16_BITS,
    "INT8": np.int8,
    "UINT8": np.uint8,
    "INT32": np.int32,
    "INT64": np.int64,
    "BOOL": np.bool_,
}


class Engine:
    def __init__(
        self,
        trt: Any,
        runtime: Any,
        plan: Any,
        failure: Callable[[str], RuntimeFailure],
        settings: Dict[str, Any],
        sharing: Sharing = unshared,
    ) -> None:
        self._trt, self._failure, self._scales = trt, failure, io_scales(settings)
        self._context: Any = None  # First, so that it is released before the engine and runtime.
        self._contexts: Dict[Optional[bool], Tuple[Any, Any]] = {}
        self._maker: Any = None
        self._engine: Any = None
        self._data_dependent: Set[str] = set()
        self._unfused: Arrays = {}
        self._shown_to: Any = None
        self._runtime = runtime
        choose_dla(runtime, settings.get("dla_core"))
        self._engine = engine = load_plan(runtime, plan)
        if engine is None:
            raise failure("the engine could not be loaded")
        self._maker = Contexts(engine, sharing)
        self._can_specialise = can_specialise(engine) and not settings.get("unspecialised")
        if self._use_context(specialised=False) is None:
            raise failure("no execution context could be made")
        names = [engine.get_tensor_name(index) for index in range(engine.num_io_tensors)]
        self.inputs = [n for n in names if engine.get_tensor_mode(n).name == "INPUT"]
        self.outputs = [name for name in names if name not in self.inputs]
        self._layouts = {name: engine.get_tensor_format(name).name for name in names}
        for name, layout in self._layouts.items():
            if layout not in (*LAYOUTS, *PLAIN_LAYOUTS):
                raise BisectError(
                    f"The engine's tensor '{name}' has the format {layout}, which is not "
                    "supported. Build it with linear inputs and outputs."
                )

    def kinds(self, names: Sequence[str]) -> Dict[str, str]:
        return {name: self._engine.get_tensor_dtype(name).name for name in names}

    def sets_shape(self, name: str) -> bool:
        """Say whether it has an input of that name whose values set a shape."""
        return name in self.inputs and bool(self._engine.is_shape_inference_io(name))

    def profile_for(self, sample: Arrays) -> int:
        """The first of the engine's own profiles that admits the sample."""
        for index in range(self._engine.num_optimization_profiles):
            if all(self._admits(index, name, sample[name].shape) for name in self.inputs):
                return index
        raise BisectError("No profile of the engine admits these inputs. Give other shapes.")

    def inspect(self) -> str:
        """Its layers, as JSON."""
        if not hasattr(self._engine, "create_engine_inspector"):
            return ""
        inspector = self._engine.create_engine_inspector()
        return str(inspector.get_engine_information(self._trt.LayerInformationFormat.JSON))

    def show_unfused(self) -> None:
        """From now on, a run also gives the tensors that were marked as unfused debug tensors."""
        listener = _listener(self._trt)
        listener.seen, self._shown_to = self._unfused, listener

    def run(
        self, sample: Arrays, profile: int, timed: Callable[[Any], Any], specialised: Optional[bool]
    ) -> Arrays:
        """Give the outputs by name. `timed` gets the function that executes, and must call it."""
        context = self._use_context(specialised=specialised if self._can_specialise else False)
        if self._shown_to is not None:
            context.set_debug_listener(self._shown_to)
            context.unfused_tensors_debug_state = True
        with Stream() as stream:
            if profile != context.active_optimization_profile:
                context.set_optimization_profile_async(profile, stream.handle)
            for name in self.inputs:
                self._bind_input(name, sample[name], stream)
            readers = {name: self._bind_output(name, stream) for name in self.outputs}
            timed(lambda: self._execute(stream))
            inner = {n: self._unfused.pop(n) for n in list(self._unfused)}
            return {**inner, **{n: self._dequantised(n, read()) for n, read in readers.items()}}

    def _use_context(self, *, specialised: Optional[bool]) -> Any:
        if specialised not in self._contexts:
            self._contexts[specialised] = self._maker.make(specialised)
            # Most likely there is no memory for a second, which is no fault of the model.
            if specialised and self._contexts[True][0] is None:
                _notice("The kernels that are specialised for each shape could not be run.")
        self._context = self._contexts[specialised][0] or self._contexts[False][0]
        return self._context

    def _dequantised(self, name: str, array: Any) -> Any:
        is_scaled = array.dtype == np.int8 and name in self._scales
        return np.asarray(array * np.float32(self._scales[name])) if is_scaled else array

    def _execute(self, stream: Stream) -> None:
        if not self._context.execute_async_v3(stream.handle):
            raise self._failure("the engine could not be enqueued")
        stream.synchronize()

    def _bind_input(self, name: str, array: Any, stream: Stream) -> None:
        if self._dtype(name) == np.int8 and array.dtype.kind == "f" and name in self._scales:
            array = quantised(array, self._scales[name])
        dynamic = -1 in tuple(self._engine.get_tensor_shape(name))
        if dynamic and not self._context.set_input_shape(name, array.shape):
            raise self._failure(f"the shape of '{name}' was refused")
        with np.errstate(all="ignore"):  # Overflow gives inf, as on the hardware.
            array = packed(array.astype(self._dtype(name), copy=False), self._layouts[name])
        address = stream.share(array).ctypes.data if self._on_host(name) else stream.upload(array)
        self._context.set_tensor_address(name, address)

    def _bind_output(self, name: str, stream: Stream) -> Callable[[], Any]:
        """Give the output memory, and return the function that reads it after the run."""
        dtype = self._dtype(name)
        try:
            shape = tuple(self._context.get_tensor_shape(name))
        except ValueError:  # An invalid Dims has a negative length.
            raise self._failure(f"the shape of '{name}' could not be computed") from None
        if -1 in shape and not hasattr(self._context, "set_output_allocator"):
            raise self._failure(f"the shape of '{name}' could not be computed")
        # After one run, TensorRT 8 answers with that run's shape in place of -1.
        if -1 in shape or name in self._data_dependent:
            self._data_dependent.add(name)
            allocator = _make_allocator(self._trt, stream)
            self._context.set_output_allocator(name, allocator)
            return lambda: stream.download(allocator.address, allocator.shape, dtype)
        if self._on_host(name):
            array = stream.share(np.zeros(shape, dtype))
            self._context.set_tensor_address(name, array.ctypes.data)
            return lambda: array.copy()
        layout = self._layouts[name]
        held = packed_shape(shape, dtype, layout)
        size = int(np.prod(held, dtype=np.int64)) * dtype.itemsize
        address = stream.allocate(size)
        self._context.set_tensor_address(name, address)

        def read() -> Any:
            array = unpacked(stream.download(address, held, dtype), shape, layout)
            if stream.overrun(address, size):
                _notice(f"The engine wrote outside the buffer of '{name}'.")
            count = unwritten(array) if dtype.kind == "f" or dtype == BF16_BITS else 0
            if count:
                _notice(f"{count} NaN in '{name}' come from memory that the engine never wrote.")
            return array

        return read

    def _admits(self, profile: int, name: str, shape: Shape) -> bool:
        low = high = tuple(self._engine.get_tensor_shape(name))
        if -1 in low:
            low, _, high = map(tuple, self._engine.get_tensor_profile_shape(name, profile))
        return len(low) == len(shape) and all(
            least <= size <= most for least, size, most in zip(low, shape, high)
        )

    def _on_host(self, name: str) -> bool:
        """A shape tensor is read on the host, even if kernels read it on the device too."""
        on_host = self._engine.get_tensor_location(name) == self._trt.TensorLocation.HOST
        return bool(on_host or self._engine.is_shape_inference_io(name))

    def _dtype(self, name: str) -> Any:
        kind = self._engine.get_tensor_dtype(name).name
        if kind not in _DTYPES:
            raise BisectError(
                f"The engine's tensor '{name}' is {kind}, which cannot be compared. "
                "Keep that type inside the model, between Q and DQ nodes."
            )
        return np.dtype(_DTYPES[kind])


def _notice(message: str) -> None:
    print(NOTICE + message, file=sys.stderr)


@functools.lru_cache(maxsize=None)
def _listener(trt: Any) -> Any:
    """One for the life of the process, since it must outlive every context that has it."""

    class Listener(trt.IDebugListener):  # type: ignore[misc]
        seen: Arrays

        def process_debug_tensor(
            self, address: int, location: Any, kind: Any, shape: Any, name: str, stream: int
        ) -> bool:
            if int(location) == int(trt.TensorLocation.HOST) and kind.name in _DTYPES:
                array = np.empty(tuple(shape), _DTYPES[kind.name])
                ctypes.memmove(array.ctypes.data, address, array.nbytes)
                self.seen[name] = array
            return True

    return Listener()


def _make_allocator(trt: Any, stream: Stream) -> Any:
    """For an output whose shape depends on the data, and so is known only during the run."""

    class Allocator(trt.IOutputAllocator):  # type: ignore[misc]
        address = 0
        shape: Shape = (0,)

        # TensorRT 10 and later fall back to this from reallocate_output_async.
        def reallocate_output(self, name: str, memory: int, size: int, alignment: int) -> int:
            self.address = stream.allocate(size)
            return self.address

        def notify_shape(self, name: str, shape: Any) -> None:
            self.shape = tuple(shape)

    return Allocator()
