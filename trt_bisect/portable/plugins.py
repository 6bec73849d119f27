"""Load plugins. A registry belongs to one process."""

import ctypes
import runpy
from pathlib import Path
from typing import Any, List, Sequence

from trt_bisect.errors import BisectError


def plugin_name(plugin: Any) -> str:
    """Of a function or a file, with no folder."""
    return getattr(plugin, "__name__", "function") if callable(plugin) else Path(plugin).name


def load_plugins(trt: Any, logger: Any, plugins: Sequence[Any]) -> List[object]:
    """Register the standard plugins and these. Keep the result, which keeps Python ones alive."""
    if hasattr(trt, "init_libnvinfer_plugins"):
        trt.init_libnvinfer_plugins(logger, "")
    return [_load_plugin(trt, each) for each in plugins]


def _load_plugin(trt: Any, plugin: Any) -> object:
    if not callable(plugin) and Path(plugin).suffix != ".py":
        return _load_library(trt, Path(plugin))
    try:
        return plugin() if callable(plugin) else runpy.run_path(str(plugin))
    except Exception as error:
        raise BisectError(
            f"The plugin {plugin_name(plugin)} raised {error!r}. "
            "It must register its creators when it runs in a new process."
        ) from None


def registered(trt: Any) -> List[str]:
    registry = trt.get_plugin_registry()
    # TensorRT 10 renamed the list.
    name = "all_creators" if hasattr(registry, "all_creators") else "plugin_creator_list"
    return [getattr(each, "name", "") for each in getattr(registry, name) or ()]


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
