"""Hold a DeepStream config's preprocessing to an input that the user knows to be right.

That input was made of whole pixel values, so its own scale and offsets can often be read from it.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from trt_bisect.loading.deepstream import COLOURS, Preprocessing
from trt_bisect.tensors import Array, cast

_TOP = 255
# In pixel values. FP16 holds them only so closely.
_SLACK, _NARROW_SLACK = 0.02, 0.2
# With fewer distinct values, many scales would fit.
_FEWEST_VALUES = 16
_SAME_SCALE, _SAME_OFFSET = 0.002, 0.3
_USED_ENOUGH = 0.25


class _Recipe(NamedTuple):
    scales: Array
    offsets: Array
    colour: str | None = None
    """Known only where the channels are treated differently."""


class Finding(NamedTuple):
    text: str
    differs: bool = False


def _recipe(deviations: object, means: object, colour: str | None = None) -> _Recipe:
    return _Recipe(1 / np.atleast_1d(np.array(deviations)), np.atleast_1d(np.array(means)), colour)


# The statistics of ImageNet, CLIP, Caffe's VGG and Detectron, in RGB order.
_BY_COLOUR = (
    _recipe((58.395, 57.12, 57.375), (123.675, 116.28, 103.53), "RGB"),
    _recipe((68.5005, 66.6322, 70.3232), (122.7709, 116.746, 104.0937), "RGB"),
    _recipe(1, (123.68, 116.779, 103.939), "RGB"),
    _recipe(1, (123.675, 116.28, 103.53), "RGB"),
    _recipe(_TOP, (123.675, 116.28, 103.53), "RGB"),
)
_PLAIN = tuple(
    _recipe(*each)
    for each in ((1, 0), (_TOP, 0), (127.5, 127.5), (128, 127.5), (128, 128), (_TOP, 127.5))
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
    by_colour = [*_BY_COLOUR, *(_Recipe(s[::-1], m[::-1], "BGR") for s, m, _ in _BY_COLOUR)]
    known = [*(by_colour if count == 3 else ()), own, *_PLAIN]
    for recipe in (*known, *_measured(values)):
        if _is_whole(pixels := values / recipe.scales + recipe.offsets, slack) and _used(pixels):
            return _compared(config, own, recipe)
    # It may have been resized as floats, which leaves only its range to go by.
    used = [_used(values / each.scales + each.offsets) for each in known]
    if _used(values / own.scales + own.offsets) >= _USED_ENOUGH:
        return Finding(
            "The input is within the range of the config's preprocessing. No more can be told, "
            "since it was not made of whole pixel values."
        )
    low, high = (own.scales * (end - own.offsets) for end in (0, _TOP))
    text = (
        f"The config feeds values from {low.min():.4g} to {high.max():.4g}, and your input has "
        f"{values.min():.4g} to {values.max():.4g}."
    )
    if max(used) >= _USED_ENOUGH:
        text += f" By that range alone, these lines fit: {_lines(config, known[np.argmax(used)])}"
    return Finding(text, True)


def _on_layout(config: Preprocessing, array: Array) -> Finding:
    """Its channels are not as many as the config's, or not where it puts them."""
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


def _measured(values: Array) -> Iterator[_Recipe]:
    """If every channel runs from black to white."""
    scales = np.ptp(values, axis=0) / _TOP
    if scales.all():
        yield _Recipe(scales, -values.min(axis=0) / scales + 0.0)


def _is_whole(pixels: Array, slack: float) -> bool:
    """And next to each other somewhere, which those of a scale that is too small never are."""
    whole = np.rint(pixels)
    steps = np.diff(np.unique(whole))
    return bool(np.abs(pixels - whole).max() <= slack and (steps == 1).sum() >= _FEWEST_VALUES / 2)


def _used(pixels: Array) -> float:
    """The share of the range that they take, or 0 if they leave it."""
    return float(np.ptp(pixels)) / _TOP if -0.5 <= pixels.min() <= pixels.max() <= _TOP + 0.5 else 0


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
    if spread > _SAME_SCALE:
        parts.append(
            f"Your channels' scales are {spread:.1%} apart, and nvinfer has only one. "
            "To be exact, put the normalisation into the model."
        )
    if wanted.colour is None and config.colour != "grey":
        parts.append(f"The input cannot show whether {config.colour} is the right colour order.")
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
