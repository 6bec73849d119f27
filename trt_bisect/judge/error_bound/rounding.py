"""Say how much each op may round its operands and results, at a given precision."""

import math
from collections.abc import Container, Mapping
from dataclasses import astuple, dataclass

from onnx import NodeProto, TensorProto

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import walk
from trt_bisect.graph.index import PRODUCT_OPS
from trt_bisect.graph.types import TensorType

# Half a unit in the last place. FP32 gets 32 times that: GPU kernels use fast approximations,
# and the reference rounds too.
_UNIT = {"fp32": 2.0**-19, "tf32": 2.0**-11, "fp16": 2.0**-11, "bf16": 2.0**-8}
_UNIT["fp16+bf16"] = _UNIT["bf16"]
_FP16_SUBNORMAL_UNIT = 2.0**-25
_FORMAT_OF_TYPE: dict[int, Arithmetic] = {
    TensorProto.FLOAT: "fp32",
    TensorProto.DOUBLE: "fp32",  # TensorRT computes FP64 in FP32.
    TensorProto.FLOAT16: "fp16",
    TensorProto.BFLOAT16: "bf16",
}
# A sum of this many terms is covered by the noise on its operands. Longer ones get more.
_SHORT_SUM = 256
_ASSUMED_SUM = 1024
# Selu's default constants had five digits in opset 1, and TensorRT's parser still has those.
_SELU_UNIT = 2.0**-15


def _ops(names: str) -> frozenset[str]:
    return frozenset(names.split())


# Ops that only move, choose or compare values.
_EXACT = _ops(
    """Abs ArgMax ArgMin Ceil Clip Compress Concat Constant ConstantOfShape DepthToSpace Dropout
    Equal Expand EyeLike Flatten Floor Gather GatherElements GatherND GlobalMaxPool Greater
    GreaterOrEqual Hardmax Identity IsInf IsNaN Less LessOrEqual Max MaxPool Min Neg NonZero
    OneHot Pad ReduceMax ReduceMin Relu Reshape ReverseSequence Round Sign Slice SpaceToDepth
    Split Squeeze ThresholdedRelu Tile TopK Transpose Trilu Unique Unsqueeze Where"""
)
# Ops whose own operands carry no rounding. Bodies are handled node by node.
_PASSIVE = _ops("If Loop Range Scan Shape Size")
# Ops that are computed as a difference of terms near 1, so that their error is absolute.
_ABSOLUTE = _ops(
    """Acos Acosh Asinh Atanh Celu Cos Elu Erf GRU Gelu HardSigmoid HardSwish LSTM Log LogSoftmax
    Mish RNN ReduceLogSum ReduceLogSumExp Selu Sigmoid Sin Sinh Softplus Tanh"""
)
# Ops whose later inputs are settings: a power, a scale, a bound.
_FIRST_OPERAND_ONLY = _ops("Clip Dropout OneHot Pow QuantizeLinear Resize Upsample CastLike")
# Ops whose result can jump when an operand moves by a rounding error.
_DISCONTINUOUS = _ops(
    """ArgMax ArgMin Cast CastLike Ceil DynamicQuantizeLinear Equal Floor Greater GreaterOrEqual
    GridSample Hardmax Less LessOrEqual MaxPool Mod NonMaxSuppression NonZero QuantizeLinear
    RoiAlign Round Shrink Sign ThresholdedRelu TopK Unique"""
)
# And the operand in which each has one.
_POLES = {"Atanh": 0, "Div": 1, "Log": 0, "Pow": 0, "Reciprocal": 0, "ReduceLogSum": 0, "Tan": 0}


@dataclass(frozen=True)
class Slack:
    """Holds the error that one use of a tensor may carry."""

    relative: float
    absolute: float = 0.0
    subnormal: float = 0.0
    """An absolute error that cannot change a value's sign."""
    truncation: float = 0.0
    """A relative error of one sign throughout: tensor cores cut operands short."""


def coarser(one: Slack | None, other: Slack | None) -> Slack | None:
    """Give the slack that covers both."""
    return Slack(*map(max, astuple(one), astuple(other))) if one and other else one or other


def operand_slack(
    node: NodeProto, slot: int, known: Mapping[str, TensorType], precision: Arithmetic
) -> Slack | None:
    op = walk.op(node)
    stored = _format(node.input[slot], known)
    if stored is None or op in _PASSIVE or (slot and op in _FIRST_OPERAND_ONLY):
        return None
    if op == "NonMaxSuppression" and slot != 0 and precision in ("fp32", "tf32"):
        return None  # Scores are only compared; overlaps are computed.
    lowered = _lowered(stored, precision)
    if is_exact(node) or op in ("Cast", "CastLike"):
        return None if lowered == stored else _slack(lowered)
    growth = _growth(node, known, lowered)
    # A plugin may use tensor cores too.
    if (op in PRODUCT_OPS or walk.is_opaque(node)) and stored == "fp32" and precision != "fp32":
        # TF32 accumulates in FP32; FP16 kernels may accumulate in FP16.
        base = _slack("tf32") if precision == "tf32" else _slack(lowered, growth)
        return Slack(base.relative, subnormal=base.subnormal, truncation=_UNIT["tf32"])
    return _slack(lowered, growth)


