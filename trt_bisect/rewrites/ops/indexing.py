"""Ops that move elements, through each other."""

import math
from collections import Counter
from collections.abc import Sequence
from functools import reduce
from itertools import accumulate, pairwise
from typing import Any

import numpy as np

from trt_bisect.rewrites.ops.axes import reshaped
from trt_bisect.rewrites.ops.operands import (
    joined,
    lengths,
    limits,
    positions,
    product,
    scalar,
    shape_of,
)
from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.site import Site, Tensor, require

_SCATTERS = ("ScatterElements", "ScatterND")
_COMBINERS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_REDUCERS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_MOST_ROUNDS = 16
_LARGEST_TABLE = 2**27


@rewrite(
    "Gather", "GatherElements", "GatherND", *_SCATTERS, words="make the indices of {} non-negative"
)
def non_negative_indices(site: Site) -> Sequence[Tensor]:
    x, indices, *updates = site.inputs
    require(not site.is_constant(indices) or (site.value(indices) < 0).any())
    if site.op.endswith("ND"):
        first = site.setting("batch_dims", 0)
        sizes = joined(site, *lengths(site, x)[first : first + site.size(indices, -1)])
    else:
        sizes = scalar(site, site.length(x, site.setting("axis")))
    return site.again(x, _from_front(site, indices, sizes), *updates)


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
    result = site.Slice(x, [index], [index + 1 or np.iinfo(np.int32).max], axes)
    return result if site.rank(indices) else site.Squeeze(result, axes=axes)


@rewrite("GatherElements", "GatherND", words="write {} as a Gather by flat indices")
def gather_by_flat_indices(site: Site) -> Tensor:
    flat, depth = _flat_indices(site)
    sizes = lengths(site, site.input(0))
    shape = joined(site, product(site, sizes[:depth]), *sizes[depth:])
    return site.Gather(reshaped(site, site.input(0), shape), flat)


@rewrite("ScatterElements", words="write {} as a ScatterND by flat indices")
def scatter_by_flat_indices(site: Site) -> Tensor:
    require(site.setting("reduction", "none") == "none")  # TensorRT's ScatterND has no other.
    x, indices, updates = _scatter_on_rows(site)
    return reshaped(site, site.ScatterND(x, indices, updates), shape_of(site, site.input(0)))


@rewrite("ScatterND", words="write {} as a ScatterElements by flat indices")
def scatter_as_elements(site: Site) -> Tensor:
    x, indices, updates = _scatter_on_rows(site)
    indices = site.Expand(indices, shape_of(site, updates))
    result = site.ScatterElements(x, indices, updates, **site.attributes)
    return reshaped(site, result, shape_of(site, site.input(0)))


@rewrite(*_SCATTERS, words="write {} as a gather, its reduction, and a plain ScatterND")
def scatter_in_rounds(site: Site) -> Tensor:
    x, indices, updates = site.inputs
    require(site.setting("reduction") in _COMBINERS and site.dtype(x) != np.bool_)
    places = site.value(indices).astype(np.int64)
    if site.op == "ScatterElements":
        grid = np.indices(places.shape)
        grid[site.setting("axis")] = places
        places = np.moveaxis(grid, 0, -1)
    require(places.size)
    places = places.reshape(-1, depth := places.shape[-1]).copy()
    for axis in np.flatnonzero((places < 0).any(0)):
        places[:, axis] %= site.size(x, int(axis))
    updates = reshaped(site, updates, joined(site, len(places), *lengths(site, x)[depth:]))
    # No index occurs twice in a round.
    seen, turns = Counter[bytes](), np.zeros(len(places), int)
    for row, place in enumerate(places):
        turns[row] = seen[place.tobytes()]
        seen[place.tobytes()] += 1
    require(turns.max() < _MOST_ROUNDS)
    for turn in range(turns.max() + 1):
        rows = np.flatnonzero(turns == turn)
        some = site.Gather(updates, rows) if turns.any() else updates
        new = site.add(_COMBINERS[site.setting("reduction")], site.GatherND(x, places[rows]), some)
        x = site.ScatterND(x, places[rows], new)
    return x


@rewrite(*_SCATTERS, words="write {} as a reduction over a mask of each index against each place")
def scatter_by_mask(site: Site) -> Tensor:
    kind, axis = site.setting("reduction", "none"), 0
    require(kind in ("none", *_REDUCERS))
    if site.op == "ScatterND":
        x, indices, updates = _scatter_on_rows(site)
    else:
        require(kind != "none")
        x, indices, updates = site.inputs
        axis = site.setting("axis") % site.rank(x)
        indices = _from_front(site, site.cast(indices, np.int64), site.length(x, axis))
    rank, dtype, count = site.rank(x), site.dtype(x), site.length(x, axis)
    masked = indices if kind == "none" else updates
    sizes = (*site.shape(masked), site.shape(x)[axis])
    require(math.prod(size or 1 for size in sizes) <= _LARGEST_TABLE)
    places = positions(site, count, rank - 1 - axis)
    hits = site.Equal(site.Unsqueeze(indices, axes=[axis + 1]), places)
    if kind == "none":  # Each row is its own, or that of the last update to it.
        turns = site.Add(positions(site, site.length(updates, 0), 2), count)
        last = site.ReduceMax(site.Where(hits, turns, 0), axes=[0], keepdims=0)
        rows = site.Squeeze(site.Where(site.Greater(last, 0), last, places), axes=[1])
        result = site.Gather(site.Concat(x, updates, axis=0), rows)
    else:
        require(dtype != np.bool_)
        low, high = limits(dtype) if dtype.kind in "iu" else (-np.inf, np.inf)
        neutral = site.constant({"add": 0, "mul": 1, "max": low, "min": high}[kind], dtype)
        spread = site.Where(hits, site.Unsqueeze(updates, axes=[axis + 1]), neutral)
        total = site.add(_REDUCERS[kind], spread, axes=[axis], keepdims=0)
        if site.op == "ScatterElements" and (
            None in site.shape(x) or site.shape(x) != site.shape(total)
        ):
            # The indices may cover only a corner of the other axes.
            short = site.Sub(shape_of(site, x), shape_of(site, total))
            total = site.Pad(total, site.Concat([0] * rank, short, axis=0), neutral)
        result = site.add(_COMBINERS[kind], x, total)
    return (
        reshaped(site, result, shape_of(site, site.input(0))) if site.op == "ScatterND" else result
    )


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


