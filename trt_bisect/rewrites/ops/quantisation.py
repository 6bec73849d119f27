"""Quantised ops in forms that TensorRT takes.

Integers leave by `narrowed` and enter by `cast`, so none is left between two rewritten nodes.
"""

import math
from collections.abc import Sequence
from functools import reduce
from typing import Any

import ml_dtypes
import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import scalar
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import EXACT_IN_FLOAT, Term, limits, rounded_by_floor
from trt_bisect.tensors import FP16_MAX, is_narrow_float

_PAIR = ("QuantizeLinear", "DequantizeLinear")
_FP8 = (ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2)
_BYTE, _NIBBLE = 255, 16


@rewrite(*_PAIR, "DynamicQuantizeLinear", words="spell {} in float arithmetic")
def quantisation_in_floats(site: Site) -> Tensor | Sequence[Tensor]:
    x = site.cast(site.input(0), np.float32)
    if site.op == "DynamicQuantizeLinear":
        return _dynamic(site, x)
    dtype, scale, zero = site.dtype(site.output()), _spread(site, 1), _spread(site, 2)
    if site.op == "DequantizeLinear":
        return site.cast(site.Mul(centred(site, x, zero), scale), dtype)
    return quantised(site, site.Div(x, scale), zero, dtype)


@rewrite(
    "MatMulInteger",
    "ConvInteger",
    "QLinearMatMul",
    "QLinearConv",
    words="write {} as MatMul or Conv in FLOAT, with its zero points subtracted first",
)
def integer_product_in_floats(site: Site) -> Tensor:
    is_conv, is_scaled = "Conv" in site.op, site.op.startswith("QLinear")
    a, b = site.input(0), site.input(3 if is_scaled else 1)
    require(all(site.dtype(each).kind in "iu" for each in (a, b)))

    def parameter(slot: int, trailing: int) -> Any:
        return along(site, site.input(slot), trailing)

    # A vector has one number for each row of `a`, and for each column or output channel of `b`.
    rank = site.rank(b) if is_conv else 0
    a = centred(site, site.cast(a, np.float32), parameter(2, 1))
    b_zero = parameter(5 if is_scaled else 3, max(rank - 1, 0))
    total = exact_product(site, a, centred(site, site.cast(b, np.float32), b_zero), is_conv)
    if not is_scaled:
        return site.narrowed(total, np.int32)
    total, trailing = site.cast(total, np.float32), max(rank - 2, 0)
    if site.input(8) is not None:
        total = site.Add(total, parameter(8, trailing))
    scale = site.Div(site.Mul(parameter(1, 1), parameter(4, trailing)), parameter(6, 1))
    return quantised(site, site.Mul(total, scale), parameter(7, 1), site.dtype(site.input(7)))


@rewrite(*_PAIR, words="make {} symmetric INT8, and apply its zero point in float")
def symmetric_int8(site: Site) -> Tensor:
    x, is_down = site.input(0), site.op == "QuantizeLinear"
    dtype = site.dtype(site.output() if is_down else x)
    require(dtype in (np.uint8, np.int8))
    shift, zero = 128 if dtype == np.uint8 else 0, _spread(site, 2)
    offset = np.float32(0 if zero is None else site.value(zero)) - np.float32(shift)
    require(shift or offset.any())
    scale, real = site.input(1), site.dtype(x if is_down else site.output())
    zeros = np.zeros(site.value(scale).shape, np.int8)
    if offset.any() and is_narrow_float(real):
        # The shifted value is held in that type: BF16 misses a step, and FP16 may overflow.
        largest = float(np.abs(site.value(scale)).max(initial=0))
        require(real == np.float16 and largest * _BYTE <= FP16_MAX)
    if not is_down:
        signed = site.cast(
            centred(site, site.cast(x, np.float32), site.constant(shift, "f4")), "i1"
        )
        (result,) = site.again(signed, scale, zeros)
        rest = site.constant(offset * site.value(_spread(site, 1)), real)
        return site.Sub(result, rest) if offset.any() else result
    if offset.any():
        # Round before the offset is added, since an odd one would send ties the other way.
        require(real.kind != "i")
        step = _spread(site, 1)
        steps = site.Add(site.Round(site.Div(site.cast(x, np.float32), step)), np.array(offset))
        x = site.cast(site.Mul(steps, step), real)
    (result,) = site.again(x, scale, zeros, output_dtype=None)
    return site.narrowed(site.Add(site.cast(result, np.float32), shift), dtype) if shift else result


@rewrite(*_PAIR, words="give {} a scalar scale and zero point, not vectors of one element")
def scalar_scale(site: Site) -> Sequence[Tensor]:
    x, *parameters = (each for each in site.inputs if each is not None)
    require({site.shape(each) for each in parameters} - {()} == {(1,)})
    require(not site.setting("block_size"))
    return site.again(x, *(scalar(site, each) for each in parameters), axis=None)


@rewrite("DequantizeLinear", words="store the result of {} as a float weight")
def dequantised_weight(site: Site) -> Tensor:
    require(all(site.is_constant(each) for each in site.inputs if each is not None))
    x = centred(site, site.cast(site.input(0), np.float32), _spread(site, 2))
    return site.constant(site.value(x) * site.value(_spread(site, 1)), site.dtype(site.output()))


