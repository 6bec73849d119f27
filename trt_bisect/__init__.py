"""Find the node at which TensorRT gets an ONNX model wrong, and get a small reproducer."""

from trt_bisect.api import bisect, compare
from trt_bisect.backends.custom import Custom
from trt_bisect.backends.onnx_runtime import OnnxRuntime
from trt_bisect.backends.trt import TensorRT
from trt_bisect.errors import BisectError
from trt_bisect.report.report import Report
from trt_bisect.report.reproducer import Reproducer

__all__ = [
    "BisectError",
    "Custom",
    "OnnxRuntime",
    "Report",
    "Reproducer",
    "TensorRT",
    "bisect",
    "compare",
]
