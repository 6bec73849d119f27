"""Spell elementwise ops in others."""

from functools import reduce
from operator import mul
from typing import Any

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import Term, has_floats, rounded_by_floor, wide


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
    return (rest if site.setting("fmod") else _with_sign_of(y, rest)).tensor


@rewrite("Mod", words="give {} fmod=1, and add the divisor where the signs differ")
def mod_from_fmod(site: Site) -> Tensor:
    require(has_floats(site, site.input(0)) and not site.setting("fmod"))
    x, y = (wide(site, each) for each in site.inputs)
    return _with_sign_of(y, x.Mod(y, fmod=1)).like(site.input(0))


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
    return rounded_by_floor(wide(site, site.input(0))).like(site.input(0))


def _with_sign_of(divisor: Term, rest: Term) -> Term:
    differs = (rest < 0).And(divisor > 0).Or((rest > 0).And(divisor < 0))
    return differs.Where(rest + divisor, rest)


def _clip_operands(site: Site) -> tuple[Term, Any, Any]:
    limits = [site.attributes.get("min", 0 if site.op == "Relu" else None)]
    limits += [site.attributes.get("max")]
    for slot, limit in enumerate(site.inputs[1:]):
        limits[slot] = None if limit is None else Term(site, limit)
    require(any(limit is not None for limit in limits))
    is_open = site.op == "Clip" and any(limit is None for limit in limits)
    if is_open and has_floats(site, site.input(0)):  # ONNX Runtime clips to the largest float.
        site.assume("its data holds no infinity")
    return Term(site, site.input(0)), limits[0], limits[1]
