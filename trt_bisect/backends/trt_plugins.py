"""Refuse a model whose plugins no worker has. A registry belongs to one process."""

import sys
from collections.abc import Callable

from onnx import ModelProto, defs

from trt_bisect.errors import BisectError
from trt_bisect.graph import walk
from trt_bisect.portable.plugins import registered


def refuse_local(model: ModelProto, in_worker: Callable[[], frozenset[str]]) -> None:
    """For the user's process. The model would fail in a worker, though it builds for them."""
    functions = {each.name for each in model.functions}
    ops = {node.op_type for node in walk.every_node(model)} - functions
    unknown = {op for op in ops if not defs.has(op)}
    for trt in filter(None, map(sys.modules.get, ("tensorrt", "tensorrt_rtx") if unknown else ())):
        if local := sorted(unknown.intersection(registered(trt)) - in_worker()):
            raise BisectError(
                f"The plugins {local} are registered only in this process, and engines are built "
                "in another. Give tb.TensorRT(plugins=[...]) the library, the .py file or a "
                "function that registers them."
            )
