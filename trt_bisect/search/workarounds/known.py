"""What holds for a model's tensors whatever its inputs are, which a rewrite may then rely on.

A size that was the same at a few shapes may still vary, as padding to a multiple does. So it is
fixed only if ONNX infers that, or if no input and no node before it can change a shape.
"""

from onnx import TensorProto, helper

from trt_bisect.graph import edit, types
from trt_bisect.graph.types import TensorType
from trt_bisect.rewrites import Known
from trt_bisect.search.subgraph import Cutter
from trt_bisect.tensors import Array, is_float

# The operands that set the shape of a result.
_SHAPING = {
    **dict.fromkeys(("Range", "ConstantOfShape", "HannWindow", "HammingWindow"), slice(None)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Slice", "Split", "Resize"), slice(1, None)),
    **dict.fromkeys(("Pad", "TopK", "OneHot", "Upsample", "AffineGrid", "Col2Im"), slice(1, 2)),
    **dict.fromkeys(("CenterCropPad", "DFT", "STFT", "Squeeze", "Unsqueeze"), slice(1, None)),
    "MaxUnpool": slice(2, 3),
}
_SHAPED_BY_DATA = ("NonZero", "NonMaxSuppression", "Unique", "Compress", "If", "Loop")


def known_of(cutter: Cutter) -> Known:
    graph, values, inferred = cutter.graph, cutter.values, types.infer(cutter.graph.model, {})
    nodes = range(len(graph.nodes))
    dynamic = (n for n, value in graph.inputs.items() if types.declared(value).size is None)
    sources = {index for name in dynamic for index in graph.consumers.get(name, ())}
    varying = graph.descendants(sources.union(i for i in nodes if _is_shaped_by_data(cutter, i)))
    # The branches of an If may differ even in rank.
    ifs = (index for index in nodes if graph.op(index) == "If")
    unranked = graph.descendants(
        i
        for i in ifs
        if any(n not in inferred or inferred[n].dims is None for n in graph.writes[i])
    )
    # Q/DQ nodes on weights are how a model asks for INT8, so they must stay.
    quantised = graph.descendants(graph.quantising())
    has_narrow = any(kind.element in edit.NARROW_FLOATS for kind in inferred.values())

    def type_of(name: str) -> TensorType | None:
        kind, writer = inferred.get(name), graph.producer.get(name)
        if name not in values or name in graph.weights:
            return kind
        dims: tuple[int | None, ...] | None = values[name].shape
        if writer is None or writer in varying:
            of_any_size = None if writer in unranked else (None,) * values[name].ndim
            dims = kind.dims if kind and kind.dims is not None else of_any_size
        # The reference has every float as FP32, so only inference can tell a narrower one.
        is_unsure = not kind and has_narrow and is_float(values[name].dtype)
        element = helper.np_dtype_to_tensor_dtype(values.dtype(name))
        return TensorType(TensorProto.UNDEFINED if is_unsure else element, dims)

    def value_of(name: str) -> Array | None:
        writer = graph.producer.get(name)
        is_from_shapes = name in cutter.data_free and not cutter.profiles and writer not in varying
        is_fixed = name in values and (name in cutter.constant or is_from_shapes)
        return values.typed(name) if is_fixed and writer not in quantised else None

    return Known(type_of, value_of)


def _is_shaped_by_data(cutter: Cutter, index: int) -> bool:
    graph = cutter.graph
    op, node = graph.op(index), graph.nodes[index]
    slots = slice(1, 2) if op.startswith("Reduce") else _SHAPING.get(op, slice(0))
    is_own = op in _SHAPED_BY_DATA or op != node.op_type  # Nothing is known of another domain.
    # A profile may give a range to the values of an input.
    fixed = cutter.constant if cutter.profiles else cutter.data_free
    return is_own or not fixed.issuperset(filter(None, node.input[slots]))
