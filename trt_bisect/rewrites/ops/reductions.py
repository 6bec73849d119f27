"""Spell reductions in others, in steps, or in forms that do not overflow."""

from functools import reduce

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import (
    REDUCTIONS,
    float_positions,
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
        y /= Term(site, count).to(site.dtype(y.tensor))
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


@rewrite("CumSum", words="write {} as sums of copies shifted by 1, 2, 4 and so on")
def cumsum_by_doubling(site: Site) -> Tensor:
    x, rank = wide(site, site.input(0)), site.rank(site.input(0))
    axis, is_reversed = _summed_axis(site), site.setting("reverse")
    length = site.size(x.tensor, axis)
    require(length > 1)

    def shifted(y: Term, by: int) -> Term:
        pads = [by * (slot == axis + rank * is_reversed) for slot in range(2 * rank)]
        start = by * is_reversed
        return y.Pad(pads).Slice([start], [start + length], [axis])

    x = shifted(x, 1) if site.setting("exclusive") else x
    for step in range((length - 1).bit_length()):
        x += shifted(x, 2**step)
    return x.like(site.input(0))


@rewrite("CumSum", words="write {} as a ReduceSum under a triangular mask")
def cumsum_under_mask(site: Site) -> Tensor:
    x, axis = wide(site, site.input(0)), _summed_axis(site)
    require(site.shape(x.tensor)[axis] is None)  # Doubling costs less, but needs the length.
    at, ones = float_positions(x.length(axis)), site.rank(x.tensor) - axis - 1
    ahead = at - at.Unsqueeze(axes=[1])
    ahead = ahead.Unsqueeze(axes=list(range(2, 2 + ones))) if ones else ahead
    limit = 0 if site.setting("exclusive") else 1
    mask = ahead > -limit if site.setting("reverse") else ahead < limit
    terms = mask.Where(x.Unsqueeze(axes=[axis]), 0)
    return terms.ReduceSum(axes=[axis + 1], keepdims=0).like(site.input(0))


def _float_operand(site: Site) -> Term:
    require(has_floats(site, site.input(0)))
    return wide(site, site.input(0))


def _finished(site: Site, kept: Term) -> Tensor:
    y = kept if site.setting("keepdims") else kept.Squeeze(axes=reduced_axes(site))
    return y.like(site.input(0))


def _summed_axis(site: Site) -> int:
    return int(site.value(site.input(1)).item()) % site.rank(site.input(0))
