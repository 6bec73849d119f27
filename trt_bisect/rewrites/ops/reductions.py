"""Spell reductions in others, in steps, or in forms that do not overflow."""

from functools import reduce

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import (
    REDUCTIONS,
    lengths,
    product,
    reduced_axes,
    scalar,
)
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import Term, has_floats, wide


@rewrite("ReduceLogSumExp", words="subtract the maximum before {}, and add it back after")
def stable_log_sum_exp(site: Site) -> Tensor:
    x, axes = _float_operand(site), reduced_axes(site)
    limit = float(np.finfo(site.dtype(x.tensor)).max)
    peak = x.ReduceMax(axes=axes).Max(-limit).Min(limit)  # Since inf - inf is NaN.
    return _finished(site, (x - peak).Exp().ReduceSum(axes=axes, keepdims=1).Log() + peak)


@rewrite("ReduceL2", words="divide by the largest magnitude before {}, and multiply by it after")
def stable_l2(site: Site) -> Tensor:
    x, axes = _float_operand(site), reduced_axes(site)
    peak = x.Abs().ReduceMax(axes=axes).Max(1e-30).Min(1e30)  # Neither 0 / 0 nor inf / inf.
    scaled = x / peak
    return _finished(site, (scaled * scaled).ReduceSum(axes=axes, keepdims=1).Sqrt() * peak)


@rewrite(
    *("ReduceL1", "ReduceL2", "ReduceSumSquare", "ReduceLogSum", "ReduceMean"),
    words="write {} with ReduceSum, in FP32 at least",
)
def reduce_with_sum(site: Site) -> Tensor:
    kind, axes = site.op.removeprefix("Reduce"), reduced_axes(site)
    x = wide(site, site.input(0)) if kind in ("L1", "SumSquare") else _float_operand(site)
    y = x.Abs() if kind == "L1" else x * x if kind in ("L2", "SumSquare") else x
    y = y.ReduceSum(axes=axes, keepdims=site.setting("keepdims"))
    if kind == "Mean":
        count = scalar(site, product(site, lengths(site, x.tensor, axes)))
        # Runtimes give 0, and not NaN, as the mean of no elements.
        y /= Term(site, count).to(site.dtype(y.tensor)).Max(1)
    return (y.Sqrt() if kind == "L2" else y.Log() if kind == "LogSum" else y).like(site.input(0))


@rewrite(
    "ReduceMax", "ReduceMin", words="write {} as the opposite reduction, between two negations"
)
def other_extreme(site: Site) -> Tensor:
    x = site.input(0)
    require(has_floats(site, x) or site.dtype(x).kind == "i")

    def turned(y: Tensor) -> Tensor:  # The least integer has no negative.
        return site.Neg(y) if has_floats(site, x) else site.Sub(-1, y)

    other = "ReduceMin" if site.op == "ReduceMax" else "ReduceMax"
    keeps = site.setting("keepdims")
    return turned(site.add(other, turned(x), axes=reduced_axes(site), keepdims=keeps))


@rewrite(*REDUCTIONS, words="split {} into reductions of one axis each")
def reduce_by_axis(site: Site) -> Tensor:
    axes = reduced_axes(site)
    require(len(axes) > 1)
    rounds = site.op in ("ReduceMean", "ReduceL2", "ReduceLogSumExp")
    x = (_float_operand(site) if rounds else wide(site, site.input(0))).tensor
    sums = ["ReduceSum"] * (len(axes) - 1)
    steps = {"ReduceSumSquare": [site.op, *sums], "ReduceLogSum": [*sums, site.op]}
    for op, axis in zip(steps.get(site.op, [site.op] * len(axes)), axes[::-1], strict=True):
        x = site.add(op, x, axes=[axis], keepdims=site.setting("keepdims"))
    return Term(site, x).like(site.input(0))


@rewrite("Sum", "Mean", "Max", "Min", words="write {} as ops of two operands each")
def variadic_in_pairs(site: Site) -> Tensor:
    if site.op in ("Max", "Min"):
        require(len(site.inputs) != 2)
        return reduce(lambda a, b: site.add(site.op, a, b), site.inputs)
    first, *others = (wide(site, x) for x in site.inputs)
    total = sum(others, first)
    return (total / len(site.inputs) if site.op == "Mean" else total).like(site.input(0))


def _float_operand(site: Site) -> Term:
    require(has_floats(site, site.input(0)))
    return wide(site, site.input(0))


def _finished(site: Site, kept: Term) -> Tensor:
    y = kept if site.setting("keepdims") else kept.Squeeze(axes=reduced_axes(site))
    return y.like(site.input(0))
