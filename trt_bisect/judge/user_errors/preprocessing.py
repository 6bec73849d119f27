"""Hold a DeepStream config's preprocessing to an input that the user knows to be right.

That input was made of whole pixel values, so its own scale and offsets can often be read from it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trt_bisect.judge.user_errors import normalisations as usual
from trt_bisect.judge.user_errors.normalisations import DARKEST, OVERSHOOT, TOP
from trt_bisect.loading.deepstream import COLOURS, Preprocessing
from trt_bisect.tensors import Array, cast

# In pixel values. FP16 holds them only so closely.
_SLACK, _NARROW_SLACK = 0.02, 0.2
# With fewer distinct values, many scales would fit.
_FEWEST_VALUES = 16
# People round what they type.
_SAME_SCALE, _SAME_OFFSET, _UNEVEN = 0.01, 1.0, 0.002


class _Recipe(NamedTuple):
    scales: Array
    offsets: Array
    colour: str | None = None
    """Known only where the channels are treated differently."""


class Finding(NamedTuple):
    """Says how a config's preprocessing compares with the user's input."""

    text: str
    differs: bool = False


def _recipe(deviations: object, means: object, colour: str | None = None) -> _Recipe:
    return _Recipe(1 / np.atleast_1d(np.array(deviations)), np.atleast_1d(np.array(means)), colour)


# The statistics of ImageNet, CLIP, Caffe's VGG and Detectron, in RGB order.
_BY_COLOUR = tuple(
    _recipe(each.deviations, each.means, "RGB")
    for each in (usual.IMAGENET, usual.CLIP, usual.CAFFE, usual.DETECTRON, usual.IMAGENET_MEAN)
)
# Whole means fit many inputs, so they are tried last.
_CAFFE = _recipe(1, usual.CAFFE_ROUNDED.means, "RGB")
_PLAIN = tuple(
    _recipe(*each)
    for each in ((1, 0), (TOP, 0), (127.5, 127.5), (128, 127.5), (128, 128), (TOP, 127.5))
)


def check(config: Preprocessing, array: Array) -> Finding:
    count = 1 if config.colour == "grey" else 3
    if array.ndim < 3 or array.shape[config.channel_axis] != count:
        return _on_layout(config, array)
    if len(config.offsets) not in (0, count):
        return Finding(f"The config has {len(config.offsets)} offsets for {count} channels.", True)
    values = np.moveaxis(cast(array, np.float64), config.channel_axis, -1).reshape(-1, count)
    if not np.isfinite(values).all() or np.unique(values).size < _FEWEST_VALUES:
        return Finding("The preprocessing was not checked, because the input is not a picture.")
    own = _Recipe(np.array([config.scale]), np.array(config.offsets or [0.0]))
    slack = _NARROW_SLACK if array.itemsize == 2 else _SLACK
    by_colour, by_whole_means = (_both_orders(x) * (count == 3) for x in (_BY_COLOUR, [_CAFFE]))
    known = [*by_colour, own, *_PLAIN, *by_whole_means]
    for recipe in (*known, *_measured(values, own)):
        if _is_whole(pixels := values / recipe.scales + recipe.offsets, slack) and usual.range_used(
            pixels
        ):
            return _compared(config, own, recipe)
    return _by_range(config, own, known, values)


def _both_orders(recipes: Sequence[_Recipe]) -> list[_Recipe]:
    return [*recipes, *(_Recipe(x.scales[::-1], x.offsets[::-1], "BGR") for x in recipes)]


def _by_range(config: Preprocessing, own: _Recipe, known: list[_Recipe], values: Array) -> Finding:
    """Compare by the range of the values alone, for a picture that was resized as floats.

    A dark one uses little of any range.
    """

    def misfit(recipe: _Recipe) -> float:
        pixels = (values / recipe.scales + recipe.offsets) / TOP
        return float(max(abs(pixels.min()), abs(pixels.max() - 1)))

    best, used = (
        min(known, key=misfit),
        usual.range_used(values / own.scales + own.offsets, OVERSHOOT),
    )
    is_another = misfit(best) < OVERSHOOT and misfit(own) > 2 * OVERSHOOT
    if used > DARKEST and not is_another:
        return Finding(
            "The config's preprocessing could not be checked closely, since the input was not "
            "made of whole pixel values. It is within the config's range."
        )
    low, high = (own.scales * (end - own.offsets) for end in (0, TOP))
    text = (
        f"The config feeds values from {low.min():.4g} to {high.max():.4g}, and your input has "
        f"{values.min():.4g} to {values.max():.4g}."
    )
    if is_another:
        text += (
            f" By that range alone, these lines fit: {_lines(config, best._replace(colour=None))}"
        )
    return Finding(text, True)


def _on_layout(config: Preprocessing, array: Array) -> Finding:
    """Describe an input whose channels are not as many as the config's, or not where it says."""
    sizes = {axis: array.shape[axis] for axis in (-3, -1) if array.ndim >= 3}
    for axis in sorted(sizes, key=lambda each: each != config.channel_axis):
        if sizes[axis] in (1, 3):
            key, value = "model-color-format", 2 if sizes[axis] == 1 else 0
            if axis != config.channel_axis:
                key, value = "network-input-order", int(axis == -1)
            return Finding(
                f"The config does not feed the channels that '{config.input}' has. "
                f"This line would agree: {key}{config.separator}{value}",
                True,
            )
    return Finding(f"The preprocessing was not checked, because '{config.input}' is no picture.")


