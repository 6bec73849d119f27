"""Choose the kernels that an execution context runs.

TensorRT-RTX starts each new shape of a dynamic engine on fallback kernels, and changes to
specialised ones when it has compiled them in the background. Either set may have a fault.
"""

import contextlib
from typing import Any, Callable, ContextManager, Dict, Iterator, Optional, Tuple

# Takes a runtime cache, and surrounds the compiling that fills it.
Sharing = Callable[[Any], ContextManager[None]]


def can_specialise(engine: Any) -> bool:
    config = engine.create_runtime_config() if hasattr(engine, "create_runtime_config") else None
    has_strategy = hasattr(config, "dynamic_shapes_kernel_specialization_strategy")
    return has_strategy and has_ranged_inputs(engine)


def has_ranged_inputs(engine: Any) -> bool:
    names = map(engine.get_tensor_name, range(engine.num_io_tensors))
    return any(
        -1 in tuple(engine.get_tensor_shape(name)) or engine.is_shape_inference_io(name)
        for name in names
        if engine.get_tensor_mode(name).name == "INPUT"
    )


@contextlib.contextmanager
def unshared(cache: Any) -> Iterator[None]:
    yield


class Contexts:
    """Makes an engine's contexts. Those of one number share a runtime cache, to compile less.

    Contexts that run at once must not: on TensorRT-RTX 1.4, a healthy MatMul then fails to enqueue.
    """

    def __init__(self, engine: Any, sharing: Sharing) -> None:
        self._engine, self._sharing = engine, sharing
        self._caches: Dict[int, Any] = {}

    def make(self, number: int, specialised: Optional[bool]) -> Tuple[Any, Any]:
        """Give the context or None, and what must outlive it. By default TensorRT chooses."""
        engine = self._engine
        config = (
            engine.create_runtime_config() if hasattr(engine, "create_runtime_config") else None
        )
        if not hasattr(config, "create_runtime_cache"):
            return engine.create_execution_context(), None
        assert config is not None
        if specialised is not None and can_specialise(engine):
            strategies = type(config.dynamic_shapes_kernel_specialization_strategy)
            strategy = strategies.EAGER if specialised else strategies.NONE
            config.dynamic_shapes_kernel_specialization_strategy = strategy
        is_first = number not in self._caches
        if is_first:
            self._caches[number] = config.create_runtime_cache()
        cache = self._caches[number]
        with (self._sharing if is_first else unshared)(cache):
            config.set_runtime_cache(cache)
            return engine.create_execution_context(config), (config, cache)
