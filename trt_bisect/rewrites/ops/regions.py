"""Spell RoiAlign. Its samples lie on a lattice, so each axis has weights of its own."""

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import float_positions, joined, reshaped
from trt_bisect.rewrites.site import FINITE, Site, Tensor, require
from trt_bisect.rewrites.terms import Term, wide
from trt_bisect.rewrites.windows import tap_weights

# Adaptive samples are over half a pixel apart, so these cover a pixel's reach with one to spare.
_NEAR_SAMPLES = 6


@rewrite("RoiAlign", words="write {} as a Gather of each sample's neighbours, and a reduction")
def roi_align_as_gather(site: Site) -> Tensor:
    x, count = wide(site, site.input(0)), site.setting("sampling_ratio")
    require(count > 0)
    site.assume(FINITE)
    dtype = site.dtype(x.tensor)
    # The axes are the region, then the bin, sample and neighbour of the height and of the width.
    index, factors = Term(site, site.input(2)).Reshape([-1, 1, 1, 1, 1]), []
    for axis, spare in ((2, [3, 4]), (3, [1, 2])):
        start, span = _bins(site, axis)
        size = x.length(axis).to(dtype)
        at = start + span / count * (np.arange(2 * count) // 2 + 0.5).astype(dtype)
        inside = _clamped(at, size)
        taps = inside.Floor() + (np.arange(2 * count) % 2).astype(dtype)
        factors.append(_weights(at, taps, size).Unsqueeze(axes=spare))
        index = index * x.length(axis) + taps.Min(size - 1).to(np.int64).Unsqueeze(axes=spare)
    pixels = x.Transpose(perm=[0, 2, 3, 1]).Flatten(axis=3)
    y = pixels.Gather(index) * (factors[0] * factors[1]).Unsqueeze(axes=[5])
    if site.setting("mode") == "max":  # ONNX takes it of the weighted neighbours, not of their sum.
        y = y.ReduceMax(axes=[2, 4], keepdims=0)
    else:
        y = y.ReduceSum(axes=[2, 4], keepdims=0) / count**2
    return y.Transpose(perm=[0, 3, 1, 2]).like(site.input(0))


@rewrite("RoiAlign", words="write {} as MatMuls with each bin's weights for rows and for columns")
def roi_align_as_matmuls(site: Site) -> Tensor:
    """For a number of samples that depends on the region, and so can be no tensor's length."""
    x = wide(site, site.input(0))
    require(site.setting("sampling_ratio") <= 0 and site.setting("mode") == "avg")
    site.assume(FINITE)
    dtype, (batch, channels, width) = site.dtype(x.tensor), map(x.length, (0, 1, 3))
    rows, columns = (_adaptive_weights(x, axis) for axis in (2, 3))
    # The images are stacked along the height, which saves a copy of one for each region.
    image = Term(site, site.input(2)).to(dtype).Reshape([-1, 1, 1, 1])
    is_own = tap_weights(image - float_positions(batch).to(dtype).Reshape([-1, 1]), None)
    stacked = x.Transpose(perm=[0, 2, 1, 3]).Flatten(axis=2)
    y = (rows.Unsqueeze(axes=[2]) * is_own).Flatten(axis=2).MatMul(stacked)
    regions, bins = rows.length(0), site.setting("output_height")
    y = Term(site, reshaped(site, y.tensor, joined(site, regions, channels * bins, width)))
    y = y.MatMul(columns.Transpose(perm=[0, 2, 1]))
    shape = joined(site, regions, bins, channels, site.setting("output_width"))
    return (
        Term(site, reshaped(site, y.tensor, shape)).Transpose(perm=[0, 2, 1, 3]).like(site.input(0))
    )


def _bins(site: Site, axis: int) -> tuple[Term, Term]:
    """Where each bin starts, as [regions, bins, 1], and how long it is, as [regions, 1, 1]."""
    corners = (wide(site, site.input(1)) * site.setting("spatial_scale")).Unsqueeze(axes=[1])
    is_centred = site.setting("coordinate_transformation_mode") == "half_pixel"
    corners = corners - 0.5 if is_centred else corners
    first, last = (corners.Gather([slot - axis], axis=2) for slot in (3, 5))
    count = site.setting("output_height" if axis == 2 else "output_width")
    span = (last - first if is_centred else (last - first).Max(1)) / count
    return first + span * np.arange(count, dtype=site.dtype(span.tensor))[:, None], span


def _adaptive_weights(x: Term, axis: int) -> Term:
    """As [regions, bins, pixels], from the few samples that can be near each pixel."""
    site, dtype = x.site, x.site.dtype(x.tensor)
    start, span = (each.Unsqueeze(axes=[3]) for each in _bins(site, axis))
    pixels = float_positions(x.length(axis)).to(dtype).Reshape([-1, 1])
    count = span.Ceil()
    step = span / count.Max(1)
    first = ((pixels - 1 - start) / step.Max(0.5) - 0.5).Floor().Min(count - 1).Max(0)
    samples = first + np.arange(_NEAR_SAMPLES, dtype=dtype)
    weights = _weights(start + (samples + 0.5) * step, pixels, x.length(axis).to(dtype))
    return ((samples < count).Where(weights, 0) / count.Max(1)).ReduceSum(axes=[3], keepdims=0)


def _clamped(at: Term, size: Term) -> Term:
    return (at > 0).Where(at, 0).Min(size - 1)  # Not even a NaN reads outside the image.


def _weights(at: Term, pixels: Term, size: Term) -> Term:
    """A sample within a pixel of the image takes its edge, and one further out is 0."""
    return (at < -1).Or(at > size).Where(0, tap_weights(_clamped(at, size) - pixels, None))
