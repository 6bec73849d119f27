"""Spell the ops that choose by position as comparisons."""

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import from_front, positions, scalar
from trt_bisect.rewrites.site import Site, Tensor


@rewrite("OneHot", words="write {} as a comparison with a Range")
def one_hot_by_comparison(site: Site) -> Tensor:
    indices, depth, values = site.inputs
    rank, depth = site.rank(indices), scalar(site, site.cast(depth, np.int64))
    axis, indices = site.setting("axis") % (rank + 1), site.cast(indices, np.int64)
    indices = from_front(site, indices, depth) if site.opset >= 11 else indices
    hits = site.Equal(site.Unsqueeze(indices, axes=[axis]), positions(site, depth, rank - axis))
    return site.Where(hits, site.Gather(values, np.array(1)), site.Gather(values, np.array(0)))


@rewrite("Trilu", "EyeLike", words="write {} as a comparison of row and column numbers")
def diagonals_by_comparison(site: Site) -> Tensor:
    x, k = site.input(0), site.input(1)
    rows, columns = positions(site, site.length(x, -2), 1), positions(site, site.length(x, -1))
    diagonal = site.Add(rows, site.setting("k", 0) if k is None else k)
    if site.op == "EyeLike":
        return site.cast(site.Equal(columns, diagonal), site.dtype(site.output()))
    is_outside = site.add("Less" if site.setting("upper") else "Greater", columns, diagonal)
    return (
        site.And(site.Not(is_outside), x)
        if site.dtype(x) == np.bool_
        else site.Where(is_outside, 0, x)
    )
