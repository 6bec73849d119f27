"""Pure ONNX edits. Nothing here runs a model or changes one that it is given."""

from trt_bisect.graph.index import Graph, reachable
