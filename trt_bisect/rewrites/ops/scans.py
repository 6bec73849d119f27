"""Spell cumulative sums and products."""

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import float_positions
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import Term, wide

_IN_RANGE = "no product of neighbouring elements overflows or underflows"


@rewrite("CumSum", words="write {} as sums of copies shifted by 1, 2, 4 and so on")
def cumsum_by_doubling(site: Site) -> Tensor:
    require(site.size(site.input(0), _axis(site)) > 1)
    return _by_doubling(site, "Add", None)


@rewrite("CumProd", words="write {} as products of copies shifted by 1, 2, 4 and so on")
def cumprod_by_doubling(site: Site) -> Tensor:
    site.assume(_IN_RANGE)
    return _by_doubling(site, "Mul", 1)


@rewrite("CumSum", words="write {} as a ReduceSum under a triangular mask")
def cumsum_under_mask(site: Site) -> Tensor:
    return _under_mask(site, "ReduceSum", 0)


@rewrite("CumProd", words="write {} as a ReduceProd under a triangular mask")
def cumprod_under_mask(site: Site) -> Tensor:
    site.assume(_IN_RANGE)
    return _under_mask(site, "ReduceProd", 1)


def _by_doubling(site: Site, op: str, fill: int | None) -> Tensor:
    x, rank = wide(site, site.input(0)), site.rank(site.input(0))
    axis, is_reversed = _axis(site), site.setting("reverse")
    length = site.size(x.tensor, axis)

    def shifted(y: Term, by: int) -> Term:
        pads = [by * (slot == axis + rank * is_reversed) for slot in range(2 * rank)]
        start = by * is_reversed
        return y.Pad(pads, constant_value=fill).Slice([start], [start + length], [axis])

    x = shifted(x, 1) if site.setting("exclusive") else x
    for step in range(max(length - 1, 0).bit_length()):
        x = getattr(x, op)(shifted(x, 2**step))
    return x.like(site.input(0))


def _under_mask(site: Site, op: str, fill: int) -> Tensor:
    x, axis = wide(site, site.input(0)), _axis(site)
    require(site.shape(x.tensor)[axis] is None)  # Doubling costs less, but needs the length.
    at, ones = float_positions(x.length(axis)), site.rank(x.tensor) - axis - 1
    ahead = at - at.Unsqueeze(axes=[1])
    ahead = ahead.Unsqueeze(axes=list(range(2, 2 + ones))) if ones else ahead
    limit = 0 if site.setting("exclusive") else 1
    mask = ahead > -limit if site.setting("reverse") else ahead < limit
    terms = mask.Where(x.Unsqueeze(axes=[axis]), fill).tensor
    return Term(site, site.add(op, terms, axes=[axis + 1], keepdims=0)).like(site.input(0))


def _axis(site: Site) -> int:
    return int(site.value(site.input(1)).item()) % site.rank(site.input(0))
