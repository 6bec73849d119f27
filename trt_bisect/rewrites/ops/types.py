"""Compute in another type, where that is exact."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx_graphsurgeon as gs

from trt_bisect.graph import walk
from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import COMPARISONS, EXACT_IN_FLOAT, limits, wrapped
from trt_bisect.tensors import is_float, is_narrow_float

_EXACT_IN_TF32 = 2**11
_SMALL_INTEGERS = ("uint8", "int8", "uint16", "int16", "uint32")
# These make no value that their operands do not hold.
_SELECTING = (
    *("Transpose", "Reshape", "Flatten", "Squeeze", "Unsqueeze", "Identity", "Concat", "Split"),
    *("Slice", "Gather", "GatherElements", "GatherND", "ScatterElements", "ScatterND", "Where"),
    *("Pad", "Tile", "Expand", "DepthToSpace", "SpaceToDepth", "Trilu", "ReverseSequence"),
    *("Compress", "Shape", "Size", "NonZero", "Resize", "MaxPool", "Max", "Min", "Clip", "Relu"),
    *("Sign", "ReduceMax", "ReduceMin", "TopK", "ArgMax", "ArgMin", *COMPARISONS),
)
_WRAPPING = ("Add", "Sub", "Mul", "Div", "Mod", "Neg", "Abs")


@rewrite(
    *_SELECTING, *_WRAPPING, "Range", words="compute {} in a wider integer type, between Casts"
)
def in_wider_integers(site: Site) -> Sequence[Tensor]:
    dtype = site.dtype(_data(site)[0])
    require(dtype.name in (*_SMALL_INTEGERS, "bool"))
    is_large = dtype == np.uint32 or (site.op == "Mul" and dtype == np.uint16)
    return _widened(site, np.int64 if is_large else np.int32)


@rewrite(*_SELECTING, "MatMul", words="compute {} in FLOAT, between Casts")
def in_floats(site: Site) -> Sequence[Tensor]:
    data = _data(site)
    require(site.dtype(data[0]).kind in "iub")
    bounds = [_largest(site, each) for each in data]
    require(site.op == "Sign" or max(bounds) <= EXACT_IN_FLOAT)
    if site.op == "MatMul":
        total = bounds[0] * bounds[1] * site.size(data[0], -1)
        require(site.dtype(data[0]).kind == "i")
        require(max(bounds) <= _EXACT_IN_TF32 and total <= EXACT_IN_FLOAT)
    return _widened(site, np.float32)


@rewrite("Cast", words="split {} into two Casts, through FLOAT")
def cast_through_float(site: Site) -> Sequence[Tensor]:
    x = site.input(0)
    source, target = site.dtype(x), site.dtype(site.output())
    require(source != target and np.float32 not in (source, target))
    require(target.kind in "iubf" or is_narrow_float(target))
    # An integer that FLOAT rounds is infinite in FP16 either way.
    is_exact = is_narrow_float(source) or (source.kind in "iub" and target == np.float16)
    if not is_exact:
        require(source.kind in "iub" and source.itemsize <= 2)
        require(target.kind not in "iu" or np.can_cast(source, target))
    return site.again(site.cast(x, np.float32))


@rewrite(
    "Cast",
    words="make {} cast to a wider integer first, and wrap that to the narrow range with Mod",
)
def cast_through_integer(site: Site) -> Tensor:
    x, target = site.input(0), site.dtype(site.output())
    require(target.name in _SMALL_INTEGERS)
    wide = site.cast(x, np.int64 if target == np.uint32 else np.int32)
    fits = np.can_cast(site.dtype(x), target)
    return site.narrowed(wide if fits else wrapped(site, wide, target), target)


@rewrite("Cast", words="write {} as a comparison with zero")
def cast_as_comparison(site: Site) -> Tensor:
    x = site.input(0)
    source = site.dtype(x)
    require(site.dtype(site.output()) == np.bool_ and (source.kind in "iu" or is_float(source)))
    return site.Not(
        site.Equal(site.cast(x, np.float32) if source.name in _SMALL_INTEGERS else x, 0)
    )


@rewrite("And", "Or", "Xor", "Not", "Cast", words="write {} as a Where that chooses numbers")
def logic_by_where(site: Site) -> Tensor:
    a, dtype = site.input(0), site.dtype(site.output())
    require(site.dtype(a) == np.bool_)
    if site.op == "Cast":
        require(dtype in (np.int32, np.int64, np.float32) or is_narrow_float(dtype))
        return site.Where(a, site.constant(1, dtype), 0)
    if site.op == "Not":
        return site.narrowed(site.Where(a, site.constant(0, np.int32), 1), dtype)
    b = site.cast(site.input(1), np.int32)
    choices = (b, 0) if site.op == "And" else (1 if site.op == "Or" else site.Sub(1, b), b)
    return site.narrowed(site.Where(a, *choices), dtype)


def _is_data(site: Site, formals: Sequence[Any], slot: int) -> bool:
    """Whether the schema ties this operand or result to the type of the op's data."""
    kind = site.schema.inputs[site.op == "Where"].type_str
    return bool(formals[min(slot, len(formals) - 1)].type_str == kind)


def _data(site: Site) -> list[Tensor]:
    operands = enumerate(site.inputs)
    return [x for slot, x in operands if x is not None and _is_data(site, site.schema.inputs, slot)]


def _widened(site: Site, wide: Any) -> list[Tensor]:
    require(site.setting("reduction", "none") == "none")
    if site.op == "Resize":
        require(site.setting("mode") == "nearest" and not site.setting("extrapolation_value"))
    dtype = site.dtype(_data(site)[0])
    operands = [
        site.cast(x, wide) if x is not None and _is_data(site, site.schema.inputs, slot) else x
        for slot, x in enumerate(site.inputs)
    ]
    results = site.again(*operands)
    if site.op in _WRAPPING:
        results[0] = wrapped(site, results[0], dtype)
    elif site.op in ("ReduceMax", "ReduceMin") and not all(site.shape(site.input(0))):
        # Of no elements at all, they give the limit of the type.
        require(dtype.itemsize <= 2 or np.dtype(wide).kind == "i")
        low, high = limits(dtype)
        results[0] = site.Min(site.Max(results[0], low), high)
    return [
        site.narrowed(each, dtype) if _is_data(site, site.schema.outputs, slot) else each
        for slot, each in enumerate(results)
    ]


def _largest(site: Site, x: Tensor) -> float:
    """A bound on the magnitude of an integer, by its values or by the type it was cast from."""
    if site.is_constant(x):
        return float(np.abs(site.value(x).astype(float)).max(initial=0))
    cast = site.writer(x.name)
    sources = [site.dtype(gs.Variable(cast.input[0]))] if cast and walk.op(cast) == "Cast" else []
    # A negative number grows when it is cast to an unsigned type.
    kept = [each for each in sources if np.can_cast(each, site.dtype(x))]
    return float(max(map(abs, limits(kept[0] if kept else site.dtype(x)))))