def result_slack(
    node: NodeProto, name: str, known: Mapping[str, TensorType], precision: Arithmetic
) -> Slack | None:
    op = walk.op(node)
    stored = _format(name, known)
    if stored is None or op in _PASSIVE or is_exact(node):
        return None
    lowered = _lowered(stored, precision)
    if op in ("Cast", "CastLike") and lowered == "fp32":
        return None
    base = _slack(lowered, 1.0 if op in PRODUCT_OPS else _growth(node, known, lowered))
    relative = max(base.relative, _SELU_UNIT if op == "Selu" else 0.0)
    return Slack(relative, _UNIT[lowered] if op in _ABSOLUTE else 0.0, base.subnormal)


def may_be_fp16(element: int, precision: Arithmetic) -> bool:
    return element in _FORMAT_OF_TYPE and (element == TensorProto.FLOAT16 or "fp16" in precision)


def can_jump(node: NodeProto, known: Mapping[str, TensorType]) -> bool:
    """Say whether a rounding error in an operand can change the result by far more."""
    op = walk.op(node)
    if walk.is_opaque(node):
        return True
    if op not in _DISCONTINUOUS or (op == "MaxPool" and len(node.output) == 1):
        return False
    if op in ("Cast", "CastLike") and _format(node.output[0], known):
        return False
    return node.input[0] not in known or _format(node.input[0], known) is not None


def has_pole(node: NodeProto, fixed: Container[str]) -> bool:
    """Say whether a node's result can grow without bound as an operand nears a point.

    An operand that is `fixed` does not count.
    """
    slot = _POLES.get(walk.op(node))
    return slot is not None and node.input[slot] not in fixed


def storage_slack(element: int, precision: Arithmetic) -> Slack | None:
    """Give what merely holding a tensor of this type may cost. None if it is not a float."""
    stored = _FORMAT_OF_TYPE.get(element)
    return stored and _slack(_lowered(stored, precision))


def held_as(element: int, precision: Arithmetic) -> Arithmetic | None:
    """Give the coarsest format in which the target may hold a float of this type."""
    stored = _FORMAT_OF_TYPE.get(element) if element != TensorProto.DOUBLE else None
    return stored and _lowered(stored, precision)


def is_product(node: NodeProto) -> bool:
    return walk.op(node) in PRODUCT_OPS


def is_exact(node: NodeProto) -> bool:
    if walk.op(node).startswith("Scatter"):
        return bool(walk.attribute(node, "reduction", b"none") not in (b"add", b"mul"))
    return walk.op(node) in _EXACT


def _format(name: str, known: Mapping[str, TensorType]) -> Arithmetic | None:
    return _FORMAT_OF_TYPE.get(known[name].element) if name in known else None


def _lowered(stored: Arithmetic, precision: Arithmetic) -> Arithmetic:
    """Give the coarsest format in which the target may hold a tensor."""
    if precision not in ("fp32", "tf32") and _UNIT[precision] > _UNIT[stored]:
        return precision
    return stored


def _slack(form: Arithmetic, growth: float = 1.0) -> Slack:
    return Slack(_UNIT[form] * growth, subnormal=_FP16_SUBNORMAL_UNIT if "fp16" in form else 0.0)


def _growth(node: NodeProto, known: Mapping[str, TensorType], form: Arithmetic) -> float:
    """Give the factor by which a long sum widens the node's slack.

    BF16 sums are kept in FP32. FP16 ones may not be, but reductions add them up as a tree.
    """
    growth = math.sqrt(max(1.0, _terms(node, known) / _SHORT_SUM))
    if form == "fp32" or (form == "fp16" and walk.op(node) in PRODUCT_OPS):
        return growth
    return min(growth, 2.0) if form == "fp16" else 1.0


def _terms(node: NodeProto, known: Mapping[str, TensorType]) -> float:
    """Count the terms that the op adds up for one result."""
    op = walk.op(node)

    def dims(name: str) -> tuple[int | None, ...]:
        return (known[name].dims if name in known else None) or (None,)

    def product(sizes: tuple[int | None, ...]) -> int:
        return math.prod(size or _ASSUMED_SUM for size in sizes)

    if op == "MatMul":
        return dims(node.input[0])[-1] or dims(node.input[1])[-2:][0] or _ASSUMED_SUM
    if op == "Conv":
        return product(dims(node.input[1])[1:] or (None,))
    if op == "Gemm":
        return product(
            dims(node.input[0])[:1] if walk.attribute(node, "transA") else dims(node.input[0])[-1:]
        )
    if op in PRODUCT_OPS:
        return _ASSUMED_SUM
    if op.startswith("Reduce") or op.endswith("Pool"):
        whole, part = (known.get(name) for name in (node.input[0], node.output[0]))
        if whole and part and whole.size is not None and part.size:
            return whole.size / part.size
        return _ASSUMED_SUM
    if op in ("InstanceNormalization", "GroupNormalization"):
        return min(product(dims(node.input[0])[2:]), 2**20)
    if op in ("CumSum", "LayerNormalization", "LogSoftmax", "RMSNormalization", "Softmax"):
        return max(size or _ASSUMED_SUM for size in dims(node.input[0]))
    return 1
