"""Find the node at which TensorRT gets an ONNX model wrong, and get a small reproducer."""

from trt_bisect.api import assert_match, bisect, compare, rerun, sweep
from trt_bisect.backends.custom import Custom
from trt_bisect.backends.onnx_runtime import OnnxRuntime
from trt_bisect.backends.trt import TensorRT
from trt_bisect.errors import BisectError
from trt_bisect.report.report import Report
from trt_bisect.report.reproducer import Reproducer
from trt_bisect.report.sweep import Sweep

__all__ = [
    "BisectError",
    "Custom",
    "OnnxRuntime",
    "Report",
    "Reproducer",
    "Sweep",
    "TensorRT",
    "assert_match",
    "bisect",
    "compare",
    "rerun",
    "sweep",
]
