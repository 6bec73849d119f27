"""Say the same to the parser in other words: defaults, empty operands and broadcasts."""

from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np
from onnx import AttributeProto, defs

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import REDUCTIONS, reduced_axes, shape_of
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import COMPARISONS, limits

_ARITHMETIC = ("Add", "Sub", "Mul", "Div", "Pow", "Mod", "Max", "Min", "Sum", "Mean", "PRelu")
_WINDOWS = ("Conv", "ConvTranspose", "MaxPool", "AveragePool", "LpPool")


@rewrite(words="state the defaults of {}, and count axes from the front")
def explicit_defaults(site: Site) -> Sequence[Tensor]:
    formals, stated = site.schema.attributes, site.attributes
    slots = {each.name: site.input(slot) for slot, each in enumerate(site.schema.inputs)}
    defaults = {name: site.setting(name) for name in formals} | _implied(site)
    defaults.pop("activations", None)  # The schema's default for RNN is that of two directions.
    new = {
        name: value
        for name, value in defaults.items()
        if value is not None and name not in stated and slots.get(name) is None
    }
    for name in ("axis", "axes"):
        if slots.get(name) is None or site.is_constant(slots[name]):
            axes = np.array(site.setting(name, 0))
            if (axes < 0).any():
                of = site.output() if site.op in ("Unsqueeze", "OneHot") else site.input(0)
                axes = np.where(axes < 0, axes + site.rank(of), axes)
                new[name] = axes.tolist() if name in formals else _like(site, axes, slots[name])
    require(new)
    return _restated(site, site.inputs, new)


@rewrite(words="remove the empty operands of {}")
def without_empty_operands(site: Site) -> Sequence[Tensor]:
    operands = site.inputs
    if site.op == "Concat":
        axis = site.setting("axis")
        kept = [x for x in operands if site.shape(x) != (0,) and site.shape(x)[axis] != 0]
        require(0 < len(kept) < len(operands))
        return site.again(*kept)
    is_changed = "" in (*site.node.input[-1:], *site.node.output[-1:])
    # To these two, no axes are not the same as all of them.
    for slot, formal in enumerate(() if site.op in ("Squeeze", "Pad") else site.schema.inputs):
        is_optional = formal.option == defs.OpSchema.FormalParameterOption.Optional
        if is_optional and site.input(slot) is not None and 0 in site.shape(operands[slot]):
            operands[slot], is_changed = None, True
    require(is_changed)
    return _restated(site, operands, {})


@rewrite(
    *(*_ARITHMETIC, *COMPARISONS, "And", "Or", "Xor", "Where"),
    words="bring the operands of {} to one shape with Expand",
)
def explicit_broadcast(site: Site) -> Sequence[Tensor]:
    def expanded(x: Tensor, other: Tensor) -> Tensor:
        mine, theirs = site.shape(x)[::-1], site.shape(other)[::-1]
        pairs = zip(mine, theirs, strict=False)
        if len(mine) >= len(theirs) and all(size in (1, own) for own, size in pairs):
            return x
        return site.Expand(x, shape_of(site, other))

    operands = [reduce(expanded, site.inputs, x) for x in site.inputs]
    require(any(new is not old for new, old in zip(operands, site.inputs, strict=True)))
    return site.again(*operands)


def _implied(site: Site) -> dict[str, Any]:
    """The defaults that the schema gives only in prose."""
    x, w = site.input(0), site.input(1)
    found: dict[str, Any] = {}
    if site.op in _WINDOWS:
        count = site.rank(x) - 2
        found = {"strides": [1] * count}
        if site.setting("auto_pad") == "NOTSET" and "output_shape" not in site.attributes:
            found["pads"] = [0] * 2 * count
        if w is not None:
            maps = site.size(w, 0) if site.op == "Conv" else site.size(w, 1) * site.setting("group")
            found["kernel_shape"] = [site.size(w, axis + 2) for axis in range(count)]
            found |= {"dilations": [1] * count, "B": _like(site, np.zeros(maps), w)}
    elif site.op == "Slice" and w is not None:
        steps = np.ones(site.size(w, 0))
        found = {"axes": _like(site, np.arange(len(steps)), w), "steps": _like(site, steps, w)}
    elif site.op == "Clip" and "min" not in site.schema.attributes:
        low, high = limits(site.dtype(x))
        found = {"min": _like(site, low, x), "max": _like(site, high, x)}
    elif site.op == "Pad" and w is not None and site.setting("mode") == "constant":
        found = {"constant_value": _like(site, 0, x)}
    elif site.op == "QuantizeLinear":
        found = {"y_zero_point": _zeros(site, w, site.output())}
    elif site.op == "DequantizeLinear":
        found = {"x_zero_point": _zeros(site, w, x)}
    elif site.op == "LayerNormalization":
        found = {"B": _zeros(site, w, w)}
    elif site.op == "Gemm":
        found = {"C": _like(site, [0], x)}
    elif site.op == "Trilu":
        found = {"k": np.array(0, np.int64)}
    elif site.op == "Transpose" and site.rank(x):
        found = {"perm": list(range(site.rank(x)))[::-1]}
    elif site.op == "Squeeze" and None not in site.shape(x):
        found = {"axes": [axis for axis, size in enumerate(site.shape(x)) if size == 1] or None}
    elif site.op in REDUCTIONS and w is None:
        found = {"axes": reduced_axes(site)}
    return found


def _like(site: Site, value: Any, tensor: Tensor) -> Tensor:
    return site.constant(value, site.dtype(tensor))


def _zeros(site: Site, shaped: Tensor, typed: Tensor) -> Tensor:
    sizes = [site.size(shaped, axis) for axis in range(site.rank(shaped))]
    return _like(site, np.zeros(sizes), typed)


def _restated(site: Site, operands: Sequence[Any], changed: dict[str, Any]) -> list[Tensor]:
    """Unlike `again`, it does not ask for results that the node leaves out at the end."""
    require(all(each.type != AttributeProto.GRAPH for each in site.node.attribute))
    count = max((slot + 1 for slot, name in enumerate(site.node.output) if name), default=0)
    require(count)
    return site.add_many(site.op, count, *operands, **site.attributes | changed)
