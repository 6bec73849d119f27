"""Spell Resize in Gathers, or restate it by other axes and operands."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import reduce
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import float_positions, joined
from trt_bisect.rewrites.site import FINITE, Site, Tensor, require
from trt_bisect.rewrites.terms import Term, has_floats, wide
from trt_bisect.rewrites.windows import tap_weights

_CROP = "tf_crop_and_resize"


@dataclass(frozen=True)
class _Stretch:
    """One axis that changes. Each term is an FP32 vector of one element."""

    axis: int
    length: Term
    size: Term
    scale: Term
    region: Sequence[Term] = ()


@rewrite("Resize", "Upsample", words="write {} as a Gather and a weighted sum for each axis")
def resize_as_gathers(site: Site) -> Tensor:
    x, mode = site.input(0), site.setting("mode")
    require(mode == "nearest" or has_floats(site, x))
    y = Term(site, x) if mode == "nearest" else wide(site, x)
    site.assume("no position lies exactly between two elements" if mode == "nearest" else FINITE)
    for each in _stretches(site):
        at, ones = _positions(site, each), [1] * (site.rank(x) - each.axis - 1)
        if mode == "nearest":
            y = y.Gather(_indices(_nearest(site, at, each), each), axis=each.axis)
        else:
            taps, weights = _taps(site, at.Reshape([-1, 1]), each)
            weights = weights.Unsqueeze(axes=[*range(2, 2 + len(ones))]) if ones else weights
            y = y.Gather(_indices(taps, each), axis=each.axis) * weights.to(site.dtype(y.tensor))
            y = y.ReduceSum(axes=[each.axis + 1], keepdims=0)
        if each.region:
            is_outside = (at < 0).Or(at > each.length - 1).Reshape([-1, *ones])
            y = is_outside.Where(site.setting("extrapolation_value"), y)
    return y.like(x)


@rewrite("Resize", words="turn antialias off on {}, which shrinks no axis")
def resize_without_antialias(site: Site) -> Sequence[Tensor]:
    require(site.setting("antialias"))
    require(all(each.scale.value and each.scale.value[0] >= 1 for each in _stretches(site)))
    return site.again(*site.inputs, antialias=None)


@rewrite("Resize", words="split {} into Resizes of one axis each")
def resize_by_axis(site: Site) -> Tensor:
    x, stretches = site.input(0), _stretches(site)
    require(len(stretches) > 1 and (has_floats(site, x) or site.setting("mode") == "nearest"))
    for each in stretches:
        require(_has_sizes(site) or _changes_length(each))
        x = _resized(site, x, {each.axis: each}, _has_sizes(site))
    return x


@rewrite("Resize", words="give {} sizes in place of scales, or scales in place of sizes")
def resize_by_other_operand(site: Site) -> Tensor:
    stretches = _stretches(site)
    for each in stretches:
        # Each must lead to the other, since the coordinates follow the scale.
        is_whole = each.scale.value and each.scale.value[0].is_integer()
        reached = (each.length * each.scale).Floor().value
        is_exact = reached and (each.size / each.length).value == each.scale.value
        require(is_whole or (is_exact and reached == each.size.value))
    return _resized(site, site.input(0), {x.axis: x for x in stretches}, not _has_sizes(site))


@rewrite("Resize", words="put the axes of {} last, or in another order, between Transposes")
def resize_between_transposes(site: Site) -> Tensor:
    x, stretches = site.input(0), {each.axis: each for each in _stretches(site)}
    order = sorted(range(site.rank(x)), key=stretches.__contains__)
    require(len(order) > 1)
    if order == sorted(order):
        order[-2:] = order[-1], order[-2]
    moved = {order.index(axis): each for axis, each in stretches.items()}
    y = _resized(site, site.Transpose(x, perm=order), moved, _has_sizes(site))
    return site.Transpose(y, perm=np.argsort(order).tolist())


def _resized(site: Site, x: Tensor, stretches: dict[int, _Stretch], by_sizes: bool) -> Tensor:
    require(stretches and site.opset >= 11 and not site.setting("antialias"))
    require(site.setting("keep_aspect_ratio_policy") in (None, "stretch"))
    require(_coordinates(site) != _CROP)
    one, none = Term(site, site.constant([1], np.float32)), site.constant(np.zeros(0, np.float32))
    axes, unused = range(site.rank(x)), none if site.opset < 13 else None
    if by_sizes:
        sizes = [
            stretches[i].size.to(np.int64) if i in stretches else site.length(x, i) for i in axes
        ]
        return site.again(x, unused, unused, joined(site, *sizes), axes=None)[0]
    scales = joined(site, *(stretches[i].scale if i in stretches else one for i in axes))
    return site.again(x, unused, scales, axes=None)[0]


def _changes_length(each: _Stretch) -> bool:
    """ONNX Runtime takes a Resize that keeps the shape as a copy, whatever its scale."""
    if each.size.value:
        return bool(each.size.value != each.length.value)
    return bool(each.scale.value and not 1 < each.scale.value[0] < 1.5)


def _has_sizes(site: Site) -> bool:
    return site.input(3) is not None


def _coordinates(site: Site) -> Any:
    return site.setting("coordinate_transformation_mode", "asymmetric")


def _stretches(site: Site) -> list[_Stretch]:
    x, crops, has_sizes = site.input(0), _coordinates(site) == _CROP, _has_sizes(site)
    axes = [axis % site.rank(x) for axis in site.setting("axes") or range(site.rank(x))]
    stated = site.attributes.get("scales")
    given = Term(site, site.constant(stated, np.float32) if stated else _given(site))
    policy = site.setting("keep_aspect_ratio_policy", "stretch") if has_sizes else "stretch"
    require(not crops or (has_sizes and site.input(1) is not None))
    if _coordinates(site) == "tf_half_pixel_for_nn":  # Otherwise it moves the other axes too.
        require(site.setting("mode") == "nearest" and "floor" in site.setting("nearest_mode"))

    found, copied = [], _copied_sizes(site) if has_sizes and "axes" not in site.attributes else 0
    for slot, axis in enumerate(axes):
        region = [Term(site, site.input(1)).Gather([i]) for i in (slot, slot + len(axes)) if crops]
        is_whole = not crops or [each.value for each in region] == [[0], [1]]
        is_kept = slot < copied or (
            given.value and given.value[slot] == (site.shape(x)[axis] if has_sizes else 1)
        )
        if is_kept and is_whole and policy == "stretch":
            continue
        length, own = Term(site, x).length(axis).to(np.float32), given.Gather([slot]).to(np.float32)
        size, scale = (own, own / length) if has_sizes else ((length * own).Floor(), own)
        found.append(_Stretch(axis, length, size, scale, [each.to(np.float32) for each in region]))
    if policy == "stretch":
        return found
    scales = (each.scale for each in found)
    scale = reduce(lambda a, b: a.Min(b) if policy == "not_larger" else a.Max(b), scales)
    return [
        _Stretch(x.axis, x.length, (x.length * scale + 0.5).Floor(), scale, x.region) for x in found
    ]


def _given(site: Site) -> Tensor:
    """The sizes, or else the scales."""
    given = site.input(3 if _has_sizes(site) else 2 if site.opset >= 11 else 1)
    require(given is not None)
    return given


def _copied_sizes(site: Site) -> int:
    """Exporters write the sizes as Concat(Shape(x)[:n], ...). This gives n, or 0."""
    concat = site.writer(site.node.input[3])
    if concat is None or concat.op_type != "Concat":
        return 0
    node = site.writer(concat.input[0])
    if node and node.op_type == "Slice":
        known = [Term(site, gs.Variable(name)).value for name in node.input[1:]]
        node = site.writer(node.input[0]) if known[0] == [0] and known[3:] in ([], [[1]]) else None
    if node is None or node.op_type != "Shape" or node.input[0] != site.node.input[0]:
        return 0
    starts_later = any(each.name == "start" and each.i for each in node.attribute)
    return 0 if starts_later else site.shape(gs.Variable(concat.input[0]))[0] or 0


def _positions(site: Site, each: _Stretch) -> Term:
    """Where in the operand each element of the result lies."""
    at, mode = float_positions(each.size), _coordinates(site)
    if mode == "asymmetric":
        return at / each.scale
    if mode == "align_corners":
        return at * (each.length - 1) / (each.size - 1).Max(1)
    if mode == _CROP:
        (start, end), last = each.region, each.length - 1
        spread = start * last + at * (end - start) * last / (each.size - 1).Max(1)
        return (each.size > 1).Where(spread, (start + end) * 0.5 * last)
    at = (at + 0.5) / each.scale
    if mode == "half_pixel_symmetric":
        at += each.length / 2 * (1 - each.size / (each.scale * each.length))
    if mode == "pytorch_half_pixel":
        return (each.size > 1).Where(at - 0.5, 0)
    return at if mode == "tf_half_pixel_for_nn" else at - 0.5


def _nearest(site: Site, at: Term, each: _Stretch) -> Term:
    if site.opset < 11:  # It does not say how to round when it shrinks an axis.
        require(site.op == "Upsample" or (each.scale.value and each.scale.value[0] >= 1))
    mode = site.setting("nearest_mode", "floor")
    at = at + (0.5 if mode == "round_prefer_ceil" else -0.5) if mode.startswith("round") else at
    return at.Ceil() if mode in ("ceil", "round_prefer_floor") else at.Floor()


def _taps(site: Site, at: Term, each: _Stretch) -> tuple[Term, Term]:
    """For each position, a row of the places that it reads and a row of their weights."""
    is_cubic, blurs = site.setting("mode") == "cubic", site.setting("antialias")
    shrink = each.scale.Min(1) if blurs else Term(site, site.constant([1], np.float32))
    reach = ((2 if is_cubic else 1) / shrink).Ceil()
    taps = at.Floor() + (float_positions(reach * 2) - (reach - 1))
    distance = (taps - at) * shrink if blurs else taps - at
    weights = tap_weights(distance, site.setting("cubic_coeff_a") if is_cubic else None)
    if excludes := site.setting("exclude_outside"):
        weights = (taps < 0).Or(taps > each.length - 1).Where(0, weights)
    return taps, weights / weights.ReduceSum(axes=[1], keepdims=1) if blurs or excludes else weights


def _indices(places: Term, each: _Stretch) -> Term:
    return places.Min(each.length - 1).Max(0).to(np.int64)
