"""Spell the ops that compute where to sample an image."""

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import float_positions, joined, lengths, reshaped
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import Term, wide


@rewrite("AffineGrid", words="write {} as a sum of each axis's coordinates times their column")
def affine_grid_as_sum(site: Site) -> Tensor:
    theta, size = wide(site, site.input(0)), Term(site, site.input(1))
    count = (site.shape(size.tensor)[0] or site.size(theta.tensor, 1) + 2) - 2
    theta = theta.Unsqueeze(axes=list(range(1, count + 1)))
    # Not a MatMul, since TF32 would move a point by a good part of a pixel.
    grid = theta.Gather(np.array(count), axis=count + 2)
    for column in range(count):  # The first is for the last axis.
        length = size.Gather([count + 1 - column]).to(np.float32)
        at = float_positions(size.Gather([count + 1 - column])) * 2
        if site.setting("align_corners"):
            require(length.value != [1])  # Runtimes differ on where a lone point lies.
            if not length.value:
                site.assume("no axis of its grid has a length of 1")
            at = (at - (length - 1) * 2) / (length - 1).Max(1) + 1
        else:
            at = (at + 1) / length - 1
        at = at.Reshape([-1] + [1] * (column + 1)).to(site.dtype(theta.tensor))
        grid += theta.Gather(np.array(column), axis=count + 2) * at
    return grid.like(site.input(0))


@rewrite("DeformConv", words="write {} as a GridSample of each tap, and a 1x1 Conv")
def deform_conv_by_sampling(site: Site) -> Tensor:
    x, weights, offsets = (wide(site, each) for each in site.inputs[:3])
    require(site.rank(x.tensor) == 4)
    filters, depth, *kernel = (site.size(weights.tensor, axis) for axis in range(4))
    taps, groups, sets = kernel[0] * kernel[1], site.setting("group"), site.setting("offset_group")
    batch, height, width = x.length(0), offsets.length(2), offsets.length(3)

    def shaped(y: Term, *dims: Tensor | Term | int) -> Term:
        return Term(site, reshaped(site, y.tensor, joined(site, *dims)))

    # Each group of offsets is an image of its own, and the taps are stacked along its height.
    images, dtype, coordinates = batch * sets, site.dtype(x.tensor), []
    offsets = shaped(offsets, images, taps, 2, height, width)
    for i, tap in enumerate(np.indices(kernel, np.float32)):
        at = float_positions((height, width)[i]) * site.setting("strides", [1, 1])[i]
        at = at.Reshape([-1] + [1] * (2 - i)) - site.setting("pads", [0, 0])[i]
        at += tap.reshape(-1, 1, 1, 1) * site.setting("dilations", [1, 1])[i]
        moved = offsets.Gather(np.array(i), axis=2).Unsqueeze(axes=[4]) + at.to(dtype)
        coordinates.append((moved * 2 + 1) / x.length(2 + i).to(dtype) - 1)
    grid = shaped(coordinates[1].Concat(coordinates[0], axis=4), images, height * taps, width, 2)
    x = shaped(x, images, depth * groups // sets, *lengths(site, x.tensor, [2, 3]))
    seen = x.GridSample(grid)
    if site.input(4) is not None:
        seen *= shaped(wide(site, site.input(4)), images, 1, height * taps, width)
    seen = shaped(seen, batch, depth * groups * taps, height, width)
    bias = [] if site.input(3) is None else [wide(site, site.input(3))]
    weights = weights.Reshape([filters, depth * taps, 1, 1])
    return seen.Conv(weights, *bias, group=groups, kernel_shape=[1, 1]).like(site.input(0))
