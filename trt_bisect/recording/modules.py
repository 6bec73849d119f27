"""Record the calls to PyTorch modules."""

import contextlib
import inspect
import threading
from collections import Counter
from collections.abc import Sequence
from typing import Any

from trt_bisect.errors import BisectError
from trt_bisect.pytorch import is_module
from trt_bisect.pytorch.calls import Call, as_numpy, torch
from trt_bisect.recording.keeper import GLIMPSED, Arrays, Taken
from trt_bisect.recording.models import Models, Recorded
from trt_bisect.recording.patches import Method, wrapped
from trt_bisect.tensors import Profile

# An argument that is no tensor is fixed by the export, so each of its values is a model of its own.
_MOST_KINDS_OF_CALL = 8


def _copy(tensor: Any) -> Any:
    """Make a plain copy, which an export can use even if it is made in inference mode."""
    with torch().inference_mode(False):
        return tensor.detach().clone()


_TENSORS = Arrays(
    _copy,
    lambda x: as_numpy(x.detach().flatten()[:: x.numel() // GLIMPSED | 1]).tobytes(),
    lambda x, y: bool(x.equal(y)),
)


class _RecordedModule(Recorded):
    def __init__(self, module: Any, first: Call) -> None:
        super().__init__(type(module).__name__, _TENSORS)
        self._module, self._names = module, list(first.tensors)
        self._form = first.with_tensors([torch().empty(0) for _ in self._names])

    @property
    def model(self) -> Any:
        return self._module

    @property
    def inputs(self) -> list[Any]:
        calls = (self._form.with_tensors(each.values()) for each in self._keeper.samples())
        return [call.arguments for call in calls]

    @property
    def profile(self) -> Profile | None:
        bounds = zip(self._names, self._keeper.sizes.bounds(), strict=True)
        return {name: each for name, each in bounds if each[0] != each[2]} or None


def watch_modules(modules: Sequence[Any], models: Models, patches: contextlib.ExitStack) -> None:
    """Record the calls to these modules until the patches end.

    Their classes are patched. A hook would be copied and pickled with a module, and makes
    nn.Transformer take another path, with other results.
    """
    for module in modules:
        if not is_module(module):
            raise BisectError(
                f"tb.record takes PyTorch modules, and got a {type(module).__name__}. With no "
                "argument, it records every ONNX Runtime session."
            )
        if isinstance(module, torch().jit.ScriptModule):
            raise BisectError(
                "The module is TorchScript. Record the nn.Module that it was made of."
            )
    watcher = _Watcher(modules, models)
    for kind in {type(module) for module in modules}:
        # A call is seen before the module's own hooks, which the export includes.
        for name in ("__call__", "forward"):
            patches.enter_context(wrapped(kind, name, watcher.calling))


class _Watcher:
    def __init__(self, modules: Sequence[Any], models: Models) -> None:
        self._signatures = {id(each): inspect.signature(each.forward) for each in modules}
        self._modules, self._models = modules, models  # Held, so that no other gets their ids.
        self._running: set[tuple[int, int]] = set()
        self._kinds = Counter[int]()

    def calling(self, method: Method) -> Method:
        def call(module: Any, /, *arguments: Any, **options: Any) -> Any:
            is_traced = torch().compiler.is_compiling() or torch().jit.is_tracing()
            if is_traced or id(module) not in self._signatures:
                return method(module, *arguments, **options)
            if (key := (threading.get_ident(), id(module))) in self._running:
                return method(module, *arguments, **options)
            self._running.add(key)
            try:
                return self._models.during(
                    lambda: method(module, *arguments, **options),
                    lambda: self._take(module, arguments, options),
                )
            finally:
                self._running.discard(key)

        return call

    def _take(self, module: Any, arguments: Any, options: Any) -> tuple[Recorded, Taken]:
        call = Call(self._signatures[id(module)].bind(*arguments, **options))
        tensors = tuple((name, each.ndim, each.dtype) for name, each in call.tensors.items())
        key = id(module), tensors, frozenset(call.constants().items())
        recorded = self._models.entry(key, lambda: self._new(module, call))
        sizes = tuple(tuple(each.shape) for each in call.tensors.values())
        # Memory that PyTorch cannot resize is another's, which may be unmapped after the call.
        return recorded, recorded._keeper.take(
            call.tensors, sizes, lambda name: call.tensors[name].untyped_storage().resizable()
        )

    def _new(self, module: Any, call: Call) -> _RecordedModule:
        if self._kinds[id(module)] == _MOST_KINDS_OF_CALL:
            raise BisectError(
                f"{type(module).__name__} has had {_MOST_KINDS_OF_CALL} kinds of call, and each "
                "needs its own export. If an argument changes with each call, make it a tensor."
            )
        self._kinds[id(module)] += 1
        return _RecordedModule(module, call)
