"""Restate pooling so that neither padding nor the divisor is left to the compiler."""

from dataclasses import dataclass
from functools import reduce
from math import prod

import numpy as np

from trt_bisect.rewrites.ops.elementwise import Term, is_float, joined, lengths, wide
from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.site import Site, Tensor, require

_POOLS = ("AveragePool", "MaxPool", "LpPool")
_MOST_SLICES = 32
END = 2**31 - 1
"""Past the end of any axis, for a Slice."""


@dataclass(frozen=True)
class Window:
    """How a kernel moves along one axis."""

    axis: int
    taps: int
    stride: int
    dilation: int
    before: Term
    after: Term
    overhang: int
    """More padding at the end, with which floor mode gives the windows of ceil mode."""


def windows(site: Site, kernel: list[int]) -> list[Window]:
    """Of a pooling op or a Conv."""
    count, auto_pad, found = len(kernel), site.setting("auto_pad"), []
    pads = site.setting("pads", [0] * 2 * count)
    strides, dilations = (site.setting(name, [1] * count) for name in ("strides", "dilations"))
    for i, (taps, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        reach, overhang = (taps - 1) * dilation, 0
        before, after = (Term(site, site.constant([pad])) for pad in pads[i::count])
        if auto_pad.startswith("SAME"):
            total = Term(site, site.constant([reach]))
            if stride > 1:
                last = Term(site, site.length(site.input(0), 2 + i)) - 1
                total -= last - last / stride * stride
                total = total.Max(0) if reach + 1 < stride else total
            half = total / 2
            before, after = (half, total - half)[:: 1 if auto_pad == "SAME_UPPER" else -1]
        elif site.setting("ceil_mode"):
            # No window may start after the operand's end.
            require(pads[count + i] <= reach)
            overhang = min(stride - 1, reach - pads[count + i])
        found.append(Window(2 + i, taps, stride, dilation, before, after, overhang))
    return found


def padded(x: Term, moves: list[Window], value: float = 0) -> Term:
    none = Term(x.site, x.site.constant([0, 0]))
    afters = (each.after + each.overhang for each in moves)
    pads = joined([none, *(each.before for each in moves), none, *afters])
    return x if pads.value and not any(pads.value) else x.Pad(pads, value)


def slices(x: Term, axis: int, taps: int, stride: int = 1, dilation: int = 1) -> list[Term]:
    """What each tap of a kernel sees as it moves along an axis."""
    require(taps <= _MOST_SLICES)
    limits = ((tap * dilation, (tap + 1 - taps) * dilation or END) for tap in range(taps))
    return [x.Slice([start], [end], [axis], [stride]) for start, end in limits]


def on_images(site: Site, count: int) -> Tensor:
    """The node in 2-D, with a height of 1 for its first `count` operands."""
    require(site.rank(site.input(0)) == 3 and not site.has_output(1))
    fills = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_shape": 1}
    stated = site.attributes
    changed = {
        k: [v, *stated[k]] for k, v in (fills | {"output_padding": 0}).items() if k in stated
    }
    if "pads" in stated:
        changed["pads"] = [0, stated["pads"][0], 0, stated["pads"][1]]
    raised = [site.Unsqueeze(x, axes=[2]) for x in site.inputs[:count]]
    return site.Squeeze(site.again(*raised, *site.inputs[count:], **changed)[0], axes=[2])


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
    return -np.inf if is_float(site, x) else int(np.iinfo(site.dtype(x)).min)


def _corrected(y: Term, moves: list[Window]) -> Term:
    """From the mean of whole windows to the mean of the taps that an AveragePool counts."""
    site, factors = y.site, []
    counts_pads = site.setting("count_include_pad")
    for each in moves if site.op == "AveragePool" else ():
        if not each.overhang and (counts_pads or each.before.value == each.after.value == [0]):
            continue
        (length,), (size,) = (lengths(site, x, [each.axis]) for x in (site.input(0), y.tensor))
        at = size.count().Reshape([-1, 1]) * each.stride
        at += np.arange(each.taps, dtype=np.float32) * each.dilation
        end = each.before + length + each.after if counts_pads else each.before + length
        counted = (at < end.to(np.float32)).to(np.float32)
        if not counts_pads:
            counted -= (at < each.before.to(np.float32)).to(np.float32)
        factor = each.taps / counted.ReduceSum(axes=[1], keepdims=0).Max(1)
        factors.append(factor.Reshape([-1] + [1] * (moves[-1].axis - each.axis)))
    return y * prod(factors[1:], start=factors[0]).to(site.dtype(y.tensor)) if factors else y
