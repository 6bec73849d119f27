"""Give an op another axis or rank, so that a compiler chooses other kernels and fusions."""

from collections.abc import Sequence

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import REDUCTIONS, reduced_axes, reshaped
from trt_bisect.rewrites.site import Site, Tensor, require

SOFTMAXES = ("Softmax", "LogSoftmax", "Hardmax")
_ON_ONE_AXIS = (*SOFTMAXES, "LpNormalization", "TopK", "ArgMax", "ArgMin", "Split", "CumSum")
_ON_ALL_OPERANDS = ("Concat", "GatherElements", "ScatterElements")
# Before it, a Softmax works on its axis and all after that, taken as one.
_SOFTMAX_ON_ONE_AXIS = 13


@rewrite(
    *_ON_ONE_AXIS, *_ON_ALL_OPERANDS, words="move the axis of {} to the end, between Transposes"
)
def axis_to_end(site: Site) -> Sequence[Tensor]:
    return _on_axis(site, site.rank(site.input(0)) - 1)


@rewrite(
    *_ON_ONE_AXIS, *_ON_ALL_OPERANDS, words="move the axis of {} to the front, between Transposes"
)
def axis_to_front(site: Site) -> Sequence[Tensor]:
    return _on_axis(site, 0)


@rewrite(*SOFTMAXES, words="compute {} on a matrix, between Reshapes")
def softmax_on_matrix(site: Site) -> Tensor:
    x = site.input(0)
    axis, last = site.setting("axis") % site.rank(x), site.rank(x) - 1
    require(last > 1)
    if site.opset < _SOFTMAX_ON_ONE_AXIS or axis == last:
        return reshaped(site, site.again(site.Flatten(x, axis=axis), axis=1)[0], site.Shape(x))
    order = _moving(last + 1, [axis], last)
    moved = site.Transpose(x, perm=order)
    (result,) = site.again(site.Flatten(moved, axis=last), axis=1)
    return site.Transpose(reshaped(site, result, site.Shape(moved)), perm=_undoing(order))


@rewrite(*REDUCTIONS, words="move the axes of {} to the end, between Transposes")
def reduce_at_end(site: Site) -> Tensor:
    axes, rank = reduced_axes(site), site.rank(site.input(0))
    return _reduce_at(site, axes, rank - len(axes))


@rewrite(*REDUCTIONS, words="move the axes of {} to the front, between Transposes")
def reduce_at_front(site: Site) -> Tensor:
    return _reduce_at(site, reduced_axes(site), 0)


@rewrite(*REDUCTIONS, words="turn keepdims over on {}, and restore the rank after it")
def other_keepdims(site: Site) -> Tensor:
    axes, keeps = reduced_axes(site), site.setting("keepdims")
    (result,) = site.again(site.input(0), axes=axes, keepdims=1 - keeps)
    return site.add("Unsqueeze" if keeps else "Squeeze", result, axes=axes)


@rewrite("Transpose", words="split {} into Transposes that each move one axis")
def transpose_in_steps(site: Site) -> Tensor:
    x = site.input(0)
    now, steps = list(range(site.rank(x))), 0
    for place, axis in enumerate(site.setting("perm", now[::-1])):
        if now[place] != axis:
            order = _moving(len(now), [now.index(axis)], place)
            x, now, steps = site.Transpose(x, perm=order), [now[i] for i in order], steps + 1
    require(steps > 1)
    return x


@rewrite("Transpose", words="give {} one more axis, between Unsqueeze and Squeeze")
def transpose_at_higher_rank(site: Site) -> Tensor:
    x = site.input(0)
    order = site.setting("perm", list(range(site.rank(x)))[::-1])
    raised = site.Transpose(site.Unsqueeze(x, axes=[0]), perm=[0, *(axis + 1 for axis in order)])
    return site.Squeeze(raised, axes=[0])


@rewrite("Reshape", words="flatten the operand of {} first")
def reshape_from_flat(site: Site) -> Sequence[Tensor]:
    x, shape = site.input(0), site.input(1)
    require(shape is not None and site.rank(x) > 1)
    if not site.setting("allowzero") and not (site.is_constant(shape) and site.value(shape).all()):
        # A zero copies the operand's own dimension, which flattening would lose.
        padded = site.Concat(site.Shape(x), np.zeros(site.size(shape, 0), np.int64), axis=0)
        own = site.Gather(padded, np.arange(site.size(shape, 0)))
        return [reshaped(site, site.Reshape(x, [-1]), site.Where(site.Equal(shape, 0), own, shape))]
    return site.again(site.Reshape(x, [-1]), shape)


def _on_axis(site: Site, place: int) -> Sequence[Tensor]:
    rank = site.rank(site.input(0))
    require(rank > 1 and (site.op not in SOFTMAXES or site.opset >= _SOFTMAX_ON_ONE_AXIS))
    axis = int(np.ravel(site.setting("axis"))[0]) % rank
    require(axis != place)
    order, count = _moving(rank, [axis], place), None if site.op in _ON_ALL_OPERANDS else 1
    moved = [site.Transpose(each, perm=order) for each in site.inputs[:count]]
    if site.op == "CumSum":
        results = site.again(*moved, np.array(place))
    else:
        results = site.again(*moved, *site.inputs[len(moved) :], axis=place)
    if not site.setting("keepdims", 1):
        return results
    return [site.Transpose(each, perm=_undoing(order)) for each in results]


def _reduce_at(site: Site, axes: list[int], place: int) -> Tensor:
    order = _moving(site.rank(site.input(0)), axes, place)
    require(order != sorted(order))
    moved = site.Transpose(site.input(0), perm=order)
    (result,) = site.again(moved, axes=list(range(place, place + len(axes))))
    return site.Transpose(result, perm=_undoing(order)) if site.setting("keepdims") else result


def _moving(rank: int, axes: Sequence[int], place: int) -> list[int]:
    """The permutation that puts `axes` together at `place`, and keeps the order of the rest."""
    others = [axis for axis in range(rank) if axis not in axes]
    return [*others[:place], *axes, *others[place:]]


def _undoing(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]
