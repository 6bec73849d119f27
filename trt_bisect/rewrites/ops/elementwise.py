"""Spell elementwise ops in others. Also the arithmetic in which other families are written."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import reduce
from operator import mul
from typing import Any

import numpy as np
from ml_dtypes import bfloat16

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.site import Site, Tensor, require

_NARROW = (np.float16, bfloat16)
_FOLDS: dict[str, Callable[..., Any]] = {
    "Abs": np.abs,
    "Add": np.add,
    "Ceil": np.ceil,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Div": lambda a, b: (a - np.fmod(a, b)) // b if a.dtype.kind in "iu" else a / b,
    "Floor": np.floor,
    "Gather": np.take,
    "Less": np.less,
    "Max": np.maximum,
    "Min": np.minimum,
    "Mul": np.multiply,
    "Or": np.logical_or,
    "Range": lambda *limits: np.arange(*limits, dtype=np.int64),
    "ReduceSum": lambda x, axes, keepdims: x.sum(tuple(axes), keepdims=bool(keepdims)),
    "Reshape": np.reshape,
    "Sub": np.subtract,
    "Where": np.where,
}


@dataclass(frozen=True)
class Term:
    """A tensor with Python's operators, and ops as methods: `(x / 2).Floor()`.

    What is constant is folded, so one formula gives weights for static sizes and nodes for others.
    """

    site: Site
    tensor: Tensor

    def __getattr__(self, op: str) -> Callable[..., "Term"]:
        if not op[:1].isupper():
            raise AttributeError(op)
        return lambda *others, **settings: self._apply(op, self, *others, **settings)

    def __add__(self, other: Any) -> "Term":
        return self.Add(other)

    def __sub__(self, other: Any) -> "Term":
        return self.Sub(other)

    def __rsub__(self, other: Any) -> "Term":
        return self._apply("Sub", other, self)

    def __mul__(self, other: Any) -> "Term":
        return self.Mul(other)

    def __truediv__(self, other: Any) -> "Term":
        return self.Div(other)

    def __rtruediv__(self, other: Any) -> "Term":
        return self._apply("Div", other, self)

    def __lt__(self, other: Any) -> "Term":
        return self.Less(other)

    def __gt__(self, other: Any) -> "Term":
        return self._apply("Less", other, self)

    @property
    def value(self) -> Any:
        """As Python's numbers. None if it may vary."""
        is_constant = self.site.is_constant(self.tensor)
        return self.site.value(self.tensor).tolist() if is_constant else None

    def to(self, dtype: Any) -> "Term":
        return Term(self.site, self.site.cast(self.tensor, dtype))

    def like(self, other: Tensor) -> Tensor:
        return self.site.cast(self.tensor, self.site.dtype(other))

    def count(self) -> "Term":
        """0, 1, ... up to this whole number, in FP32."""
        return self._apply("Range", 0, self.to(np.int64).Reshape([]), 1).to(np.float32)

    def _apply(self, op: str, *operands: Any, **settings: Any) -> "Term":
        site = self.site
        like = next((x for x in operands[op == "Where" :] if isinstance(x, Term)), None)
        dtype = site.dtype(like.tensor) if like else np.float32
        tensors = [
            x.tensor
            if isinstance(x, Term)
            else site.constant(x, dtype if type(x) in (int, float) else None)
            for x in operands
        ]
        if op in _FOLDS and all(map(site.is_constant, tensors)):
            with np.errstate(all="ignore"):
                return Term(site, site.constant(_FOLDS[op](*map(site.value, tensors), **settings)))
        return Term(site, site.add(op, *tensors, **settings))


def is_float(site: Site, x: Tensor) -> bool:
    return site.dtype(x) in (*_NARROW, np.float32, np.float64)


def wide(site: Site, x: Tensor) -> Term:
    """In FP32 if its type is narrower, since steps may overflow where the whole op does not."""
    return Term(site, site.cast(x, np.float32) if site.dtype(x) in _NARROW else x)


def lengths(site: Site, x: Tensor, axes: Sequence[int]) -> list[Term]:
    return [Term(site, site.length(x, axis)) for axis in axes]


def joined(parts: Sequence[Term]) -> Term:
    return parts[0].Concat(*parts[1:], axis=0)


@rewrite("Softplus", "Mish", words="compute the softplus in {} as max(x, 0) + log1p(exp(-|x|))")
def stable_softplus(site: Site) -> Tensor:
    x = wide(site, site.input(0))
    small = x.Abs().Neg().Exp()
    # ONNX has no log1p, and 1 + small loses the digits of small.
    y = x.Relu() + (small < 5e-3).Where(small * (1 - small * 0.5), (small + 1).Log())
    return (x * y.Tanh() if site.op == "Mish" else y).like(site.input(0))


@rewrite("Sigmoid", words="compute {} from exp(-|x|)")
def stable_sigmoid(site: Site) -> Tensor:
    x = wide(site, site.input(0))
    small = x.Abs().Neg().Exp()
    return ((x < 0).Where(small, 1) / (small + 1)).like(site.input(0))


