"""Find the node at which TensorRT gets an ONNX model wrong, and get a small reproducer."""

import importlib
from typing import TYPE_CHECKING

from trt_bisect.backends.custom import Custom
from trt_bisect.backends.onnx_runtime import OnnxRuntime
from trt_bisect.backends.trt import TensorRT
from trt_bisect.errors import BisectError

if TYPE_CHECKING:
    from trt_bisect.api import (
        assert_builds,
        assert_match,
        bisect,
        compare,
        convert,
        probe,
        record,
        rerun,
        sweep,
        versions,
    )
    from trt_bisect.report.report import Report
    from trt_bisect.report.reproducer import Reproducer
    from trt_bisect.report.sweep import Sweep
else:

    def __getattr__(name):
        """Each worker imports this package, and starts sooner without the search."""
        if name not in __all__:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module("trt_bisect.api"), name)

    def __dir__():
        return sorted({*globals(), *__all__})


__all__ = [
    "BisectError",
    "Custom",
    "OnnxRuntime",
    "Report",
    "Reproducer",
    "Sweep",
    "TensorRT",
    "assert_builds",
    "assert_match",
    "bisect",
    "compare",
    "convert",
    "probe",
    "record",
    "rerun",
    "sweep",
    "versions",
]
