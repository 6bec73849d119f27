"""Load plugins into a worker. A registry belongs to one process."""

import ctypes
import os
import runpy
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

from onnx import ModelProto, defs

from trt_bisect.backends.trt_settings import plugin_name
from trt_bisect.errors import BisectError
from trt_bisect.graph import walk


def load(trt: Any, plugin: str | os.PathLike[str] | Callable[[], object]) -> object:
    """Keep the result, since the registry does not keep a Python creator alive."""
    if not callable(plugin) and Path(plugin).suffix != ".py":
        return _load_library(trt, Path(plugin))
    try:
        return plugin() if callable(plugin) else runpy.run_path(str(plugin))
    except Exception as error:
        raise BisectError(
            f"The plugin {plugin_name(plugin)} raised {error!r}. "
            "It must register its creators when it runs in a new process."
        ) from None


def registered(trt: Any) -> frozenset[str]:
    registry = trt.get_plugin_registry()
    # TensorRT 10 renamed the list.
    name = "all_creators" if hasattr(registry, "all_creators") else "plugin_creator_list"
    return frozenset(getattr(each, "name", "") for each in getattr(registry, name) or ())


def refuse_local(model: ModelProto, in_worker: Callable[[], frozenset[str]]) -> None:
    """For the user's process. The model would fail in a worker, though it builds for them."""
    functions = {each.name for each in model.functions}
    ops = {node.op_type for node in walk.every_node(model)} - functions
    unknown = {op for op in ops if not defs.has(op)}
    for trt in filter(None, map(sys.modules.get, ("tensorrt", "tensorrt_rtx") if unknown else ())):
        if local := sorted((unknown & registered(trt)) - in_worker()):
            raise BisectError(
                f"The plugins {local} are registered only in this process, and engines are built "
                "in another. Give tb.TensorRT(plugins=[...]) the library, the .py file or a "
                "function that registers them."
            )


def _load_library(trt: Any, file: Path) -> ctypes.CDLL:
    path = str(file.resolve() if file.exists() else file)
    try:
        # Most libraries register their plugins as they load. Newer ones wait to be asked.
        library = ctypes.CDLL(path, ctypes.RTLD_GLOBAL)
    except OSError as error:
        raise BisectError(
            f"Cannot load the plugin library {path}: {error}. "
            "Check the path, and that it was built for this TensorRT."
        ) from None
    registry = trt.get_plugin_registry()
    if hasattr(library, "setLoggerFinder") and hasattr(registry, "load_library"):
        registry.load_library(path)
    return library
