"""Which values decide the shape of a node's result."""

from collections.abc import Sequence

from onnx import NodeProto

from trt_bisect.graph import walk
from trt_bisect.graph.index import SHAPE_OPS, Graph, reachable

# The operands whose values set the shape of a result.
_SHAPING = {
    **dict.fromkeys(("Range", "ConstantOfShape", "MelWeightMatrix"), slice(None)),
    **dict.fromkeys(("HannWindow", "HammingWindow", "BlackmanWindow"), slice(None)),
    **dict.fromkeys(("Reshape", "Expand", "Tile", "Slice", "Split", "Resize"), slice(1, None)),
    **dict.fromkeys(("CenterCropPad", "DFT", "STFT", "Squeeze", "Unsqueeze"), slice(1, None)),
    **dict.fromkeys(("Col2Im", "SplitToSequence", "SequenceAt", "SequenceErase"), slice(1, None)),
    **dict.fromkeys(("TopK", "OneHot", "Upsample", "AffineGrid"), slice(1, 2)),
    **dict.fromkeys(("MaxUnpool", "SequenceInsert"), slice(2, 3)),
    "Pad": slice(1, None, 2),
}
SHAPED_BY_DATA = (
    *("NonZero", "NonMaxSuppression", "Unique", "Compress"),
    *("ImageDecoder", "StringNormalizer", "StringSplit"),
)


def is_shaped_by(node: NodeProto, fixed: set[str]) -> bool:
    """Whether values other than the `fixed` ones may decide the shape of a result."""
    op = walk.op(node)
    # Nothing is known of another domain.
    is_own = op in SHAPED_BY_DATA or op != node.op_type or any(walk.bodies(node))
    return is_own or not fixed.issuperset(shaping_operands(node))


def shaping_operands(node: NodeProto) -> list[str]:
    """Name the operands whose values are sizes, axes or bounds of the node's result."""
    op = walk.op(node)
    slots = slice(1, 2) if op.startswith("Reduce") else _SHAPING.get(op, slice(0))
    return [name for name in node.input[slots] if name]


def sizing_inputs(graph: Graph) -> set[str]:
    """Name the model's inputs whose values, and not only their shapes, reach such an operand."""
    nodes = list(walk.every_node(graph.model))
    writers = {name: node for node in nodes for name in walk.writes(node)}

    def sources(name: str) -> Sequence[str]:
        writer = writers.get(name)
        return writer.input if writer and walk.op(writer) not in SHAPE_OPS else ()

    operands = (name for node in nodes for name in shaping_operands(node))
    return reachable(operands, sources) & graph.inputs.keys()
