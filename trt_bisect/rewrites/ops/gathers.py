"""Gather, GatherElements and GatherND through each other, and the sign of their indices."""

from collections.abc import Sequence

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import (
    END,
    flat_indices,
    from_front,
    joined,
    lengths,
    product,
    reshaped,
    scalar,
)
from trt_bisect.rewrites.site import Site, Tensor, require


@rewrite(
    *("Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND"),
    words="make the indices of {} non-negative",
)
def non_negative_indices(site: Site) -> Sequence[Tensor]:
    x, indices, *updates = site.inputs
    require(not site.is_constant(indices) or (site.value(indices) < 0).any())
    if site.op.endswith("ND"):
        first = site.setting("batch_dims", 0)
        sizes = joined(site, *lengths(site, x)[first : first + site.size(indices, -1)])
    else:
        sizes = scalar(site, site.length(x, site.setting("axis")))
    return site.again(x, from_front(site, indices, sizes), *updates)


@rewrite("Gather", words="write {} as a GatherND")
def gather_as_gather_nd(site: Site) -> Tensor:
    x, indices = site.inputs
    rank, count = site.rank(x), site.rank(indices)
    axis = site.setting("axis") % rank
    if axis:
        x = site.Transpose(x, perm=[axis, *range(axis), *range(axis + 1, rank)])
    result = site.GatherND(x, site.Unsqueeze(site.cast(indices, np.int64), axes=[count]))
    order = [*range(count, count + axis), *range(count), *range(count + axis, count + rank - 1)]
    return site.Transpose(result, perm=order) if axis and count else result


@rewrite("Gather", words="write {} as a Slice")
def gather_as_slice(site: Site) -> Tensor:
    x, indices = site.inputs
    require(site.shape(indices) in ((), (1,)))
    index, axes = site.value(indices).item(), [site.setting("axis") % site.rank(x)]
    result = site.Slice(x, [index], [index + 1 or END], axes)
    return result if site.rank(indices) else site.Squeeze(result, axes=axes)


@rewrite("GatherElements", "GatherND", words="write {} as a Gather by flat indices")
def gather_by_flat_indices(site: Site) -> Tensor:
    flat, depth = flat_indices(site)
    sizes = lengths(site, site.input(0))
    shape = joined(site, product(site, sizes[:depth]), *sizes[depth:])
    return site.Gather(reshaped(site, site.input(0), shape), flat)
