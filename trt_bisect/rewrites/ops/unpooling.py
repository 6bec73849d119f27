"""Spell the pooling ops that give or take the places of the maxima."""

from collections.abc import Sequence

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import joined, lengths, positions, product, reshaped
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import Term, has_floats
from trt_bisect.rewrites.windows import padded, slices, windows


@rewrite("MaxPool", words="write {} as strided Slices, and choose values and indices with Where")
def max_pool_with_indices(site: Site) -> Sequence[Tensor]:
    x, moves = site.input(0), windows(site, site.setting("kernel_shape"))
    require(site.has_output(1))
    site.assume("its data holds no NaN")
    rank, sizes = site.rank(x), lengths(site, x)

    def offsets(axis: int, inner: Sequence[Tensor]) -> Term:
        steps = Term(site, positions(site, sizes[axis], rank - 1 - axis))
        return steps * Term(site, product(site, inner))

    is_turned = site.setting("storage_order")
    first, *others = (
        offsets(i, sizes[2:i] if is_turned else sizes[i + 1 :]) for i in range(2, rank)
    )
    places = padded(sum(others, first).Unsqueeze(axes=[0, 1]), moves, -1)
    values = padded(Term(site, x if has_floats(site, x) else site.cast(x, "f4")), moves, -np.inf)
    for each in moves[::-1]:  # In this order the first of equal values wins.
        steps = each.axis, each.taps, each.stride, each.dilation
        (values, places), *rest = zip(slices(values, *steps), slices(places, *steps), strict=True)
        for value, place in rest:
            wins = (value > values).Or(places < 0)  # Even -inf beats the padding.
            values, places = wins.Where(value, values), wins.Where(place, places)
    return [values.like(x), (places + offsets(1, sizes[2:]) + offsets(0, sizes[1:])).tensor]


@rewrite("MaxUnpool", words="write {} as a ScatterElements into zeros")
def max_unpool_as_scatter(site: Site) -> Tensor:
    x, indices = (Term(site, each) for each in site.inputs[:2])
    kernel, rank = site.setting("kernel_shape"), site.rank(x.tensor)
    site.assume("no index comes twice with different values")
    if site.input(2) is not None:
        sizes = [Term(site, site.input(2)).Gather([axis]) for axis in range(rank)]
    else:
        strides, pads = site.setting("strides", [1] * rank), site.setting("pads", [])
        sizes = [x.length(0), x.length(1)]
        for i, taps in enumerate(kernel):
            sizes.append((x.length(2 + i) - 1) * strides[i] + (taps - sum(pads[i :: len(kernel)])))
    zeros = Term(site, site.Expand(site.constant([0], site.dtype(x.tensor)), product(site, sizes)))
    flat = zeros.ScatterElements(indices.Reshape([-1]), x.Reshape([-1]))
    return reshaped(site, flat.tensor, joined(site, *sizes))
