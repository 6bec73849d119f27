"""Spell normalisations in other ops, with their statistics in FP32 at least."""

from collections.abc import Callable, Sequence

import numpy as np

from trt_bisect.rewrites.rewrite import rewrite
from trt_bisect.rewrites.shapes import (
    by_channel,
    joined,
    lengths,
    positions,
    product,
    reshaped,
    shape_of,
)
from trt_bisect.rewrites.site import Site, Tensor, require
from trt_bisect.rewrites.terms import Term, wide
from trt_bisect.rewrites.windows import slices

_SPELL = "spell {} out in reductions and arithmetic, in FP32 at least"


@rewrite("LayerNormalization", words=_SPELL)
def layer_norm_spelled_out(site: Site) -> Sequence[Tensor | None]:
    y, *statistics = _standardised(
        wide(site, site.input(0)), _axes_from(site, site.setting("axis"))
    )
    mean, deviation = statistics
    require(site.setting("stash_type") == 1 or len(site.node.output) == 1)
    return [
        _affine(y, lambda weight: weight),
        mean.to(np.float32).tensor if site.has_output(1) else None,
        (1 / deviation).to(np.float32).tensor if site.has_output(2) else None,
    ]


@rewrite("RMSNormalization", words=_SPELL)
def rms_norm_spelled_out(site: Site) -> Tensor:
    x, scale = (wide(site, each) for each in site.inputs)
    power = (x * x).ReduceMean(axes=_axes_from(site, site.setting("axis")))
    y = x / (power + site.setting("epsilon")).Sqrt()
    return (y.to(site.dtype(scale.tensor)) * scale).like(site.input(1))


@rewrite("InstanceNormalization", words=_SPELL)
def instance_norm_spelled_out(site: Site) -> Tensor:
    return _affine(_standardised(wide(site, site.input(0)), _axes_from(site, 2))[0], by_channel)


@rewrite("GroupNormalization", words=_SPELL)
def group_norm_spelled_out(site: Site) -> Tensor:
    return _in_groups(site, lambda groups: _standardised(groups, [2])[0])


@rewrite("GroupNormalization", words="write {} as InstanceNormalization between Reshapes")
def group_norm_as_instance_norm(site: Site) -> Tensor:
    def normalised(groups: Term) -> Term:
        ones = np.ones(site.setting("num_groups"), site.dtype(groups.tensor))
        return groups.InstanceNormalization(ones, 0 * ones, epsilon=site.setting("epsilon"))

    return _in_groups(site, normalised)


@rewrite("BatchNormalization", words="write {} as Sub, Mul and Add, in FP32 at least")
def batch_norm_spelled_out(site: Site) -> Tensor:
    require(len(site.node.output) == 1 and not site.setting("training_mode"))
    require(site.setting("spatial", 1))
    x = wide(site, site.input(0))
    scale, bias, mean, variance = (
        by_channel(Term(site, each).to(site.dtype(x.tensor))) for each in site.inputs[1:]
    )
    factor = scale / (variance + site.setting("epsilon")).Sqrt()
    return ((x - mean) * factor + bias).like(site.input(0))


@rewrite("BatchNormalization", words="compute the batch's statistics for {} with ReduceMean")
def batch_norm_in_training(site: Site) -> Sequence[Tensor]:
    require(site.setting("training_mode"))
    x = wide(site, site.input(0))
    scale, bias, *running = (Term(site, each).to(site.dtype(x.tensor)) for each in site.inputs[1:])
    axes, kept = [0, *range(2, site.rank(x.tensor))], site.setting("momentum")
    mean = x.ReduceMean(axes=axes, keepdims=0)
    centred = x - by_channel(mean)
    variance = (centred * centred).ReduceMean(axes=axes, keepdims=0)
    factor = scale / (variance + site.setting("epsilon")).Sqrt()
    y = centred * by_channel(factor) + by_channel(bias)
    pairs = zip(running, (mean, variance), strict=True)
    updated = ((old * kept + new * (1 - kept)).like(site.input(3)) for old, new in pairs)
    return [y.like(site.input(0)), *updated]


