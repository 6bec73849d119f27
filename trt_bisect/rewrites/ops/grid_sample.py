"""Spell GridSample, of any rank, in a GatherND and a weighted sum."""

import itertools

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import joined, lengths
from trt_bisect.rewrites.site import FINITE, Site, Tensor, require
from trt_bisect.rewrites.terms import Term, has_floats, wide
from trt_bisect.rewrites.windows import tap_weights

_CUBIC_A = -0.75


@rewrite("GridSample", words="write {} as a GatherND of each point's neighbours, and their sum")
def grid_sample_as_gather(site: Site) -> Tensor:
    x, grid = site.input(0), wide(site, site.input(1))
    rank, mode = site.rank(x), site.setting("mode").removeprefix("bi")
    require(mode == "nearest" or has_floats(site, x))
    # A point's first coordinate is along the last axis.
    axes = range(rank - 1, 1, -1)
    image = (Term(site, x) if mode == "nearest" else wide(site, x)).Transpose(perm=[0, *axes, 1])
    sizes = Term(site, joined(site, *lengths(site, x, axes))).to(site.dtype(grid.tensor))
    if site.setting("align_corners"):
        at = (grid + 1) * 0.5 * (sizes - 1)
    else:
        at = ((grid + 1) * sizes - 1) * 0.5
    if site.setting("padding_mode") != "reflection":
        at = at.Max(-3).Min(sizes + 2)  # Nothing changes beyond, and an infinity has no fraction.

    if mode == "nearest":
        y = _read(image, at.Round(), sizes)
    else:
        site.assume(FINITE)
        steps = (0, 1) if mode == "linear" else (-1, 0, 1, 2)
        at = at.Unsqueeze(axes=[rank - 1])
        taps = at.Floor() + np.array(
            [*itertools.product(steps, repeat=rank - 2)], site.dtype(at.tensor)
        )
        weights = tap_weights(taps - at, _CUBIC_A if mode == "cubic" else None)
        weights = weights.ReduceProd(axes=[rank]).to(site.dtype(image.tensor))
        y = (_read(image, taps, sizes) * weights).ReduceSum(axes=[rank - 1], keepdims=0)
    return y.Transpose(perm=[0, rank - 1, *range(1, rank - 1)]).like(x)


def _read(image: Term, places: Term, sizes: Term) -> Term:
    """The channels at whole coordinates, which may lie in the padding."""
    site, padding = image.site, image.site.setting("padding_mode")
    if padding == "reflection":
        # The mirrors stand on the outermost elements, or half a step beyond them.
        margin = 0 if site.setting("align_corners") else 0.5
        period, places = ((sizes + (2 * margin - 1)) * 2).Max(1), places + margin
        places = (places - (places / period).Round() * period).Abs() - margin
    # Clamped as integers, so that not even a NaN reads outside the image.
    indices = places.to(np.int64).Min((sizes - 1).to(np.int64)).Max(0)
    values = image.GatherND(indices, batch_dims=1)
    if padding != "zeros":
        return values
    beyond = (places - indices.to(site.dtype(places.tensor))).Abs().ReduceMax(axes=[-1])
    return (beyond > 0).Where(0, values)
