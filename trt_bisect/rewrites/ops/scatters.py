"""ScatterElements and ScatterND through each other, or with no scatter at all."""

import math
from collections import Counter

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import (
    LARGEST_TABLE,
    flat_indices,
    from_front,
    joined,
    lengths,
    positions,
    product,
    reshaped,
    shape_of,
)
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import limits

_SCATTERS = ("ScatterElements", "ScatterND")
_COMBINERS = {"add": "Add", "mul": "Mul", "max": "Max", "min": "Min"}
_REDUCERS = {"add": "ReduceSum", "mul": "ReduceProd", "max": "ReduceMax", "min": "ReduceMin"}
_MOST_ROUNDS = 16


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
        grid = np.indices(places.shape, np.int64)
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
        indices = from_front(site, site.cast(indices, np.int64), site.length(x, axis))
    rank, dtype, count = site.rank(x), site.dtype(x), site.length(x, axis)
    masked = indices if kind == "none" else updates
    sizes = (*site.shape(masked), site.shape(x)[axis])
    require(math.prod(size or 1 for size in sizes) <= LARGEST_TABLE)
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


def _scatter_on_rows(site: Site) -> list[Tensor]:
    """The data and the updates as matrices, and between them a column of row numbers."""
    (x, indices, updates), (flat, depth) = site.inputs, flat_indices(site)
    sizes, counts = lengths(site, x), lengths(site, indices)
    count = product(site, counts[:-1] if site.op == "ScatterND" else counts)
    rows, width = product(site, sizes[:depth]), product(site, sizes[depth:])
    shaped = ((x, rows, width), (flat, count, 1), (updates, count, width))
    return [reshaped(site, each, joined(site, *shape)) for each, *shape in shaped]
