"""Any function, or a Polygraphy runner, as a target or reference."""

import inspect
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, Protocol, TypeAlias, get_args, runtime_checkable

from onnx import ModelProto

from trt_bisect.backends.base import Backend, Capabilities, EnterPhase, Job, Precision, Run
from trt_bisect.errors import BisectError
from trt_bisect.graph.profiles import first_admitting
from trt_bisect.loading.arrays import as_array
from trt_bisect.tensors import Profile, Tensors, cast


@runtime_checkable
class PolygraphyRunner(Protocol):
    is_active: bool

    def activate(self) -> None: ...
    def deactivate(self) -> None: ...
    def get_input_metadata(self, use_numpy_dtypes: bool) -> Any: ...
    def infer(self, feed_dict: Tensors) -> Mapping[str, Any]: ...


RunFunction: TypeAlias = (
    Callable[[ModelProto, Tensors, Profile | None], Mapping[str, Any] | PolygraphyRunner]
    | PolygraphyRunner
)


@dataclass(frozen=True)
class Custom(Backend):
    """A function `(model, inputs, profile) -> outputs by name`, with the precision it may use.

    A bare function can be given wherever a backend can, and is allowed TF32 rounding. It may
    return a Polygraphy runner for the model in place of the outputs. A runner that is given by
    itself holds one model, so it is compared but cannot be bisected.
    """

    function: RunFunction
    precision: Precision = "tf32"

    def __post_init__(self) -> None:
        check_precision(self.precision)
        if self._holds_one_model:
            return
        remedy = "Give tb.TensorRT(), tb.OnnxRuntime() or a function (model, inputs, profile)."
        if isinstance(self.function, str | os.PathLike):
            remedy += " For a built engine, give tb.TensorRT(engine=path)."
        if not callable(self.function) or inspect.isclass(self.function):
            raise BisectError(f"{self.function!r} is not a backend. {remedy}")
        try:
            inspect.signature(self.function).bind(None, None, None)
        except TypeError:
            raise BisectError(f"{self._name} does not take three arguments. {remedy}") from None
        except ValueError:
            pass  # Compiled functions may have no signature.

    @property
    def _name(self) -> str:
        return getattr(self.function, "__name__", type(self.function).__name__)

    @property
    def _holds_one_model(self) -> bool:
        return isinstance(self.function, PolygraphyRunner)

    def _functions(self) -> list[object]:
        return [self.function]

    def _has_own(self, op: str) -> bool:
        return True

    def _start(self, worker: int) -> Capabilities:
        if self._holds_one_model:
            return Capabilities(f"Polygraphy's {self._name}", self.precision, takes_any_model=False)
        return Capabilities(
            f"the function {self._name}",
            self.precision,
            builds_once=False,
            is_function=True,
            identity="a function",
            timing="one call, with any build that it makes",
        )

    def _build(self, job: Job, enter: EnterPhase) -> Run:
        if isinstance(runner := self.function, PolygraphyRunner):
            enter("build")
            if not runner.is_active:
                runner.activate()
            return lambda sample, timed: timed(lambda: _infer(runner, sample))
        return lambda sample, timed: timed(lambda: self._call(job, sample))

    def _call(self, job: Job, sample: Tensors) -> Tensors:
        # Fresh copies for every call, since the function may change its arguments.
        model = ModelProto.FromString(job.as_given())
        kinds = {value.name: value.type.WhichOneof("value") for value in model.graph.output}
        names = [name for name, kind in kinds.items() if kind in (None, "tensor_type")]
        declarations = {value.name: value for value in model.graph.input}
        active = first_admitting(job.profiles, declarations, sample)
        profile = None if active is None else dict(job.profiles[active])
        assert callable(self.function)
        result = self.function(model, {name: x.copy() for name, x in sample.items()}, profile)
        if isinstance(runner := result, PolygraphyRunner):
            runner.activate()
            result = _infer(runner, sample)
            runner.deactivate()  # After an error the worker is replaced.
        if not isinstance(result, Mapping):
            got = f"a {type(result).__name__}"
        elif missing := [name for name in names if result.get(name) is None]:
            got = f"nothing for '{missing[0]}'"
        else:
            return {name: as_array(result[name], f"The output '{name}'") for name in names}
        raise BisectError(
            f"{self._name} returned {got}. "
            "Return a dict with an array for every output of the model that it is given."
        )


def _infer(runner: PolygraphyRunner, sample: Tensors) -> Tensors:
    """It takes inputs in its engine's types, and uses its output buffers again."""
    wanted = runner.get_input_metadata(use_numpy_dtypes=False)
    feeds = {name: cast(sample[name], each.dtype.numpy()) for name, each in wanted.items()}
    return {name: as_array(x, f"The output '{name}'") for name, x in runner.infer(feeds).items()}


def check_precision(precision: str) -> None:
    if precision not in get_args(Precision):
        raise BisectError(f"Unknown precision {precision!r}. Use one of {get_args(Precision)}.")
