"""TopK, ArgMax and ArgMin. In all of them a tie goes to the lower index."""

from collections.abc import Sequence

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import flipped, positions, scalar, shape_of
from trt_bisect.rewrites.site import Site, Tensor, require

_LARGEST_K = 3840  # TensorRT refuses more.
_MOST_ROUNDS = 32


@rewrite(
    "TopK", words=f"split {{}} into TopKs of at most {_LARGEST_K}, each on what the last one left"
)
def top_k_in_rounds(site: Site) -> Sequence[Tensor]:
    require(_count(site) > _LARGEST_K)
    return _top(site, _count(site))


@rewrite("TopK", words="make {} sort its whole axis, and Slice the first K from that")
def top_k_of_all(site: Site) -> Sequence[Tensor]:
    k, axis = site.input(1), site.setting("axis")
    require(k is not None and not site.is_constant(k))
    return [site.Slice(x, [0], k, [axis]) for x in _top(site, site.size(site.input(0), axis))]


@rewrite("TopK", "ArgMin", words="make {} look for the largest of the negated values")
def smallest_by_negation(site: Site) -> Tensor | Sequence[Tensor]:
    x = site.input(0)
    require((site.op == "ArgMin" or not site.setting("largest", 1)) and site.dtype(x).kind != "u")

    def negated(each: Tensor) -> Tensor:
        # The lowest integer has no negative.
        return site.Sub(-1, each) if site.dtype(x).kind == "i" else site.Neg(each)

    if site.op == "ArgMin":
        return site.ArgMax(negated(x), **site.attributes)
    values, indices = site.again(negated(x), *site.inputs[1:], largest=1)
    return negated(values), indices


@rewrite("TopK", words="write {} as an ArgMax or ArgMin, and a GatherElements")
def top_one_as_arg_max(site: Site) -> Sequence[Tensor]:
    require(_count(site) == 1)
    x, axis = site.input(0), site.setting("axis")
    indices = site.add("ArgMax" if site.setting("largest", 1) else "ArgMin", x, axis=axis)
    return site.GatherElements(x, indices, axis=axis), indices


@rewrite("ArgMax", "ArgMin", words="write {} as a TopK of one")
def arg_max_as_top_one(site: Site) -> Tensor:
    require(not site.setting("select_last_index"))
    axis, largest = site.setting("axis"), None if site.op == "ArgMax" else 0
    _, indices = site.add_many("TopK", 2, site.input(0), [1], axis=axis, largest=largest)
    return indices if site.setting("keepdims") else site.Squeeze(indices, axes=[axis])


@rewrite("ArgMax", "ArgMin", words="reverse the axis of {} instead of setting select_last_index")
def last_index_by_flipping(site: Site) -> Tensor:
    require(site.setting("select_last_index"))
    x, axis = site.input(0), site.setting("axis")
    (index,) = site.again(flipped(site, x, axis), select_last_index=None)
    return site.Sub(site.Sub(scalar(site, site.length(x, axis)), 1), index)


def _count(site: Site) -> int:
    return int(np.ravel(site.setting("K", site.setting("k")))[0])


def _top(site: Site, count: int) -> list[Tensor]:
    """What a round takes is removed: masked with an infinity, it would tie with real ones."""
    x = site.input(0)
    require(0 < count <= _LARGEST_K * _MOST_ROUNDS)
    axis = site.setting("axis") % site.rank(x)
    trailing = site.rank(x) - 1 - axis
    rounds: list[list[Tensor]] = []
    origins = None
    for left in range(count, 0, -_LARGEST_K):
        values, at = site.again(x, [min(left, _LARGEST_K)], sorted=None)
        rounds.append(
            [values, at if origins is None else site.GatherElements(origins, at, axis=axis)]
        )
        if left <= _LARGEST_K:
            break
        size, shape = site.length(x, axis), shape_of(site, x)
        places = site.Expand(site.cast(positions(site, size, trailing), np.int32), shape)
        ones = site.Expand(site.constant(1, np.int32), shape_of(site, at))
        taken = site.ScatterElements(site.Mul(places, 0), at, ones, axis=axis)
        # A permutation that closes up the rest, in their order, and sends the taken to the end.
        start = site.Where(site.Equal(taken, 0), places, site.cast(size, np.int32))
        target = site.Sub(start, site.CumSum(taken, np.array(axis)))
        order = site.ScatterElements(places, target, places, axis=axis)
        rest = site.Slice(order, [0], [-_LARGEST_K], [axis])
        x = site.GatherElements(x, rest, axis=axis)
        if origins is None:
            origins = site.cast(rest, np.int64)
        else:
            origins = site.GatherElements(origins, rest, axis=axis)
    return [site.Concat(*parts, axis=axis) for parts in zip(*rounds, strict=True)]
