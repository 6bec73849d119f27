"""Run a built engine, with buffers of the engine's own types and shapes."""

import contextlib
import ctypes
import functools
import sys
from typing import (
    Any,
    Callable,
    Dict,
    List,
    Optional,
    Sequence,
    Set,
    Tuple,
)

import numpy as np

from trt_bisect.errors import BisectError, RuntimeFailure
from trt_bisect.portable.contexts import (
    Contexts,
    Sharing,
    can_specialise,
    has_ranged_inputs,
    unshared,
)
from trt_bisect.portable.cuda import Stream, at_once, unwritten, wait_for_stream
from trt_bisect.portable.layouts import (
    LAYOUTS,
    PLAIN_LAYOUTS,
    packed,
    packed_shape,
    quantised,
    unpacked,
)
from trt_bisect.portable.network import io_scales
from trt_bisect.portable.releases import choose_dla, is_legacy, load_plan
from trt_bisect.portable.values import other_values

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


class Call:
    """One context with its stream and buffers. Under a CUDA graph, it serves call after call."""

    def __init__(self, context: Any) -> None:
        self.context, self.stream = context, Stream()
        self.key: object = None
        """The profile and the shapes, once all is bound for them."""
        self.addresses: Dict[str, int] = {}
        """Of the inputs on the device."""
        self.buffers: List[Tuple[int, int]] = []
        """The addresses and sizes of the outputs on the device."""
        self.readers: Dict[str, Callable[[], Any]] = {}

    def enqueue(self) -> bool:
        return bool(self.context.execute_async_v3(self.stream.handle))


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
        # These come first, so that they are released before the engine and the runtime.
        self._calls: Dict[int, Call] = {}
        self._contexts: Dict[Tuple[Optional[bool], int], Tuple[Any, Any]] = {}
        self._count, self._uses_graph = settings.get("contexts", 1), settings.get("cuda_graph")
        self._runs = 0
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
        if self._context(0, specialised=False) is None:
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
        # Before TensorRT 10, each context needs its own copy of the profiles.
        profiles = engine.num_optimization_profiles
        self._has_profiles = profiles > 1 or has_ranged_inputs(engine)
        self._copies = self._count if is_legacy(trt) and self._has_profiles else 1
        if profiles % self._copies:
            raise BisectError(
                f"Before TensorRT 10, {self._count} contexts need {self._count} copies of the "
                f"profiles, and the engine has {profiles} in all. Give fewer contexts."
            )
        self._profiles = profiles // self._copies

    def __del__(self) -> None:
        with contextlib.suppress(RuntimeFailure):  # After a CUDA error, the worker is replaced.
            self._release()

    def kinds(self, names: Sequence[str]) -> Dict[str, str]:
        return {name: self._engine.get_tensor_dtype(name).name for name in names}

    def sets_shape(self, name: str) -> bool:
        """Say whether it has an input of that name whose values set a shape."""
        return name in self.inputs and bool(self._engine.is_shape_inference_io(name))

    def profiles_for(self, sample: Arrays) -> List[int]:
        """List those of the engine's own profiles that admit the sample."""
        found = [
            index
            for index in range(self._profiles)
            if all(self._admits(index, name, sample[name].shape) for name in self.inputs)
        ]
        if not found:
            raise BisectError("No profile of the engine admits these inputs. Give other shapes.")
        # Not every release tells the bounds of a shape tensor's values.
        return found[:1] if any(map(self.sets_shape, self.inputs)) else found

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
        if specialised is None and self._uses_graph:
            specialised = True  # A graph would keep the kernels that a shape starts on.
        specialised = specialised if self._can_specialise else False
        is_plain = self._shown_to is not None  # A listener sees nothing of a graph's replay.
        count = 1 if is_plain else self._count
        own, self._runs = self._runs % count, self._runs + 1
        # With the same values in all, contexts that share a buffer would still be right.
        others = count > 1 and {
            name: x if self._on_host(name) else other_values(x)
            for name, x in ((name, sample[name]) for name in self.inputs)
        }
        calls = []
        for number in range(count):
            index = profile + self._profiles * (number % self._copies)
            context = self._context(number, specialised=specialised)
            if context is None:
                raise self._failure(f"no more than {number} execution contexts could be made")
            if is_plain:
                context.set_debug_listener(self._shown_to)
                context.unfused_tensors_debug_state = True
            calls.append(
                self._prepared(context, index, others if others and number != own else sample)
            )
        timed(lambda: at_once([functools.partial(self._execute, call) for call in calls]))
        inner = {n: self._unfused.pop(n) for n in list(self._unfused)}
        outputs = {n: self._dequantised(n, read()) for n, read in calls[own].readers.items()}
        if not self._uses_graph or self._data_dependent:
            self._release()
        return {**inner, **outputs}

    def _context(self, number: int, *, specialised: Optional[bool]) -> Any:
        if (specialised, number) not in self._contexts:
            self._contexts[specialised, number] = self._maker.make(number, specialised)
            # Most likely there is no memory for a second, which is no fault of the model.
            if specialised and self._contexts[True, number][0] is None:
                _notice("The kernels that are specialised for each shape could not be run.")
        context = self._contexts[specialised, number][0]
        if context is None and specialised is not False:
            return self._context(number, specialised=False)
        return context

    def _prepared(self, context: Any, profile: int, sample: Arrays) -> Call:
        """Give a context its inputs. A graph is replayed for as long as their shapes stay."""
        key = (
            profile,
            [sample[n].tobytes() if self._on_host(n) else sample[n].shape for n in self.inputs],
        )
        call = self._calls.get(id(context))
        if call is not None and call.key == key:
            for name, address in call.addresses.items():
                call.stream.upload(self._as_held(name, sample[name]), address)
        else:
            if call is not None:
                self._calls.pop(id(context)).stream.close()
            call = self._calls[id(context)] = Call(context)
            is_other = self._has_profiles and profile != context.active_optimization_profile
            handle = call.stream.handle
            if is_other and context.set_optimization_profile_async(profile, handle) is False:
                raise self._failure(f"the profile {profile} could not be chosen")
            for name in self.inputs:
                self._bind_input(name, sample[name], call)
            call.readers = {name: self._bind_output(name, call) for name in self.outputs}
            call.key = key
            if not self._uses_graph or self._shown_to is not None:
                return call
            self._capture(call)
        for address, size in call.buffers:
            call.stream.poison(address, size)
        return call

    def _capture(self, call: Call) -> None:
        self._execute(call)  # After a change of shapes, the first run cannot be captured.
        # is_stream_capturable is not asked, since TensorRT-RTX 1.4 says no where a capture works.
        if self._data_dependent or not call.stream.capture(call.enqueue):
            _notice("The engine cannot be captured in a CUDA graph, so it was run without one.")

    def _release(self) -> None:
        while self._calls:
            self._calls.popitem()[1].stream.close()

    def _dequantised(self, name: str, array: Any) -> Any:
        is_scaled = array.dtype == np.int8 and name in self._scales
        return np.asarray(array * np.float32(self._scales[name])) if is_scaled else array

    def _execute(self, call: Call) -> None:
        if not call.stream.replay() and not call.enqueue():
            raise self._failure("the engine could not be enqueued")
        call.stream.synchronize()

    def _as_held(self, name: str, array: Any) -> Any:
        """Give an input in the engine's own type and layout."""
        if self._dtype(name) == np.int8 and array.dtype.kind == "f" and name in self._scales:
            array = quantised(array, self._scales[name])
        with np.errstate(all="ignore"):  # Overflow gives inf, as on the hardware.
            return packed(array.astype(self._dtype(name), copy=False), self._layouts[name])

    def _bind_input(self, name: str, array: Any, call: Call) -> None:
        dynamic = -1 in tuple(self._engine.get_tensor_shape(name))
        if dynamic and not call.context.set_input_shape(name, array.shape):
            raise self._failure(f"the shape of '{name}' was refused")
        if self._on_host(name):
            address = call.stream.share(self._as_held(name, array)).ctypes.data
        else:
            address = call.addresses[name] = call.stream.upload(self._as_held(name, array))
        call.context.set_tensor_address(name, address)

    def _bind_output(self, name: str, call: Call) -> Callable[[], Any]:
        """Give the output memory, and return the function that reads it after the run."""
        dtype, context, stream = self._dtype(name), call.context, call.stream
        try:
            shape = tuple(context.get_tensor_shape(name))
        except ValueError:  # An invalid Dims has a negative length.
            raise self._failure(f"the shape of '{name}' could not be computed") from None
        if -1 in shape and not hasattr(context, "set_output_allocator"):
            raise self._failure(f"the shape of '{name}' could not be computed")
        # After one run, TensorRT 8 answers with that run's shape in place of -1.
        if -1 in shape or name in self._data_dependent:
            self._data_dependent.add(name)
            allocator = _make_allocator(self._trt, stream)
            context.set_output_allocator(name, allocator)
            return lambda: stream.download(allocator.address, allocator.shape, dtype)
        if self._on_host(name):
            array = stream.share(np.zeros(shape, dtype))
            context.set_tensor_address(name, array.ctypes.data)
            return lambda: array.copy()
        layout = self._layouts[name]
        held = packed_shape(shape, dtype, layout)
        size = int(np.prod(held, dtype=np.int64)) * dtype.itemsize
        address = stream.allocate(size)
        call.buffers.append((address, size))
        context.set_tensor_address(name, address)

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
            on_host = int(location) == int(trt.TensorLocation.HOST)
            try:
                self.seen[name] = _debug_tensor(address, on_host, kind.name, tuple(shape), stream)
            except RuntimeFailure as error:  # The bindings would swallow it.
                _notice(f"The unfused tensor '{name}' could not be read: {error}.")
            return True

    return Listener()


def _debug_tensor(address: int, on_host: bool, kind: str, shape: Shape, stream: int) -> Any:
    """Copy a tensor that a listener is shown. Its kernel may still be running."""
    if kind not in _DTYPES:
        raise RuntimeFailure(f"NumPy has no {kind}")
    wait_for_stream(stream)
    if not on_host:
        return Stream.download(address, shape, _DTYPES[kind])
    array = np.empty(shape, _DTYPES[kind])
    ctypes.memmove(array.ctypes.data, address, array.nbytes)
    return array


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
