"""What holds for a model's tensors whatever its inputs are, which a rewrite may then rely on."""

from onnx import TensorProto, helper

from trt_bisect.graph import edit
from trt_bisect.graph.types import TensorType
from trt_bisect.rewrites import Known
from trt_bisect.search.subgraph import Cutter
from trt_bisect.tensors import Array, is_float

# The operands that set the shape of a result.
_SHAPING = {
    **dict.fromkeys(("Range", "ConstantOfShape", "HannWindow", "HammingWindow"), slice(None)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Slice", "Split", "Resize"), slice(1, None)),
    **dict.fromkeys(("Pad", "TopK", "OneHot", "Upsample", "AffineGrid", "Col2Im"), slice(1, 2)),
}
_SHAPED_BY_DATA = ("NonZero", "NonMaxSuppression", "Unique", "Compress", "If", "Loop")


def known_of(cutter: Cutter) -> Known:
    graph, values = cutter.graph, cutter.values
    by_data = graph.descendants(i for i in range(len(graph.nodes)) if _is_shaped_by_data(cutter, i))
    # Q/DQ nodes on weights are how a model asks for INT8, so they must stay.
    quantised = graph.descendants(graph.quantising())
    has_narrow = any(kind.element in edit.NARROW_FLOATS for kind in values.types.values())

    def type_of(name: str) -> TensorType | None:
        inferred = values.types.get(name)  # At the sample's shapes.
        if name in graph.weights:
            return inferred
        if name not in values:
            is_static = not inferred or not cutter.profiles or inferred.dims is None
            return inferred if is_static else _of_any_size(inferred)
        sizes = cutter.ranges.dims(name) if cutter.profiles else values[name].shape
        dims = [size if isinstance(size, int) else None for size in sizes]
        if graph.producer.get(name) in by_data:
            sure = inferred.dims if inferred and inferred.dims else [None] * len(dims)
            dims = [x if x == y else None for x, y in zip(dims, sure, strict=False)]
        # The reference has every float as FP32, so only inference can tell a narrower one.
        is_unsure = not inferred and has_narrow and is_float(values[name].dtype)
        element = helper.np_dtype_to_tensor_dtype(values.dtype(name))
        return TensorType(TensorProto.UNDEFINED if is_unsure else element, tuple(dims))

    def value_of(name: str) -> Array | None:
        if name not in values or graph.producer.get(name) in quantised:
            return None
        is_fixed = name in cutter.constant or (
            cutter.is_shape_tensor(name)
            and graph.producer[name] not in by_data
            and not (cutter.profiles and cutter.ranges.varies(name))
        )
        return values.typed(name) if is_fixed else None

    return Known(type_of, value_of)


def _of_any_size(kind: TensorType | None) -> TensorType | None:
    return kind and TensorType(kind.element, (None,) * len(kind.dims or ()))


def _is_shaped_by_data(cutter: Cutter, index: int) -> bool:
    graph = cutter.graph
    op, node = graph.op(index), graph.nodes[index]
    shaping = filter(None, node.input[_SHAPING.get(op, slice(0))])
    is_own = op in _SHAPED_BY_DATA or op != node.op_type  # Nothing is known of another domain.
    return is_own or not cutter.data_free.issuperset(shaping)
