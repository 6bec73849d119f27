"""Spell elementwise ops in others."""

from functools import reduce
from operator import mul
from typing import Any

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import Term, has_floats, wide


@rewrite("Softplus", "Mish", words="compute the softplus in {} as max(x, 0) + log1p(exp(-abs(x)))")
def stable_softplus(site: Site) -> Tensor:
    x = wide(site, site.input(0))
    small = x.Abs().Neg().Exp()
    # ONNX has no log1p, and 1 + small loses the digits of small.
    y = x.Relu() + (small < 5e-3).Where(small * (1 - small * 0.5), (small + 1).Log())
    return (x * y.Tanh() if site.op == "Mish" else y).like(site.input(0))


@rewrite("Sigmoid", words="compute {} from exp(-abs(x))")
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
        wins = wins.Or(other.IsNaN()) if has_floats(site, other.tensor) else wins
        best = wins.Where(other, best)
    return best.tensor


@rewrite("Pow", words="write {} as products")
def pow_as_products(site: Site) -> Tensor:
    x, exponent = site.inputs
    require(site.value(exponent).size == 1 and site.rank(exponent) <= site.rank(x))
    power = float(site.value(exponent).item())
    require(abs(power) in (0.5, 1, 1.5, 2, 3, 4))
    require(has_floats(site, x) or power in (1, 2, 3, 4))
    base = wide(site, x)
    if power % 1:  # Pow takes -inf and -0 as if they were positive, and Sqrt does not.
        base = base.Equal(-np.inf).Or(base.Equal(0)).Where(base.Abs(), base)
    factors = [base] * int(abs(power)) + ([base.Sqrt()] if power % 1 else [])
    total: Term = reduce(mul, factors)
    return (1 / total if power < 0 else total).like(x)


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
    require(has_floats(site, x.tensor))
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