def _measured(values: Array, own: _Recipe) -> Iterator[_Recipe]:
    """Yield recipes that are read from the values themselves.

    The steps between a channel's values give its scale. Only black and white give its offset.
    """
    gaps = [np.diff(np.unique(channel)) for channel in values.T]
    if min(map(len, gaps)) >= _FEWEST_VALUES:
        spans = np.ptp(values, axis=0)
        steps = np.rint(spans / [np.median(each) for each in gaps])
        yield _Recipe(scales := spans / steps, own.offsets)
        if (steps == TOP).all():
            yield _Recipe(scales, -values.min(axis=0) / scales + 0.0)


def _is_whole(pixels: Array, slack: float) -> bool:
    """Say whether the pixels are whole numbers, and some of them are next to each other.

    Those of a scale that is too small never are.
    """
    whole = np.rint(pixels)
    steps = np.diff(np.unique(whole))
    return bool(np.abs(pixels - whole).max() <= slack and (steps == 1).sum() >= _FEWEST_VALUES / 2)


def _compared(config: Preprocessing, own: _Recipe, wanted: _Recipe) -> Finding:
    spread = float(np.ptp(wanted.scales) / wanted.scales.mean())
    faults: list[str] = []
    if abs(config.scale / wanted.scales.mean() - 1) > _SAME_SCALE + spread:
        faults.append(f"its scale is {config.scale:.6g}, not {wanted.scales.mean():.6g}")
    if np.abs(own.offsets - wanted.offsets).max() > _SAME_OFFSET:
        faults.append(f"its offsets are {_listed(own.offsets)}, not {_listed(wanted.offsets)}")
    if wanted.colour not in (None, config.colour):
        faults.append(f"its colour order is {config.colour}, not {wanted.colour}")
    parts = ["The config's preprocessing agrees with your input."]
    if faults:
        parts = [f"The config's preprocessing differs from your input's: {'; '.join(faults)}."]
    if spread > _UNEVEN:
        parts.append(
            f"Your channels' scales are {spread:.1%} apart, and nvinfer has only one. "
            "To be exact, put the normalisation into the model."
        )
    if wanted.colour is None and config.colour != "grey":
        parts.append(f"The input cannot show whether {config.colour} is the right colour order.")
    elif wanted.colour:
        parts.append(f"Your input is taken to be {wanted.colour}, by the order of its means.")
    if faults:
        parts.append(f"These lines would agree: {_lines(config, wanted)}")
    return Finding(" ".join(parts), bool(faults))


def _lines(config: Preprocessing, recipe: _Recipe) -> str:
    offsets = np.broadcast_to(recipe.offsets, 1 if config.colour == "grey" else 3)
    lines = {"net-scale-factor": f"{recipe.scales.mean():.9g}", "offsets": _listed(offsets)}
    if recipe.colour:
        lines["model-color-format"] = str(COLOURS.index(recipe.colour))
    return " and ".join(f"{key}{config.separator}{value}" for key, value in lines.items())


def _listed(numbers: Sequence[float] | Array) -> str:
    return ";".join(f"{round(each, 3) + 0.0:g}" for each in numbers)
