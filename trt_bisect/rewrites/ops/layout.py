"""Spell the ops that cut, join, repeat or rearrange a tensor in others."""

import math
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import (
    LARGEST_TABLE,
    joined,
    lengths,
    positions,
    product,
    reshaped,
    shape_of,
)
from trt_bisect.rewrites.site import Site, Tensor, require


@rewrite("Slice", words="write {} as a Gather on each axis")
def slice_as_gather(site: Site) -> Tensor:
    x, starts = site.input(0), site.input(1)
    require(starts is not None and site.size(starts, 0))
    count = site.size(starts, 0)
    steps = site.setting("steps", [1] * count)
    for slot, axis in enumerate(site.setting("axes", range(count))):
        size, bounds = site.shape(x)[axis], site.inputs[1:3]
        if size is not None and all(map(site.is_constant, bounds)):
            start, end = (int(site.value(each)[slot]) for each in bounds)
            # Python would take nothing, where ONNX steps back from the first element.
            kept = site.constant(np.arange(size)[max(start, -size) : end : steps[slot]])
        else:
            start, end = (site.cast(site.Gather(each, [slot]), np.int64) for each in bounds)
            kept = site.Slice(positions(site, site.length(x, axis)), start, end, [0], [steps[slot]])
        x = site.Gather(x, kept, axis=axis)
    return x


@rewrite("Split", words="write {} as Slices")
def split_as_slices(site: Site) -> Sequence[Tensor]:
    x, axis, count = site.input(0), site.setting("axis"), len(site.node.output)
    size = site.shape(x)[axis]
    ends: list[Any]
    if site.input(1) is not None and not site.is_constant(site.input(1)):
        ends = list(accumulate((site.Gather(site.input(1), [i]) for i in range(count)), site.Add))
    elif sizes := site.setting("split", size is not None and [-(-size // count)] * count):
        ends = [[end] for end in accumulate(sizes)]
    else:
        part = site.Div(site.Add(site.length(x, axis), count - 1), count)
        ends = [site.Mul(part, i + 1) for i in range(count)]
    return [site.Slice(x, start, end, [axis]) for start, end in pairwise([[0], *ends])]


@rewrite("Concat", words="write {} as Concats of two operands each")
def concat_pairwise(site: Site) -> Tensor:
    require(len(site.inputs) > 2)
    return reduce(lambda a, b: site.again(a, b)[0], site.inputs)


@rewrite("Concat", words="write {} as a sum of padded operands")
def concat_by_padding(site: Site) -> Tensor:
    first, *others = site.inputs
    rank = site.rank(first)
    require(others and site.dtype(first) != np.bool_)
    axis = site.setting("axis") % rank

    def padded(x: Tensor, by: Tensor, slot: int) -> Tensor:
        pads = (site.length(by, axis) if i == slot else 0 for i in range(2 * rank))
        return site.Pad(x, joined(site, *pads), -0.0)  # Adding +0 would turn -0 into +0.

    return reduce(lambda a, b: site.Add(padded(a, b, rank + axis), padded(b, a, axis)), site.inputs)


@rewrite("Tile", words="write {} as a Gather on each axis")
def tile_by_gather(site: Site) -> Tensor:
    x, repeats = site.inputs
    for axis, size in enumerate(lengths(site, x)):
        count = int(site.value(repeats)[axis]) if site.is_constant(repeats) else None
        if count == 1 or site.shape(x)[axis] == 0:
            continue
        times = site.Gather(repeats, [axis]) if count is None else site.constant([count])
        period = size if site.is_constant(size) else site.Where(site.Equal(size, 0), 1, size)
        at = site.Mod(positions(site, product(site, [size, times])), period)
        x = site.Gather(x, at, axis=axis)
    return x


@rewrite("Expand", words="write {} as the subtraction of zeros of that shape")
def expand_by_broadcast(site: Site) -> Tensor:
    x, shape = site.inputs
    zeros = site.cast(site.ConstantOfShape(shape), site.dtype(x))
    return site.add("Or" if site.dtype(x) == np.bool_ else "Sub", x, zeros)


@rewrite("DepthToSpace", "SpaceToDepth", words="write {} as a Transpose between Reshapes")
def blocks_by_transpose(site: Site) -> Tensor:
    x, block = site.input(0), site.setting("blocksize")
    n, c, h, w = lengths(site, x)
    is_dcr = site.setting("mode", "DCR") == "DCR"
    if site.op == "DepthToSpace":
        c = site.Div(c, block**2)
        apart = (n, block, block, c, h, w) if is_dcr else (n, c, block, block, h, w)
        order = [0, 3, 4, 1, 5, 2] if is_dcr else [0, 1, 4, 2, 5, 3]
        whole = (n, c, site.Mul(h, block), site.Mul(w, block))
    else:
        h, w = site.Div(h, block), site.Div(w, block)
        apart, whole = (n, c, h, block, w, block), (n, site.Mul(c, block**2), h, w)
        order = [0, 3, 5, 1, 2, 4] if is_dcr else [0, 1, 3, 5, 2, 4]
    moved = site.Transpose(reshaped(site, x, joined(site, *apart)), perm=order)
    return reshaped(site, moved, joined(site, *whole))


@rewrite("ReverseSequence", words="write {} as a GatherElements")
def reverse_by_gather(site: Site) -> Tensor:
    x, counts = site.inputs
    time, last = site.setting("time_axis"), site.rank(x) - 1
    steps = positions(site, site.length(x, time), last - time)
    counts = site.Unsqueeze(counts, axes=[time, *range(2, last + 1)])
    at = site.Where(site.Less(steps, counts), site.Sub(site.Sub(counts, 1), steps), steps)
    return site.GatherElements(x, site.Expand(at, shape_of(site, x)), axis=time)


@rewrite("Col2Im", words="write {} as a Gather and a ReduceSum")
def col2im_by_gather(site: Site) -> Tensor:
    x, image, block = site.input(0), site.setting("image_shape"), site.setting("block_shape")
    rank, taps = len(image), math.prod(block)
    require(taps * math.prod(image) <= LARGEST_TABLE)
    pads = site.setting("pads", [0] * 2 * rank)
    strides, dilations = (site.setting(name, [1] * rank) for name in ("strides", "dilations"))
    # For each tap and pixel, the column that lands there, if one does.
    grid, column, lands, count = np.indices((*block, *image), sparse=True), 0, True, 1
    for i, (stride, dilation) in enumerate(zip(strides, dilations, strict=True)):
        steps = (image[i] + pads[i] + pads[rank + i] - dilation * (block[i] - 1) - 1) // stride + 1
        step, rest = np.divmod(grid[rank + i] + pads[i] - grid[i] * dilation, stride)
        column, count = column * steps + step, count * steps
        lands = lands & (rest == 0) & (step >= 0) & (step < steps)
    starts = np.arange(taps).reshape(*block, *[1] * rank) * count
    table = np.where(lands, starts + column, taps * count).reshape(taps, *image)
    shape = joined(site, site.length(x, 0), site.Div(site.length(x, 1), taps), taps * count)
    with_zero = site.Pad(reshaped(site, x, shape), [0, 0, 0, 0, 0, 1])
    return site.ReduceSum(site.Gather(with_zero, table, axis=2), axes=[2], keepdims=0)
