"""Spell Pad in Gathers or Concats."""

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import END, joined, lengths, scalar
from trt_bisect.rewrites.site import Site, Tensor, require


@rewrite("Pad", words="write {} as a Gather on each axis")
def pad_by_gather(site: Site) -> Tensor:
    mode = site.setting("mode")
    require(mode != "constant")
    x = _cropped(site, site.input(0))
    for axis, before, after in _margins(site, 1):
        if size := site.shape(x)[axis]:
            x = site.Gather(x, np.pad(np.arange(size), (before, after), mode), axis=axis)
            continue
        count = scalar(site, site.length(x, axis))
        at, last = site.Range(-before, site.Add(count, after), 1), site.Sub(count, 1)
        if mode == "edge":
            at = site.Where(site.Less(at, 0), 0, site.Where(site.Less(at, last), at, last))
        elif mode == "wrap":
            at = site.Mod(site.Add(at, site.Mul(count, before)), count)
        else:
            period = site.Where(site.Equal(last, 0), 1, site.Mul(last, 2))
            at = site.Sub(last, site.Abs(site.Sub(site.Mod(site.Abs(at), period), last)))
        x = site.Gather(x, at, axis=axis)
    return x


@rewrite("Pad", words="write {} as a Concat on each axis")
def pad_by_concat(site: Site) -> Tensor:
    require(site.setting("mode") == "constant")
    x, value = site.input(0), site.input(2)
    if value is None:
        value = site.constant(site.setting("value", 0), site.dtype(x))
    for axis, before, after in _margins(site, 1):
        sizes = lengths(site, x)
        shapes = (n and joined(site, *sizes[:axis], n, *sizes[axis + 1 :]) for n in (before, after))
        head, tail = ([site.Expand(value, shape)] if shape else [] for shape in shapes)
        x = site.Concat(*head, x, *tail, axis=axis)
    return _cropped(site, x)  # Last, since a negative pad may reach into the opposite margin.


def _margins(site: Site, sign: int) -> list[tuple[int, int, int]]:
    """The axes that a Pad adds to, or with a sign of -1 takes from, and how much at each end."""
    rank, pads = site.rank(site.input(0)), [max(sign * pad, 0) for pad in site.setting("pads")]
    axes = site.setting("axes", range(rank))
    ends = zip(axes, pads, pads[len(axes) :], strict=False)
    return [(axis % rank, before, after) for axis, before, after in ends if before or after]


def _cropped(site: Site, x: Tensor) -> Tensor:
    for axis, before, after in _margins(site, -1):
        x = site.Slice(x, [before], [-after or END], [axis])
    return x
