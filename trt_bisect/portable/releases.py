"""Tell TensorRT's releases apart, and bridge what those before 8.5 do in other ways."""

import ctypes
import os
from types import SimpleNamespace
from typing import Any, Optional

# Before 8.4 a builder has no workspace unless it is given one, and many layers need some.
OLD_WORKSPACE = 2**30


def is_rtx(trt: Any) -> bool:
    return "rtx" in trt.__name__


def is_legacy(trt: Any) -> bool:
    return not is_rtx(trt) and major(trt) < 10


def major(trt: Any) -> int:
    return int(trt.__version__.split(".")[0])


def name_of(member: Any) -> str:
    """The enums of an old pybind11 have no `name`."""
    return getattr(member, "name", None) or str(member).rpartition(".")[2]


def set_workspace(trt: Any, config: Any, limit: Optional[int]) -> None:
    if not hasattr(config, "set_memory_pool_limit"):
        config.max_workspace_size = OLD_WORKSPACE if limit is None else limit
    elif limit is not None:
        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, limit)


def has_constraints(trt: Any) -> bool:
    """Say whether layers and tensors can be given types. 11 and RTX take the model's."""
    return any(hasattr(trt.BuilderFlag, x) for x in ("OBEY_PRECISION_CONSTRAINTS", "STRICT_TYPES"))


def constraint_flag(trt: Any, kind: str) -> Any:
    """For "obey" or "prefer". Before 8.2 there is one flag for both."""
    name = kind.upper() + "_PRECISION_CONSTRAINTS"
    return getattr(trt.BuilderFlag, name if hasattr(trt.BuilderFlag, name) else "STRICT_TYPES")


def build_plan(builder: Any, network: Any, config: Any) -> Any:
    """None if it fails."""
    if hasattr(builder, "build_serialized_network"):
        return builder.build_serialized_network(network, config)
    engine = builder.build_engine(network, config)
    if engine is None:
        return None
    with engine:  # TensorRT 7 frees nothing by itself.
        return engine.serialize()


def choose_dla(runtime: Any, core: Optional[int]) -> None:
    """TensorRT 7's runtime offers no choice in Python."""
    if core is not None and hasattr(runtime, "DLA_core"):
        runtime.DLA_core = core


def load_plan(runtime: Any, plan: Any) -> Any:
    """An engine that takes tensors by name, or None. 8.5 has both APIs, so the old can be tried."""
    engine = runtime.deserialize_cuda_engine(plan)
    is_old = not hasattr(engine, "num_io_tensors") or os.environ.get("TRT_BISECT_BINDINGS")
    return BindingEngine(engine) if is_old and hasattr(engine, "num_bindings") else engine


class BindingEngine:
    """The methods of 8.5's engine, made of those that take a binding's index."""

    def __init__(self, engine: Any) -> None:
        self.own, self.num_optimization_profiles = engine, engine.num_optimization_profiles
        # Each profile has its own run of bindings, and the first run has the plain names.
        self.num_io_tensors = engine.num_bindings // self.num_optimization_profiles
        self.places = {engine.get_binding_name(n): n for n in range(self.num_io_tensors)}
        self.context: Any = None
        if hasattr(engine, "create_engine_inspector"):
            self.create_engine_inspector = engine.create_engine_inspector

    def binding(self, name: str, profile: int) -> int:
        return int(self.places[name] + profile * self.num_io_tensors)

    def get_tensor_name(self, index: int) -> Any:
        return self.own.get_binding_name(index)

    def get_tensor_mode(self, name: str) -> Any:
        is_input = self.own.binding_is_input(self.places[name])
        return SimpleNamespace(name="INPUT" if is_input else "OUTPUT")

    def get_tensor_dtype(self, name: str) -> Any:
        return SimpleNamespace(name=name_of(self.own.get_binding_dtype(self.places[name])))

    def get_tensor_format(self, name: str) -> Any:
        return SimpleNamespace(name=name_of(self.own.get_binding_format(self.places[name])))

    def get_tensor_shape(self, name: str) -> Any:
        return self.own.get_binding_shape(self.places[name])

    def get_tensor_location(self, name: str) -> Any:
        return self.own.get_location(self.places[name])

    def get_tensor_profile_shape(self, name: str, profile: int) -> Any:
        return self.own.get_profile_shape(profile, self.binding(name, profile))

    def is_shape_inference_io(self, name: str) -> bool:
        return bool(self.own.is_shape_binding(self.places[name]))

    def create_execution_context(self) -> Optional["BindingContext"]:
        """Always the same one. TensorRT 7 frees none, and a profile serves only one at a time."""
        if self.context is None:
            self.context = self.own.create_execution_context()
        return None if self.context is None else BindingContext(self.context, self)


class BindingContext:
    """The same for its execution context. A shape tensor's address must be on the host."""

    def __init__(self, context: Any, engine: BindingEngine) -> None:
        self.own, self.engine = context, engine
        self.addresses = [0] * engine.own.num_bindings
        self.is_refused = False

    @property
    def active_optimization_profile(self) -> int:
        return int(self.own.active_optimization_profile)

    def binding(self, name: str) -> int:
        return self.engine.binding(name, self.active_optimization_profile)

    def set_optimization_profile_async(self, profile: int, stream: int) -> None:
        self.addresses = [0] * len(self.addresses)
        if hasattr(self.own, "set_optimization_profile_async"):
            self.own.set_optimization_profile_async(profile, stream)
        else:
            self.own.active_optimization_profile = profile

    def set_input_shape(self, name: str, shape: Any) -> Any:
        return self.own.set_binding_shape(self.binding(name), shape)

    def get_tensor_shape(self, name: str) -> Any:
        return self.own.get_binding_shape(self.binding(name))

    def set_tensor_address(self, name: str, address: int) -> None:
        index, engine = self.binding(name), self.engine.own
        self.addresses[index] = address
        if engine.is_shape_binding(index) and engine.binding_is_input(index):
            self.is_refused |= not self.own.set_shape_input(index, list(self.values(name)))

    def execute_async_v3(self, stream: int) -> bool:
        was_refused, self.is_refused = self.is_refused, False
        if was_refused or not self.own.execute_async_v2(self.addresses, stream):
            return False
        engine = self.engine.own
        for name in filter(self.engine.is_shape_inference_io, self.engine.places):
            index = self.binding(name)
            # No kernel writes such an output.
            if not engine.binding_is_input(index) and not engine.is_execution_binding(index):
                self.values(name)[:] = list(self.own.get_shape(index))
        return True

    def values(self, name: str) -> Any:
        count = 1
        for size in tuple(self.get_tensor_shape(name)):
            count *= size
        return (ctypes.c_int32 * count).from_address(self.addresses[self.binding(name)])
