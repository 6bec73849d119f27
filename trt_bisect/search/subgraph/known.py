"""What holds for a model's tensors whatever its inputs are, which a rewrite may then rely on.

A size that was the same at a few shapes may still vary, as padding to a multiple does. So it is
fixed only if ONNX infers that, or if no input and no node before it can change a shape. Of what
the model declares, only the shapes of its inputs count.
"""

from onnx import NodeProto, TensorProto, helper

from trt_bisect.graph import edit, proved, types, walk
from trt_bisect.graph.index import SHAPE_OPS
from trt_bisect.graph.settled import fixed_sizes
from trt_bisect.graph.shaping import is_shaped_by
from trt_bisect.graph.types import TensorType
from trt_bisect.rewrites import Known, types_within
from trt_bisect.search.subgraph import Cutter
from trt_bisect.tensors import Array, is_float

# The operand whose length sets the rank of the result.
_RANKING = {"ConstantOfShape": 0, **dict.fromkeys(("Reshape", "Expand", "Squeeze", "Unsqueeze"), 1)}


def known_of(cutter: Cutter) -> Known:
    return _Facts(cutter).known


def is_shaped_by_data(cutter: Cutter) -> bool:
    """Say whether the values of an input may decide a shape, or which nodes run."""
    return any(is_shaped_by(node, cutter.data_free) for node in cutter.graph.nodes)


class _Facts:
    """Follows, in running order, which tensors may change their values, sizes or rank."""

    def __init__(self, cutter: Cutter) -> None:
        self._graph = graph = cutter.graph
        self._values, self._inferred = cutter.values, proved.infer(graph.model)
        self._has_narrow = any(x.element in edit.NARROW_FLOATS for x in self._inferred.values())
        # Q/DQ nodes on weights are how a model asks for INT8, so they must stay.
        self._quantised = graph.descendants(graph.quantising())
        self._fixed = set(cutter.constant)
        self._resized = {n for n, x in graph.inputs.items() if types.declared(x).size is None}
        self._unranked: set[str] = set()
        self.known = Known(self._type, self._value)
        for node, reads, writes in zip(graph.nodes, graph.reads, graph.writes, strict=True):
            if walk.op(node) in SHAPE_OPS:
                self._fixed.update(writes if self._resized.isdisjoint(reads) else ())
                self._resized.update(() if self._unranked.isdisjoint(reads) else writes)
            elif self._picks_fixed_sizes(node) or (
                self._fixed.issuperset(reads) and cutter.data_free.issuperset(writes)
            ):
                self._fixed.update(writes)
            elif is_shaped_by(node, self._fixed) or not self._resized.isdisjoint(reads):
                self._resized.update(n for n in writes if self._proved(n).size is None)
                unsure = [name for name in writes if self._proved(name).dims is None]
                if unsure and (self._unranked.intersection(reads) or self._changes_rank(node)):
                    self._unranked.update(unsure)

    def _type(self, name: str) -> TensorType | None:
        kind, values = self._inferred.get(name), self._values
        if name not in values or name in self._graph.weights:
            return kind
        dims: tuple[int | None, ...] | None = values.outline(name).shape
        if name in self._resized and (dims := self._proved(name).dims) is None:
            dims = None if name in self._unranked else (None,) * values.outline(name).ndim
        # The reference has every float as FP32, so only inference can tell a narrower one.
        is_unsure = not kind and self._has_narrow and is_float(values.outline(name).dtype)
        element = helper.np_dtype_to_tensor_dtype(values.dtype(name))
        return TensorType(TensorProto.UNDEFINED if is_unsure else element, dims)

    def _value(self, name: str) -> Array | None:
        is_fixed = name in self._fixed and name in self._values
        is_kept = self._graph.producer.get(name) in self._quantised
        return self._values.typed(name) if is_fixed and not is_kept else None

    def _picks_fixed_sizes(self, node: NodeProto) -> bool:
        """Say whether a node takes, from a shape that varies, only sizes that do not."""
        graph = self._graph
        sizes = fixed_sizes(
            node,
            lambda name: next((graph.nodes[i] for i in graph.producers([name])), None),
            lambda name: self._proved(name).dims,
            self._value,
            walk.opset(graph.model),
        )
        return sizes is not None

    def _proved(self, name: str) -> TensorType:
        return self._inferred.get(name) or TensorType(TensorProto.UNDEFINED, None)

    def _changes_rank(self, node: NodeProto) -> bool:
        """Say whether a result may have another rank at other inputs, though no operand does."""
        op, model = walk.op(node), self._graph.model
        if walk.holds_nodes(model, node):
            found = types_within(model, node, self.known)
            results = (found.get(name) for name in walk.writes(node))
            return any(not each or (each.element and each.dims is None) for each in results)
        if op == "Squeeze" and not any(node.input[1:]):
            return not walk.attribute(node, "axes") and node.input[0] in self._resized
        drops_axes = op.startswith("Reduce") and not walk.attribute(node, "keepdims", 1)
        slot = 1 if drops_axes else _RANKING.get(op)
        return slot is not None and not self._resized.isdisjoint(node.input[slot : slot + 1])
