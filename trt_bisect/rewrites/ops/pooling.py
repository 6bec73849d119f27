"""Restate pooling so that neither padding nor the divisor is left to the compiler."""

from functools import reduce
from math import prod

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import float_positions
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import Term, has_floats, limits, wide
from trt_bisect.rewrites.windows import Window, on_images, padded, slices, windows

_POOLS = ("AveragePool", "MaxPool", "LpPool")


@rewrite(*_POOLS, words="pad before {}, pool in floor mode, and correct any divisor after it")
def pool_after_pad(site: Site) -> Tensor:
    x, moves = site.input(0), _pool_windows(site)
    source = padded(Term(site, x), moves, _neutral(site))
    require(source.tensor is not x or site.setting("ceil_mode"))
    plain = dict.fromkeys(("pads", "auto_pad", "ceil_mode", "count_include_pad"))
    return _corrected(Term(site, site.again(source.tensor, **plain)[0]), moves).tensor


@rewrite("AveragePool", words="write {} as a depthwise Conv, and correct the divisor after it")
def average_pool_as_conv(site: Site) -> Tensor:
    x, moves = site.input(0), _pool_windows(site)
    channels, kernel = site.size(x, 1), [each.taps for each in moves]
    require(channels)
    weights = np.full([channels, 1, *kernel], 1 / prod(kernel), site.dtype(x))
    steps = {name: site.setting(name) for name in ("strides", "dilations")}
    y = padded(Term(site, x), moves).Conv(weights, group=channels, kernel_shape=kernel, **steps)
    return _corrected(y, moves).tensor


@rewrite(*_POOLS, words="write {} as strided Slices, one for each tap of its kernel")
def pool_as_slices(site: Site) -> Tensor:
    x, moves, is_max = site.input(0), _pool_windows(site), site.op == "MaxPool"
    y, power = Term(site, x) if is_max else wide(site, x), site.setting("p")
    y = padded(y.Abs().Pow(float(power)) if power else y, moves, _neutral(site))
    for each in moves:
        parts = slices(y, each.axis, each.taps, each.stride, each.dilation)
        y = reduce(lambda a, b: a.Max(b) if is_max else a + b, parts)
    if site.op == "AveragePool":
        y = _corrected(y / prod(each.taps for each in moves), moves)
    return (y.Pow(1 / power) if power else y).like(x)


@rewrite(*_POOLS, words="compute {} in 2-D, between Unsqueeze and Squeeze")
def pool_in_2d(site: Site) -> Tensor:
    return on_images(site, 1)


@rewrite("GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool", words="write {} as a reduction")
def global_pool_as_reduction(site: Site) -> Tensor:
    x = site.input(0)
    axes = list(range(2, site.rank(x)))
    require(axes)
    if site.op == "GlobalMaxPool":
        return site.ReduceMax(x, axes=axes)
    if site.op == "GlobalAveragePool":
        return wide(site, x).ReduceMean(axes=axes).like(x)
    power = float(site.setting("p"))
    return wide(site, x).Abs().Pow(power).ReduceSum(axes=axes, keepdims=1).Pow(1 / power).like(x)


def _pool_windows(site: Site) -> list[Window]:
    require(not site.has_output(1))
    return windows(site, site.setting("kernel_shape"))


def _neutral(site: Site) -> float:
    if site.op != "MaxPool":
        return 0
    x = site.input(0)
    return -np.inf if has_floats(site, x) else int(limits(site.dtype(x))[0])


def _corrected(y: Term, moves: list[Window]) -> Term:
    """From the mean of whole windows to the mean of the taps that an AveragePool counts."""
    site, factors = y.site, []
    counts_pads = site.setting("count_include_pad")
    for each in moves if site.op == "AveragePool" else ():
        if not each.overhang and (counts_pads or each.before.value == each.after.value == [0]):
            continue
        length = Term(site, site.input(0)).length(each.axis)
        at = float_positions(y.length(each.axis)).Reshape([-1, 1]) * each.stride
        at += np.arange(each.taps, dtype=np.float32) * each.dilation
        end = each.before + length + each.after if counts_pads else each.before + length
        counted = (at < end.to(np.float32)).to(np.float32)
        if not counts_pads:
            counted -= (at < each.before.to(np.float32)).to(np.float32)
        factor = each.taps / counted.ReduceSum(axes=[1], keepdims=0).Max(1)
        factors.append(factor.Reshape([-1] + [1] * (moves[-1].axis - each.axis)))
    return y * prod(factors[1:], start=factors[0]).to(site.dtype(y.tensor)) if factors else y
