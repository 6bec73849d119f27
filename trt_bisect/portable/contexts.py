"""Choose the kernels that an execution context runs.

TensorRT-RTX starts each new shape of a dynamic engine on fallback kernels, and changes to
specialised ones when it has compiled them in the background. Either set may have a fault.
"""

from typing import Any, Optional, Tuple


def can_specialise(engine: Any) -> bool:
    config = engine.create_runtime_config() if hasattr(engine, "create_runtime_config") else None
    if not hasattr(config, "dynamic_shapes_kernel_specialization_strategy"):
        return False
    names = map(engine.get_tensor_name, range(engine.num_io_tensors))
    return any(
        -1 in tuple(engine.get_tensor_shape(name)) or engine.is_shape_inference_io(name)
        for name in names
        if engine.get_tensor_mode(name).name == "INPUT"
    )


def make_context(engine: Any, specialised: Optional[bool]) -> Tuple[Any, Any]:
    """The context or None, and what must outlive it. By default TensorRT chooses."""
    if specialised is None or not can_specialise(engine):
        return engine.create_execution_context(), None
    config = engine.create_runtime_config()
    strategies = type(config.dynamic_shapes_kernel_specialization_strategy)
    strategy = strategies.EAGER if specialised else strategies.NONE
    config.dynamic_shapes_kernel_specialization_strategy = strategy
    return engine.create_execution_context(config), config
