"""Spell ops on the bits of integers in arithmetic."""

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import Term, limits, wrapped


@rewrite("BitwiseAnd", "BitwiseOr", "BitwiseXor", "BitwiseNot", words="write {} as arithmetic")
def bitwise_as_arithmetic(site: Site) -> Tensor:
    operands, given = _signed_operands(site), site.dtype(site.input(0))
    if site.op == "BitwiseNot":
        return site.narrowed((sum(limits(given)) - operands[0]).tensor, given)
    dtype = site.dtype(operands[0].tensor)
    places = np.left_shift(1, np.arange(8 * dtype.itemsize, dtype=dtype))  # The last is negative.
    bits = []
    for each in operands:
        x = each.Unsqueeze(axes=[site.rank(each.tensor)])
        shifted = (x < 0).Where(-1 - x, x) / places
        bits.append((shifted / 2 * 2 < shifted).Xor(x < 0))
    result = Term(site, site.add(site.op.removeprefix("Bitwise"), *(x.tensor for x in bits)))
    y, width, last = result.to(dtype) * places, len(places), [site.rank(result.tensor) - 1]
    while width := width // 2:  # ReduceSum may add integers as floats.
        y = y.Slice([0], [width], last) + y.Slice([width], [2 * width], last)
    return site.narrowed(y.Squeeze(axes=last).tensor, given)


@rewrite("BitShift", words="write {} as a Mul or Div by a power of two")
def shift_as_arithmetic(site: Site) -> Tensor:
    (x, amount), given = _signed_operands(site), site.dtype(site.input(0))
    dtype, is_left = site.dtype(x.tensor), site.setting("direction") == "LEFT"
    # Any amount from this one on, or below 0, leaves nothing but copies of the sign.
    end = 8 * given.itemsize - (given.kind == "i" and not is_left)
    is_over = (amount < 0).Or(amount > end - 1)
    powers = Term(site, site.constant(np.left_shift(1, np.arange(end, dtype=dtype))))
    power = powers.Gather(is_over.Where(0, amount))
    if is_left:
        y = (x * is_over.Where(0, power)).tensor
        return y if dtype == given else site.narrowed(wrapped(site, y, given), given)
    if given.kind == "u":
        return site.narrowed(is_over.Where(0, x / power).tensor, given)
    # Div rounds towards 0, and a shift rounds down.
    kept = is_over.Where(0, (x < 0).Where(-1 - x, x) / power)
    return site.narrowed((x < 0).Where(-1 - kept, kept).tensor, given)


def _signed_operands(site: Site) -> list[Term]:
    """In INT32 or INT64, whichever holds them."""
    given = site.dtype(site.input(0))
    require(given.kind in "iu" and given != np.uint64)
    return [Term(site, x).to(np.promote_types(given, np.int32)) for x in site.inputs]