@rewrite("Pad", words="write {} as a Gather on each axis")
def pad_by_gather(site: Site) -> Tensor:
    mode = site.setting("mode")
    require(mode != "constant")
    x = _cropped(site, site.input(0))
    for axis, before, after in _margins(site, 1):
        if size := site.shape(x)[axis]:
            x = site.Gather(x, np.pad(np.arange(size), (before, after), mode), axis=axis)
            continue
        count = scalar(site, site.length(x, axis))
        at, last = site.Range(-before, site.Add(count, after), 1), site.Sub(count, 1)
        if mode == "edge":
            at = site.Where(site.Less(at, 0), 0, site.Where(site.Less(at, last), at, last))
        elif mode == "wrap":
            at = site.Mod(site.Add(at, site.Mul(count, before)), count)
        else:
            period = site.Where(site.Equal(last, 0), 1, site.Mul(last, 2))
            at = site.Sub(last, site.Abs(site.Sub(site.Mod(site.Abs(at), period), last)))
        x = site.Gather(x, at, axis=axis)
    return x


@rewrite("Pad", words="write {} as a Concat on each axis")
def pad_by_concat(site: Site) -> Tensor:
    require(site.setting("mode") == "constant")
    x, value = site.input(0), site.input(2)
    if value is None:
        value = site.constant(site.setting("value", 0), site.dtype(x))
    for axis, before, after in _margins(site, 1):
        sizes = lengths(site, x)
        shapes = (n and joined(site, *sizes[:axis], n, *sizes[axis + 1 :]) for n in (before, after))
        head, tail = ([site.Expand(value, shape)] if shape else [] for shape in shapes)
        x = site.Concat(*head, x, *tail, axis=axis)
    return _cropped(site, x)  # Last, since a negative pad may reach into the opposite margin.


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


@rewrite("OneHot", words="write {} as a comparison with a Range")
def one_hot_by_comparison(site: Site) -> Tensor:
    indices, depth, values = site.inputs
    rank, depth = site.rank(indices), scalar(site, site.cast(depth, np.int64))
    axis, indices = site.setting("axis") % (rank + 1), site.cast(indices, np.int64)
    indices = _from_front(site, indices, depth) if site.opset >= 11 else indices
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
    require(taps * math.prod(image) <= _LARGEST_TABLE)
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


def _from_front(site: Site, indices: Tensor, sizes: Tensor) -> Tensor:
    sizes = site.cast(sizes, site.dtype(indices))
    if site.is_constant(indices) and site.is_constant(sizes):
        values = site.value(indices)
        return site.constant(np.where(values < 0, values + site.value(sizes), values))
    return site.Where(site.Less(indices, 0), site.Add(indices, sizes), indices)


def _flat_indices(site: Site) -> tuple[Tensor, int]:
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
            at = _from_front(site, given[axis], size)
        else:
            at = positions(site, site.length(indices, axis), rank - 1 - axis)
        flat = at if flat is None else site.Add(site.Mul(flat, size), at)
    return flat, depth


def _scatter_on_rows(site: Site) -> list[Tensor]:
    """The data and the updates as matrices, and between them a column of row numbers."""
    (x, indices, updates), (flat, depth) = site.inputs, _flat_indices(site)
    sizes, counts = lengths(site, x), lengths(site, indices)
    count = product(site, counts[:-1] if site.op == "ScatterND" else counts)
    rows, width = product(site, sizes[:depth]), product(site, sizes[depth:])
    shaped = ((x, rows, width), (flat, count, 1), (updates, count, width))
    return [reshaped(site, each, joined(site, *shape)) for each, *shape in shaped]


def _margins(site: Site, sign: int) -> list[tuple[int, int, int]]:
    """The axes that a Pad adds to, or with a sign of -1 takes from, and how much at each end."""
    rank, pads = site.rank(site.input(0)), [max(sign * pad, 0) for pad in site.setting("pads")]
    axes = site.setting("axes", range(rank))
    ends = zip(axes, pads, pads[len(axes) :], strict=False)
    return [(axis % rank, before, after) for axis, before, after in ends if before or after]


def _cropped(site: Site, x: Tensor) -> Tensor:
    for axis, before, after in _margins(site, -1):
        x = site.Slice(x, [before], [-after or np.iinfo(np.int32).max], [axis])
    return x