@rewrite("MeanVarianceNormalization", words=_SPELL)
def mean_variance_norm_spelled_out(site: Site) -> Tensor:
    x, axes = wide(site, site.input(0)), site.setting("axes")
    centred = x - x.ReduceMean(axes=axes)
    return (centred / ((centred * centred).ReduceMean(axes=axes).Sqrt() + 1e-9)).like(site.input(0))


@rewrite("LpNormalization", words=_SPELL)
def lp_norm_spelled_out(site: Site) -> Tensor:
    x, power = wide(site, site.input(0)), site.setting("p")
    require(power in (1, 2))
    norm = (x.Abs() if power == 1 else x * x).ReduceSum(axes=[site.setting("axis")], keepdims=1)
    norm = norm if power == 1 else norm.Sqrt()
    return (x / norm.Equal(0).Where(1, norm)).like(site.input(0))


@rewrite("LRN", words="spell {} out in Slices and arithmetic, in FP32 at least")
def lrn_spelled_out(site: Site) -> Tensor:
    x, size, rank = wide(site, site.input(0)), site.setting("size"), site.rank(site.input(0))
    pads = [0] * 2 * rank
    pads[1], pads[rank + 1] = (size - 1) // 2, size // 2
    first, *others = slices((x * x).Pad(pads), 1, size)
    base = sum(others, first) * (site.setting("alpha") / size) + site.setting("bias")
    return (x / base.Pow(site.setting("beta"))).like(site.input(0))


@rewrite("Softmax", "LogSoftmax", words=_SPELL)
def softmax_spelled_out(site: Site) -> Tensor:
    x, axis = wide(site, site.input(0)), site.setting("axis")
    axes = [axis] if site.opset >= 13 else _axes_from(site, axis)
    shifted = x - x.ReduceMax(axes=axes)
    powers = shifted.Exp()
    total = powers.ReduceSum(axes=axes, keepdims=1)
    return (powers / total if site.op == "Softmax" else shifted - total.Log()).like(site.input(0))


@rewrite("Softmax", words="write {} as Exp of LogSoftmax")
def softmax_from_log(site: Site) -> Tensor:
    return wide(site, site.input(0)).LogSoftmax(**site.attributes).Exp().like(site.input(0))


def _axes_from(site: Site, first: int) -> list[int]:
    axes = list(range(site.rank(site.input(0))))[first:]
    require(axes)
    return axes


def _standardised(x: Term, axes: list[int]) -> tuple[Term, Term, Term]:
    """With the mean and the deviation. It centres first, since E[x²] - E[x]² cancels."""
    mean = x.ReduceMean(axes=axes)
    centred = x - mean
    deviation = ((centred * centred).ReduceMean(axes=axes) + x.site.setting("epsilon")).Sqrt()
    return centred / deviation, mean, deviation


def _affine(y: Term, placed: Callable[[Term], Term]) -> Tensor:
    site = y.site
    y *= placed(wide(site, site.input(1)))
    y = y if site.input(2) is None else y + placed(wide(site, site.input(2)))
    return y.like(site.input(0))


def _in_groups(site: Site, normalised: Callable[[Term], Term]) -> Tensor:
    x, count = wide(site, site.input(0)).tensor, site.setting("num_groups")
    batch, channels, *others = lengths(site, x)
    members = Term(site, channels) / count
    groups = reshaped(site, x, joined(site, batch, count, product(site, [members, *others])))
    y = Term(site, reshaped(site, normalised(Term(site, groups)).tensor, shape_of(site, x)))
    if site.opset >= 21:
        return _affine(y, by_channel)
    # Before that, the scale and the bias have an element for each group.
    owners = Term(site, positions(site, channels)) / members
    return _affine(y, lambda weight: by_channel(weight.Gather(owners)))
