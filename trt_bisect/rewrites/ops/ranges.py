"""Restate Range in scalars, in FP32 and in integers."""

from collections.abc import Sequence

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import positions, scalar
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import Term, wide
from trt_bisect.tensors import is_narrow_float

# Multiples of it are exact, so a quotient is whole only where it should be.
_FINEST_STEP = 2**-4


@rewrite("Range", words="give {} scalars, not vectors of one element")
def range_of_scalars(site: Site) -> Sequence[Tensor]:
    require(any(map(site.rank, site.inputs)))
    return site.again(*(scalar(site, each) for each in site.inputs))


@rewrite("Range", words="compute {} in FP32, between Casts")
def range_in_fp32(site: Site) -> Tensor:
    require(is_narrow_float(site.dtype(site.input(0))) and site.setting("stash_type", 1) == 1)
    start, limit, delta = (wide(site, scalar(site, each)) for each in site.inputs)
    return start.Range(limit, delta).like(site.input(0))


@rewrite("Range", words="count {} in integers, then multiply by the step and add the start")
def range_in_integers(site: Site) -> Tensor:
    dtype = site.dtype(site.input(0))
    require(dtype.kind not in "iu")
    start, limit, delta = (wide(site, scalar(site, each)) for each in site.inputs)
    # In FP32, 0.3 / 0.1 rounds down to 3, and the fourth element would be lost.
    span = limit - start
    if span.value is not None and delta.value:
        count = (span.to(np.float64) / delta.value).Ceil().Max(0)
    else:
        require(delta.value and (delta.value / _FINEST_STEP).is_integer())
        count = (span / delta).Ceil().Relu()
    steps = Term(site, positions(site, count.to(np.int64).tensor)).to(site.dtype(delta.tensor))
    return (steps * delta + start).like(site.input(0))
