"""Kernels that move along axes, as in pooling, convolution and interpolation."""

from dataclasses import dataclass

from trt_bisect.rewrites.shapes import END, joined
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import Term

_MOST_SLICES = 32


@dataclass(frozen=True)
class Window:
    """How a kernel moves along one axis."""

    axis: int
    taps: int
    stride: int
    dilation: int
    before: Term
    after: Term
    overhang: int
    """More padding at the end, with which floor mode gives the windows of ceil mode."""


def windows(site: Site, kernel: list[int]) -> list[Window]:
    """Of a pooling op or a Conv."""
    count, auto_pad, found = len(kernel), site.setting("auto_pad"), []
    pads = site.setting("pads", [0] * 2 * count)
    strides, dilations = (site.setting(name, [1] * count) for name in ("strides", "dilations"))
    for i, (taps, stride, dilation) in enumerate(zip(kernel, strides, dilations, strict=True)):
        reach, overhang = (taps - 1) * dilation, 0
        before, after = (Term(site, site.constant([pad])) for pad in pads[i::count])
        if auto_pad.startswith("SAME"):
            total = Term(site, site.constant([reach]))
            if stride > 1:
                last = Term(site, site.length(site.input(0), 2 + i)) - 1
                total -= last - last / stride * stride
                # Where it is below -1, ONNX Runtime crops, although ONNX pads by nothing.
                require((total.value[0] if total.value else reach + 1 - stride) >= -1)
                total = total.Max(0) if reach + 1 < stride else total
            half = total / 2
            before, after = (half, total - half)[:: 1 if auto_pad == "SAME_UPPER" else -1]
        elif site.setting("ceil_mode"):
            # No window may start after the operand's end.
            require(pads[count + i] <= reach)
            overhang = min(stride - 1, reach - pads[count + i])
        found.append(Window(2 + i, taps, stride, dilation, before, after, overhang))
    return found


def padded(x: Term, moves: list[Window], value: float = 0) -> Term:
    afters = (each.after + each.overhang for each in moves)
    pads = Term(x.site, joined(x.site, 0, 0, *(each.before for each in moves), 0, 0, *afters))
    return x if pads.value and not any(pads.value) else x.Pad(pads, value)


def slices(x: Term, axis: int, taps: int, stride: int = 1, dilation: int = 1) -> list[Term]:
    """What each tap of a kernel sees as it moves along an axis."""
    require(taps <= _MOST_SLICES)
    bounds = ((tap * dilation, (tap + 1 - taps) * dilation or END) for tap in range(taps))
    return [x.Slice([start], [end], [axis], [stride]) for start, end in bounds]


def on_images(site: Site, count: int) -> Tensor:
    """The node in 2-D, with a height of 1 for its first `count` operands."""
    require(site.rank(site.input(0)) == 3 and not site.has_output(1))
    fills = {"kernel_shape": 1, "strides": 1, "dilations": 1, "output_shape": 1}
    stated = site.attributes
    changed = {
        k: [v, *stated[k]] for k, v in (fills | {"output_padding": 0}).items() if k in stated
    }
    if "pads" in stated:
        changed["pads"] = [0, stated["pads"][0], 0, stated["pads"][1]]
    raised = [site.Unsqueeze(x, axes=[2]) for x in site.inputs[:count]]
    return site.Squeeze(site.again(*raised, *site.inputs[count:], **changed)[0], axes=[2])


def tap_weights(distance: Term, cubic_a: float | None) -> Term:
    """The linear kernel, or Keys' cubic one with that coefficient."""
    d = distance.Abs()
    if cubic_a is None:
        return (1 - d).Max(0)
    d = d.Min(2)
    near, far = (d * (cubic_a + 2) - (cubic_a + 3)) * d * d + 1, ((d - 5) * d + 8) * d - 4
    return (d < 1).Where(near, far * cubic_a)
