"""Record the calls to every ONNX Runtime session."""

import contextlib
import ctypes
import functools
import sys
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from onnx import helper

from trt_bisect.errors import BisectError
from trt_bisect.graph.index import Graph
from trt_bisect.graph.shaping import sizing_inputs
from trt_bisect.loading.model import load_model
from trt_bisect.portable.driver import call_driver
from trt_bisect.recording.keeper import GLIMPSED, Arrays, Taken
from trt_bisect.recording.models import Models, Recorded
from trt_bisect.recording.patches import Method, wrapped
from trt_bisect.recording.sources import Source
from trt_bisect.tensors import Array, Profile, Tensors, identical

_ARRAYS = Arrays(
    np.ndarray.copy, lambda x: x.flat[:: x.size // GLIMPSED | 1].tobytes(), np.array_equal
)
_WHOLE_TYPES = ("tensor(int32)", "tensor(int64)", "tensor(bool)")
_LONGEST_SHAPE_TENSOR = 8


class _RecordedSession(Recorded):
    def __init__(self, source: Source, session: Any, names: tuple[str, ...]) -> None:
        super().__init__(source.name, _ARRAYS)
        self._source, self._names = source, names
        declared = {each.name: each for each in session.get_inputs()}
        self._dynamic = {n for n, x in declared.items() if not _is_fixed(x.shape)}
        # Flags and sizes choose what the model does, so the extremes of their values are kept too.
        self._by_value = {
            name
            for name, each in declared.items()
            if name not in self._dynamic
            and each.type in _WHOLE_TYPES
            and len(each.shape) <= 1
            and sum(each.shape) <= _LONGEST_SHAPE_TENSOR
        }

    def take(self, feed: Tensors, given: Mapping[str, Any]) -> Taken:
        sizes = [
            tuple(map(int, feed[name].flat)) if name in self._by_value else feed[name].shape
            for name in self._names
        ]
        return self._keeper.take(feed, tuple(sizes), lambda n: _can_hold(feed[n], given[n]))

    @property
    def model(self) -> Any:
        return self._source.model()

    @property
    def inputs(self) -> list[Any]:
        samples: list[Tensors] = []
        for sample in self._keeper.samples():
            if not any(identical(sample, each) for each in samples):
                samples.append(sample)
        return samples

    @property
    def profile(self) -> Profile | None:
        bounds = zip(self._names, self._keeper.sizes.bounds(), strict=True)
        return {name: each for name, each in bounds if name in self._ranged} or None

    @functools.cached_property
    def _ranged(self) -> set[str]:
        sizing = sizing_inputs(Graph(load_model(self.model))) if self._by_value else set()
        return self._dynamic | (self._by_value & sizing)


def _can_hold(array: Array, given: Any) -> bool:
    """Say whether an array keeps its memory, as the results of ONNX Runtime and PyTorch do.

    Shared memory may be unmapped after the call, and a view of an OrtValue may be freed.
    """
    base = array.base
    while isinstance(base, np.ndarray):
        base = base.base
    return base is None or (array is given and type(base).__name__ in ("PyCapsule", "Tensor"))


def _is_fixed(dims: list[Any]) -> bool:
    return all(isinstance(size, int) for size in dims)


def watch_sessions(models: Models, patches: contextlib.ExitStack) -> None:
    """Record each session's calls until the patches end."""
    try:
        import onnxruntime
    except ImportError:
        raise BisectError(
            "ONNX Runtime is not installed, so there is no session to record. Install it, or give "
            "the PyTorch modules to record, as in tb.record(module)."
        ) from None
    watcher = _Watcher(models, onnxruntime.InferenceSession)
    session, binding = onnxruntime.InferenceSession, onnxruntime.IOBinding
    for owner, name, wrap in (
        (session, "__init__", watcher.making),
        # The native method, since a program may hold a session's `run` from before the block.
        (onnxruntime.capi._pybind_state.InferenceSession, "run", watcher.running_natively),
        (session, "run_async", watcher.running),
        (session, "run_with_ort_values", watcher.running),
        (session, "run_with_iobinding", watcher.running_bound),
        (binding, "bind_cpu_input", watcher.binding(lambda name, arr_on_cpu: arr_on_cpu)),
        (binding, "bind_ortvalue_input", watcher.binding(lambda name, ortvalue: ortvalue)),
        (binding, "bind_input", watcher.binding(_Address)),
    ):
        patches.enter_context(wrapped(owner, name, wrap))


class _Watcher:
    """Makes the wrappers of ONNX Runtime's methods."""

    def __init__(self, models: Models, session_class: type) -> None:
        self._models, self._session_class = models, session_class
        self._sources = weakref.WeakKeyDictionary[Any, Source]()
        self._owners = weakref.WeakKeyDictionary[Any, Any]()
        self._bound = weakref.WeakKeyDictionary[Any, dict[str, Any]]()

    def making(self, method: Method) -> Method:
        def make(session: Any, *arguments: Any, **options: Any) -> None:
            method(session, *arguments, **options)
            # Its file may be gone by the first call, which reports any error.
            with contextlib.suppress(Exception):
                self._sources[session] = Source(session)

        return make

    def running_natively(self, method: Method) -> Method:
        def run(native: Any, outputs: Any, feed: Any, *rest: Any) -> Any:
            return self._models.during(
                lambda: method(native, outputs, feed, *rest),
                lambda: self._take(self._owner(native), feed),
            )

        return run

    def running(self, method: Method) -> Method:
        def run(session: Any, *arguments: Any, **options: Any) -> Any:
            feeds = (x for x in (*arguments, *options.values()) if isinstance(x, Mapping))
            return self._models.during(
                lambda: method(session, *arguments, **options),
                lambda: self._take(session, next(feeds)),
            )

        return run

    def running_bound(self, method: Method) -> Method:
        def run(session: Any, iobinding: Any, *arguments: Any, **options: Any) -> Any:
            return self._models.during(
                lambda: method(session, iobinding, *arguments, **options),
                lambda: self._take(session, self._feed_of(session, iobinding)),
            )

        return run

    def binding(self, value_of: Callable[..., Any]) -> Callable[[Method], Method]:
        def wrap(method: Method) -> Method:
            def bind(iobinding: Any, name: str, *arguments: Any, **options: Any) -> None:
                method(iobinding, name, *arguments, **options)
                self._bound.setdefault(iobinding, {})[name] = value_of(name, *arguments, **options)

            return bind

        return wrap

    def _owner(self, native: Any) -> Any:
        """Find the Python session that is calling a native one."""
        if (owner := self._owners.get(native)) is None:
            frame: Any = sys._getframe(1)  # Its own would be a cycle, which holds the inputs.
            while not isinstance(frame.f_locals.get("self"), self._session_class):
                frame = frame.f_back
            owner = self._owners[native] = weakref.ref(frame.f_locals["self"])
        return owner()

    def _feed_of(self, session: Any, iobinding: Any) -> dict[str, Any]:
        """Give what is bound. The binding itself holds some of what was bound before the block."""
        values = getattr(iobinding, "_bound_inputs", {}).items()
        earlier = iobinding._numpy_obj_references | {n: x for n, x in values if x is not None}
        feed: dict[str, Any] = earlier | self._bound.get(iobinding, {})
        if lacking := [each.name for each in session.get_inputs() if each.name not in feed]:
            raise BisectError(f"'{lacking[0]}' was bound before the block. Bind it inside.")
        return feed

    def _take(self, session: Any, feed: Mapping[str, Any]) -> tuple[Recorded, Taken]:
        if (source := self._sources.get(session)) is None:
            source = self._sources[session] = Source(session)
        arrays = {n: x if type(x) is np.ndarray else _as_array(x) for n, x in feed.items()}
        ranks = frozenset([(name, array.ndim) for name, array in arrays.items()])
        recorded = self._models.entry(
            (source.key, ranks), lambda: _RecordedSession(source, session, tuple(arrays))
        )
        return recorded, recorded.take(arrays, feed)


def _as_array(value: Any) -> Array:
    return np.asarray(value.numpy() if hasattr(value, "numpy") else value)


class _Address:
    """An input that is bound by its address. It takes the arguments of `IOBinding.bind_input`."""

    def __init__(
        self,
        name: str,
        device_type: str,
        device_id: int,
        element_type: Any,
        shape: Any,
        buffer_ptr: int,
    ) -> None:
        self._device, self._address = device_type, buffer_ptr
        self._element, self._shape = element_type, tuple(shape)

    def numpy(self) -> Array:
        """Copy what lies there now. The memory may be freed after the call."""
        kind = self._element
        dtype = helper.tensor_dtype_to_np_dtype(kind) if isinstance(kind, int) else kind
        array = np.empty(self._shape, dtype)
        if self._device == "cpu":
            ctypes.memmove(array.ctypes.data, self._address, array.nbytes)
        elif self._device != "cuda":
            raise BisectError(f"Memory on '{self._device}' cannot be read. Bind an OrtValue.")
        elif array.nbytes:
            call_driver("cuMemcpyDtoH", array.ctypes.data, self._address, array.nbytes)
        return array
