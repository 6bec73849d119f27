"""TensorRT's standard plugins, written in ONNX ops so that a reference can run them."""

from trt_bisect.graph.plugins.spelling import STANDARD, definition, spelled_out

__all__ = ["STANDARD", "definition", "spelled_out"]