def _dynamic(site: Site, x: Tensor) -> list[Tensor]:
    low = site.Min(site.ReduceMin(x, keepdims=0), 0)
    span = site.Sub(site.Max(site.ReduceMax(x, keepdims=0), 0), low)
    # For all zeros the formula is 0 / 0. ONNX Runtime then takes a scale of 1.
    scale = site.Where(site.Equal(span, 0), 1, site.Div(span, _BYTE))
    zero = site.Round(site.Div(site.Abs(low), scale))
    result = quantised(site, site.Div(x, scale), zero, np.dtype(np.uint8))
    return [result, scale, site.narrowed(zero, np.uint8)]


def quantised(site: Site, steps: Tensor, zero: Tensor | None, dtype: np.dtype[Any]) -> Tensor:
    low, high = limits(dtype)
    if "int" in dtype.name:
        whole = _rounded(site, steps)
        whole = whole if _is_zero(site, zero) else site.Add(whole, zero)
        return site.narrowed(site.Clip(whole, min=float(low), max=float(high)), dtype)
    require(dtype in _FP8 and site.setting("saturate") and _is_zero(site, zero))
    # TensorRT has no Cast to FP8, so round to the spacing of the value's binade. Where Log errs
    # next to a power of two, both spacings give that power.
    steps = site.Clip(steps, low, high)
    info = ml_dtypes.finfo(dtype)  # type: ignore[no-untyped-call]
    size = site.Div(site.Abs(steps), float(info.smallest_normal))
    binade = site.Div(site.Log(site.Where(site.Greater(size, 1), size, 1)), math.log(2))
    spacings = np.float32(2.0 ** np.arange(info.minexp, info.maxexp) * float(info.eps))
    spacing = site.Gather(spacings, site.cast(binade, np.int32))
    return site.narrowed(site.Mul(site.Round(site.Div(steps, spacing)), spacing), dtype)


def exact_product(site: Site, a: Tensor, b: Tensor, is_conv: bool) -> Tensor:
    """Multiply bytes that are held in FLOAT. Where a sum could be rounded, do so in nibbles."""
    axes = tuple(range(1, site.rank(b))) if is_conv else (max(site.rank(b) - 2, 0),)
    if site.is_constant(b):
        reach = np.abs(site.value(b)).sum(axes, float).max(initial=0)
    else:
        reach = _BYTE * math.prod(site.shape(b)[axis] or math.inf for axis in axes)

    def digits(x: Tensor, largest: int) -> list[tuple[Tensor, int]]:
        if largest * reach <= EXACT_IN_FLOAT:
            return [(x, 1)]
        high = site.Floor(site.Mul(x, 1 / _NIBBLE))
        return [(high, _NIBBLE), (site.Sub(x, site.Mul(high, _NIBBLE)), 1)]

    left, right = digits(a, _BYTE), digits(b, _NIBBLE)
    depth = math.prod(site.shape(b)[axis] or 1 for axis in axes)
    require(len(right) == 1 or depth * _NIBBLE**2 <= EXACT_IN_FLOAT)
    if reach == math.inf:
        site.assume(f"its inner size is at most {EXACT_IN_FLOAT // _NIBBLE**2:,}")
    op, attributes = ("Conv", site.attributes) if is_conv else ("MatMul", {})
    # Winograd's kernels are not exact even on integers, hence the Round.
    terms = [
        (_rounded(site, site.add(op, x, y, **attributes)), m * n) for x, m in left for y, n in right
    ]
    if len(terms) == 1:
        return terms[0][0]
    return reduce(site.Add, (site.Mul(site.cast(x, np.int32), weight) for x, weight in terms))


def _rounded(site: Site, x: Tensor) -> Tensor:
    """The quantised ops came in opset 10, and Round in 11."""
    return site.Round(x) if site.opset >= 11 else rounded_by_floor(Term(site, x)).tensor


def _is_zero(site: Site, zero: Tensor | None) -> bool:
    return zero is None or (site.is_constant(zero) and not site.value(zero).any())


def centred(site: Site, x: Tensor, zero: Tensor | None) -> Tensor:
    return x if _is_zero(site, zero) else (Term(site, x) - Term(site, zero)).tensor


def along(site: Site, x: Tensor | None, trailing: int) -> Any:
    """Give a scale or zero point in FLOAT. A vector gets `trailing` axes of size 1 after it."""
    if x is None:
        return None
    x = site.cast(x, np.float32)
    if site.shape(x) == (1,):
        return scalar(site, x)
    if site.rank(x) != 1 or not trailing:
        return x
    return Term(site, x).Reshape([-1] + [1] * trailing).tensor


def _spread(site: Site, slot: int) -> Any:
    """The scale or zero point of a Q or DQ node, in a shape that broadcasts to its data."""
    x, each = site.input(0), site.input(slot)
    if each is None or site.shape(each) in ((), (1,)):
        return along(site, each, 0)
    axis = site.setting("axis", 1) % site.rank(x)
    if not (block := site.setting("block_size")):
        return along(site, each, site.rank(x) - 1 - axis)
    blocks = np.arange(site.size(x, axis)) // block
    return Term(site, each).to(np.float32).Gather(blocks, axis=axis).tensor
