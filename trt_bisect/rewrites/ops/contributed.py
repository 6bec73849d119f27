"""The ops that ONNX Runtime's optimiser and quantisers write, in standard ones."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from trt_bisect.rewrites.ops.quantisation import along, centred, exact_product, quantised
from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import Term, wide

_DOMAIN = "com.microsoft."
_ACTIVATIONS = ("Relu", "LeakyRelu", "Sigmoid", "HardSigmoid", "Tanh", "Clip", "Elu", "Softplus")


def _ops(*names: str) -> list[str]:
    return [_DOMAIN + name for name in names]


@rewrite(*_ops("FusedConv", "FusedGemm"), words="take the activation out of {}")
def without_fused_activation(site: Site) -> Tensor:
    given, op = site.attributes, site.node.op_type.removeprefix("Fused")
    own = {name: value for name, value in given.items() if not name.startswith("activation")}
    result = site.add(op, *site.inputs[:3], **own)
    if site.input(3) is not None:
        result = site.Add(result, site.input(3))
    if not (activation := given.get("activation")):
        return result
    require(activation in _ACTIVATIONS)
    numbers = given.get("activation_params") or [
        given.get(f"activation_{x}") for x in ("alpha", "beta")
    ]
    names = {"Clip": ("min", "max"), "HardSigmoid": ("alpha", "beta")}.get(activation, ("alpha",))
    takes_numbers = activation in ("Clip", "HardSigmoid", "LeakyRelu", "Elu")
    return site.add(
        activation, result, **dict(zip(names, numbers, strict=False)) if takes_numbers else {}
    )


@rewrite(*_ops("FusedMatMul"), words="write {} as Transposes, a MatMul and a factor")
def plain_matmul(site: Site) -> Tensor:
    def operand(x: Tensor, side: str) -> Tensor:
        order = list(range(site.rank(x)))
        if site.attributes.get(f"transBatch{side}"):
            order.insert(-1, order.pop(0))
        if site.attributes.get(f"trans{side}"):
            order[-2:] = order[:-3:-1]
        return x if order == sorted(order) else site.Transpose(x, perm=order)

    product, factor = site.MatMul(*map(operand, site.inputs, "AB")), site.attributes.get("alpha", 1)
    if factor == 1:
        return product
    return site.cast(site.Mul(wide(site, product).tensor, factor), site.dtype(product))


@rewrite(*_ops("Gelu", "BiasGelu", "FastGelu", "QuickGelu"), words="spell {} out in standard ops")
def plain_gelu(site: Site) -> Tensor:
    x = wide(site, site.input(0))
    if site.input(1) is not None:
        x += wide(site, site.input(1))
    if site.node.op_type == "QuickGelu":
        gate = (x * site.attributes.get("alpha", 1.702)).Sigmoid()
    elif site.node.op_type == "FastGelu":
        gate = (((x * x * 0.044715 + 1) * x * math.sqrt(2 / math.pi)).Tanh() + 1) * 0.5
    else:
        gate = ((x * math.sqrt(0.5)).Erf() + 1) * 0.5
    return (x * gate).like(site.input(0))


@rewrite(
    *_ops("SkipLayerNormalization", "SkipSimplifiedLayerNormalization"),
    "SimplifiedLayerNormalization",  # ONNX Runtime puts this one in the standard domain.
    words="spell {} out in sums and means",
)
def plain_layer_norm(site: Site) -> Sequence[Tensor | None]:
    op, first = site.node.op_type, site.input(0)
    has_skip, is_centred = op.startswith("Skip"), "Simplified" not in op
    roles = ["x", *["skip"] * has_skip, "scale", *["shift"] * is_centred, "bias"]
    given = {
        role: wide(site, x) for role, x in zip(roles, site.inputs, strict=False) if x is not None
    }
    total = sum((given[role] for role in ("skip", "bias") if role in given), given["x"])
    axes = list(range(site.attributes.get("axis", -1) % site.rank(first), site.rank(first)))
    x = total - total.ReduceMean(axes=axes) if is_centred else total
    epsilon = site.attributes.get("epsilon", 1e-12 if has_skip else 1e-5)
    result = x / ((x * x).ReduceMean(axes=axes) + epsilon).Sqrt() * given["scale"]
    if "shift" in given:
        result += given["shift"]
    typed = first if has_skip else site.input(1)
    return [result.like(typed), None, None, total.like(first) if site.has_output(3) else None]


@rewrite(*_ops("MatMulNBits"), words="store the weights of {} as floats, for a MatMul")
def unpacked_matmul(site: Site) -> Tensor:
    x, given = site.input(0), site.attributes
    bits, block, columns = given.get("bits", 4), given["block_size"], given["N"]
    require(bits in (2, 4, 8) and site.input(4) is None and not given.get("weight_prepacked"))
    require(given.get("accuracy_level", 0) < 4)  # From there, the other operand is quantised too.
    scales = site.value(site.input(2)).astype(np.float32).reshape(columns, -1, 1)

    def unpacked(packed: Any) -> Any:
        shifts = np.arange(0, 8, bits, dtype=np.uint8)
        return ((packed.reshape(columns, -1, 1) >> shifts) & (2**bits - 1)).reshape(columns, -1)

    zero: Any = 2 ** (bits - 1)
    if site.input(3) is not None:
        zero = site.value(site.input(3))
        zero = unpacked(zero)[:, : scales.shape[1]] if zero.dtype == np.uint8 else zero
        zero = zero.reshape(scales.shape).astype(np.float32)
    codes = unpacked(site.value(site.input(1))).reshape(columns, -1, block).astype(np.float32)
    weight = ((codes - zero) * scales).reshape(columns, -1)[:, : given["K"]]
    product = site.MatMul(x, site.constant(weight.T, site.dtype(x)))
    return product if site.input(5) is None else site.Add(product, site.input(5))


@rewrite(
    *_ops("QLinearAdd", "QLinearMul", "QLinearSigmoid", "QLinearLeakyRelu", "QLinearConcat"),
    *_ops("QLinearGlobalAveragePool"),
    words="compute {} in FLOAT, and quantise its result in float arithmetic",
)
def quantised_op_in_floats(site: Site) -> Tensor:
    op, given = site.node.op_type.removeprefix("QLinear"), site.attributes
    require(not given.pop("channels_last", 0))
    count = len(site.inputs) // 3 if op == "Concat" else 2 if op in ("Add", "Mul") else 1
    # Each operand comes with its scale and zero point. Those of the result are first or last.
    first, own = (2, 0) if op == "Concat" else (0, 3 * count)
    slots = range(first, first + 3 * count, 3)
    operands = [site.Mul(_centred(site, slot, slot + 2), _number(site, slot + 1)) for slot in slots]
    steps = site.Div(site.add(op, *operands, **given), _number(site, own))
    return quantised(site, steps, _number(site, own + 1), site.dtype(site.input(first)))


@rewrite(
    *_ops("QGemm"), words="write {} as a MatMul in FLOAT, with its zero points subtracted first"
)
def quantised_gemm_in_floats(site: Site) -> Tensor:
    given, a = site.attributes, _centred(site, 0, 2)
    b = np.asarray(site.value(site.input(3)), np.float32)
    b = centred(site, site.constant(b.T if given.get("transB") else b), _number(site, 5))
    a = site.Transpose(a) if given.get("transA") else a
    total = Term(site, exact_product(site, a, b, is_conv=False)).to(np.float32)
    if site.input(6) is not None:
        total += Term(site, site.input(6)).to(np.float32)
    scale = Term(site, _number(site, 1)) * Term(site, _number(site, 4)) * given.get("alpha", 1.0)
    if site.input(7) is None:
        return (total * scale).tensor
    steps = total * (scale / Term(site, _number(site, 7)))
    return quantised(site, steps.tensor, _number(site, 8), site.dtype(site.input(8)))


def _number(site: Site, slot: int) -> Any:
    """Give a scale or a zero point in FLOAT, or None if it is left out."""
    return along(site, site.input(slot), 0)


def _centred(site: Site, slot: int, zero_slot: int) -> Tensor:
    return centred(site, site.cast(site.input(slot), np.float32), _number(site, zero_slot))
