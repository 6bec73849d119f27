"""Arithmetic on shapes, axes and indices. What is static is folded."""

import math
from collections.abc import Sequence

import numpy as np

from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import Term

REDUCTIONS = (
    *("ReduceL1", "ReduceL2", "ReduceLogSum", "ReduceLogSumExp", "ReduceMax", "ReduceMean"),
    *("ReduceMin", "ReduceProd", "ReduceSum", "ReduceSumSquare"),
)
END = 2**31 - 1
"""Past the end of any axis, for a Slice."""
LARGEST_TABLE = 2**27
"""The most elements that a new mask or table of indices may have."""


def reduced_axes(site: Site) -> list[int]:
    """From 0, in order. It does not apply to a reduction that does nothing."""
    rank = site.rank(site.input(0))
    axes = site.setting("axes") or (() if site.setting("noop_with_empty_axes") else range(rank))
    require(axes)
    return sorted({axis % rank for axis in axes})


def lengths(site: Site, x: Tensor, axes: Sequence[int] | None = None) -> list[Tensor]:
    return [site.length(x, axis) for axis in (range(site.rank(x)) if axes is None else axes)]


def shape_of(site: Site, x: Tensor) -> Tensor:
    return site.Shape(x) if None in site.shape(x) else site.constant(site.shape(x))


def joined(site: Site, *parts: Tensor | Term | int) -> Tensor:
    first, *others = (_vector(site, each) for each in parts or [site.constant([])])
    return first.Concat(*others, axis=0).tensor


def product(site: Site, factors: Sequence[Tensor | Term]) -> Tensor:
    first, *others = (_vector(site, each) for each in factors or [1])
    return math.prod(others, start=first).tensor


def scalar(site: Site, x: Tensor) -> Tensor:
    if site.rank(x) == 0:
        return x
    if site.is_constant(x):
        return site.constant(site.value(x).reshape(()))
    return site.Squeeze(x, axes=[0])


def positions(site: Site, count: Tensor, trailing: int = 0) -> Tensor:
    """0, 1, 2 and so on, along an axis that has `trailing` axes of size 1 after it."""
    if site.is_constant(count):
        numbers = np.arange(site.value(count).item(), dtype=np.int64)
        return site.constant(numbers.reshape(-1, *[1] * trailing))
    steps = site.Range(0, scalar(site, count), 1)
    return site.Unsqueeze(steps, axes=list(range(1, trailing + 1))) if trailing else steps


def float_positions(count: Term) -> Term:
    """0, 1, 2 and so on in FP32, up to a whole number of any type."""
    return Term(count.site, positions(count.site, count.to(np.int64).tensor)).to(np.float32)


def reshaped(site: Site, x: Tensor, shape: Tensor) -> Tensor:
    """For a shape in which 0 means empty. Before opset 14 it would copy a dimension of `x`."""
    if site.opset < 14 and not site.is_constant(shape) and not all(site.shape(x)):
        site.assume("its operands are not empty")
    return site.Reshape(x, shape, allowzero=1 if site.opset >= 14 else None)


def by_channel(weight: Term) -> Term:
    """A vector, shaped to broadcast along axis 1 of the node's first operand."""
    return weight.Reshape([-1] + [1] * (weight.site.rank(weight.site.input(0)) - 2))


def flipped(site: Site, x: Tensor, axis: int) -> Tensor:
    return site.Slice(x, [-1], [-END], [axis], [-1])


def from_front(site: Site, indices: Tensor, sizes: Tensor) -> Tensor:
    """The indices, with none negative."""
    sizes = site.cast(sizes, site.dtype(indices))
    if site.is_constant(indices) and site.is_constant(sizes):
        values = site.value(indices)
        return site.constant(np.where(values < 0, values + site.value(sizes), values))
    return site.Where(site.Less(indices, 0), site.Add(indices, sizes), indices)


def flat_indices(site: Site) -> tuple[Tensor, int]:
    """Indices into the data's first axes taken as one, and how many axes those are."""
    sizes, indices = lengths(site, site.input(0)), site.cast(site.input(1), np.int64)
    rank = site.rank(indices)
    if site.op.endswith("ND"):
        first, rank = site.setting("batch_dims", 0), rank - 1
        columns = range(site.size(indices, -1))
        given = {first + i: site.Gather(indices, np.array(i), axis=rank) for i in columns}
        depth = first + len(given)
    else:
        given, depth = {site.setting("axis") % rank: indices}, rank
    require(given)
    flat = None
    for axis in range(depth):
        size = scalar(site, sizes[axis])
        if axis in given:
            at = from_front(site, given[axis], size)
        else:
            at = positions(site, site.length(indices, axis), rank - 1 - axis)
        flat = at if flat is None else site.Add(site.Mul(flat, size), at)
    return flat, depth


def _vector(site: Site, x: Tensor | Term | int) -> Term:
    if isinstance(x, Term):
        return x
    return Term(site, site.constant([x]) if isinstance(x, int) else x)