@rewrite("Clip", words="write {} as Max and Min")
def clip_as_max_and_min(site: Site) -> Tensor:
    x, low, high = _clip_operands(site)
    x = x if low is None else x.Max(low)
    return (x if high is None else x.Min(high)).tensor


@rewrite("Clip", "Relu", words="write {} as comparisons and Where, which keep a NaN")
def clip_as_where(site: Site) -> Tensor:
    x, low, high = _clip_operands(site)
    x = x if low is None else (x < low).Where(low, x)
    return (x if high is None else (x > high).Where(high, x)).tensor


@rewrite("Max", "Min", words="write {} as comparisons and Where, which keep a NaN")
def extreme_as_where(site: Site) -> Tensor:
    best, *others = (Term(site, x) for x in site.inputs)
    require(others)
    for other in others:
        wins = other > best if site.op == "Max" else other < best
        wins = wins.Or(other.IsNaN()) if is_float(site, other.tensor) else wins
        best = wins.Where(other, best)
    return best.tensor


@rewrite("Pow", words="write {} as products")
def pow_as_products(site: Site) -> Tensor:
    x, exponent = site.inputs
    require(site.value(exponent).size == 1 and site.rank(exponent) <= site.rank(x))
    power = float(site.value(exponent).item())
    require(abs(power) in (0.5, 1, 1.5, 2, 3, 4))
    require(is_float(site, x) or power in (1, 2, 3, 4))
    base = wide(site, x)
    if power % 1:  # Pow takes -inf and -0 as if they were positive, and Sqrt does not.
        base = base.Equal(-np.inf).Or(base.Equal(0)).Where(base.Abs(), base)
    factors = [base] * int(abs(power)) + ([base.Sqrt()] if power % 1 else [])
    product: Term = reduce(mul, factors)
    return (1 / product if power < 0 else product).like(x)


@rewrite("Mod", words="write {} as Div, Mul and Sub")
def mod_as_division(site: Site) -> Tensor:
    x, y = (Term(site, each) for each in site.inputs)
    require(site.dtype(x.tensor).kind == "i")  # In floats, a large quotient loses the remainder.
    rest = x - x / y * y
    if site.setting("fmod"):
        return rest.tensor
    return (rest < 0).And(y > 0).Or((rest > 0).And(y < 0)).Where(rest + y, rest).tensor


@rewrite("IsNaN", "IsInf", "Sign", words="write {} as comparisons")
def as_comparisons(site: Site) -> Tensor:
    x = Term(site, site.input(0))
    if site.op == "Sign":
        require(site.dtype(x.tensor).kind != "u")
        return (x > 0).Where(1, (x < 0).Where(-1, x)).tensor
    require(is_float(site, x.tensor))
    if site.op == "IsNaN":  # A compiler may take x == x to be true.
        return (x > 0).Or(x < 1).Not().tensor
    signs = {"detect_positive": np.inf, "detect_negative": -np.inf}
    found = [x.Equal(value) for name, value in signs.items() if site.setting(name)]
    return (reduce(lambda a, b: a.Or(b), found) if found else x > np.inf).tensor


@rewrite("Round", words="write {} with Floor, taking halves to the even side")
def round_with_floor(site: Site) -> Tensor:
    x = wide(site, site.input(0))
    low = x.Floor()
    rest, is_odd = x - low, (low * 0.5).Floor() * 2 < low
    return (rest > 0.5).Or(rest.Equal(0.5).And(is_odd)).Where(low + 1, low).like(site.input(0))


@rewrite("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", words="write {} as arithmetic")
def bitwise_as_arithmetic(site: Site) -> Tensor:
    dtype = site.dtype(site.input(0))
    require(dtype in (np.int32, np.int64))
    if site.op == "BitwiseNot":
        return site.Sub(-1, site.input(0))
    places = np.left_shift(1, np.arange(8 * dtype.itemsize, dtype=dtype))  # The last is negative.
    bits = []
    for each in site.inputs:
        x = Term(site, each).Unsqueeze(axes=[site.rank(each)])
        shifted = (x < 0).Where(-1 - x, x) / places
        bits.append((shifted / 2 * 2 < shifted).Xor(x < 0))
    result = Term(site, site.add(site.op.removeprefix("Bitwise"), *(x.tensor for x in bits)))
    y, width, last = result.to(dtype) * places, len(places), [site.rank(result.tensor) - 1]
    while width := width // 2:  # ReduceSum may add integers as floats.
        y = y.Slice([0], [width], last) + y.Slice([width], [2 * width], last)
    return y.Squeeze(axes=last).tensor


def _clip_operands(site: Site) -> tuple[Term, Any, Any]:
    limits = [site.attributes.get("min", 0 if site.op == "Relu" else None)]
    limits += [site.attributes.get("max")]
    for slot, limit in enumerate(site.inputs[1:]):
        limits[slot] = None if limit is None else Term(site, limit)
    require(any(limit is not None for limit in limits))
    return Term(site, site.input(0)), limits[0], limits[1]
