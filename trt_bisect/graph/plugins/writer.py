"""Write the nodes of a plugin's definition, at any opset from 11."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from onnx import NodeProto, TensorProto, helper, numpy_helper

from trt_bisect.graph import walk
from trt_bisect.graph.emitter import Emitter

OLDEST_OPSET = 11


class Undefined(Exception):
    """The plugin has a setting whose result we cannot state exactly."""


class Writer(Emitter):
    """`writer.Add(x, 0.5)` adds a node and gives its result's name.

    A float becomes a constant of the plugin's own float type, and an int or a list one of INT64.
    """

    def __init__(self, node: NodeProto, element: int, prefix: str) -> None:
        super().__init__(prefix)
        self.node, self.element = node, element

    def __getattr__(self, op: str) -> Callable[..., str]:
        if not op[:1].isupper():
            raise AttributeError(op)
        return partial(self._add, op)

    def setting(self, name: str, default: Any = None) -> Any:
        """Read an attribute. Exporters write one number as a list, or as a tensor, too."""
        value = walk.attribute(self.node, name, default)
        if value is None:
            raise Undefined(name)
        value = numpy_helper.to_array(value) if isinstance(value, TensorProto) else value
        return np.ravel(value)[0].item()

    def constant(self, value: Any, dtype: Any = None) -> str:
        own = helper.tensor_dtype_to_np_dtype(self.element)
        dtype = dtype or (own if np.asarray(value).dtype.kind == "f" else np.int64)
        return self.emit_constant(value, dtype)

    def length(self, tensor: str, axis: int) -> str:
        """Give one dimension, as a vector of one element."""
        return self.Gather(self.Shape(tensor), [axis])

    def count_to(self, length: str) -> str:
        return self.Range(0, self.Reshape(length, self.constant([], np.int64)), 1)

    def join(self, *parts: Any, axis: int = 0) -> str:
        return self.Concat(*parts, axis=axis)

    def as_float(self, tensor: str) -> str:
        return self.Cast(tensor, to=self.element)

    def largest(self, tensor: str, count: Any) -> tuple[str, str]:
        """Give the largest values along the last axis, and their indices."""
        values, indices = self._add("TopK", tensor, count), self.fresh()
        self.nodes[-1].output.append(indices)
        return values, indices

    def _add(self, op: str, *operands: Any, **attributes: Any) -> str:
        names = [x if isinstance(x, str) else self.constant(x) for x in operands]
        return self.emit(op, *names, **attributes)
