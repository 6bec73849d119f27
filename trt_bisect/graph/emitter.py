"""Write new nodes, with names that no other node or tensor has."""

from typing import Any

import numpy as np
from onnx import NodeProto, helper, numpy_helper


class Emitter:
    """Collects new nodes in `nodes`. No name in the model may begin with its prefix."""

    def __init__(self, prefix: str, doc_string: str | None = None) -> None:
        self._prefix, self._doc_string = prefix, doc_string
        self.nodes: list[NodeProto] = []
        self.count = 0
        """How many names it has given out."""

    def fresh(self) -> str:
        """Give a new name."""
        self.count += 1
        return f"{self._prefix}{self.count}"

    def emit(self, op: str, *operands: str, result: str = "", **attributes: Any) -> str:
        """Add a node, and give the name of its result, which by default is a new one."""
        name = self.fresh()
        self.nodes.append(
            helper.make_node(op, operands, [result or name], name, self._doc_string, **attributes)
        )
        return result or name

    def emit_constant(self, value: Any, dtype: Any = np.int64) -> str:
        """Add a Constant node, and give the name of its result."""
        return self.emit("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def take(self) -> list[NodeProto]:
        """Hand over the nodes that were added since the last call."""
        nodes, self.nodes = self.nodes, []
        return nodes
