"""Each layer's error on a logarithmic scale. Its size does not grow with the model's."""

import heapq
import math
from collections.abc import Sequence
from dataclasses import dataclass

from trt_bisect.report.layers import Layer

LEFT, RIGHT, TOP, BOTTOM = 56.0, 800.0, 26.0, 226.0
MOST_COLUMNS = 240
_MOST_ROWS = 12
_MOST_TICKS = 6
_MOST_DECADES = 18
# 0 and inf have no place on the scale, so each has a row of its own this far beyond it.
_GAP = 20.0


@dataclass(frozen=True)
class Column:
    """Stands for one layer, or for the most telling of several neighbours."""

    layer: Layer
    x: float
    own: float | None
    allowance: float | None
    inherited: float


@dataclass(frozen=True)
class Chart:
    columns: Sequence[Column]
    column_width: float
    ticks: Sequence[tuple[float, str]]
    rows: Sequence[Layer]
    """All the layers of a short model, in running order. Else the most telling, worst first."""
    count: int
    box: tuple[float, float, float, float] = (LEFT, RIGHT, TOP, BOTTOM)


class Scale:
    def __init__(self, values: Sequence[float]) -> None:
        powers = [math.log10(value) for value in values if 0 < value < math.inf] or [-7.0]
        self._high = math.floor(max(powers)) + 1
        self._low = max(math.floor(min(powers)), self._high - _MOST_DECADES)
        self._has_inf = math.inf in values

    def __call__(self, value: float) -> float:
        if not 0 < value < math.inf:
            return TOP if value else BOTTOM
        share = max(math.log10(value) - self._low, 0) / (self._high - self._low)
        start, end = BOTTOM - _GAP, TOP + _GAP * self._has_inf
        return start + (end - start) * share

    def ticks(self) -> list[tuple[float, str]]:
        step = math.ceil((self._high - self._low) / _MOST_TICKS)
        powers = range(min(self._high, 308), self._low - 1, -step)
        marks = [(self(10.0**power), f"1e{power}" if power else "1") for power in powers]
        return [*marks, (BOTTOM, "0"), *[(TOP, "inf")] * self._has_inf]


def chart(layers: Sequence[Layer]) -> Chart | None:
    """None unless some layer was judged by itself."""
    if all(layer.own_error is None for layer in layers):
        return None
    count = min(len(layers), MOST_COLUMNS)
    groups = [
        layers[len(layers) * n // count : len(layers) * (n + 1) // count] for n in range(count)
    ]
    chosen = [max(group, key=interest) for group in groups]
    inherited = [max(layer.inherited_error or 0.0 for layer in group) for group in groups]
    scale = Scale([*inherited, *(x or 0.0 for y in chosen for x in (y.own_error, y.allowance))])
    width = (RIGHT - LEFT) / count
    columns = [
        Column(
            layer,
            LEFT + width * (n + 0.5),
            None if layer.own_error is None else scale(layer.own_error),
            None if layer.allowance is None else scale(layer.allowance),
            scale(inherited[n]),
        )
        for n, layer in enumerate(chosen)
    ]
    rows = layers
    if len(layers) > _MOST_ROWS:
        rows = heapq.nlargest(_MOST_ROWS, (x for x in layers if any(interest(x))), key=interest)
    return Chart(columns, width, scale.ticks(), rows, len(layers))


def interest(layer: Layer) -> tuple[bool, bool, float, float]:
    own = layer.own_error or 0.0
    return layer.is_culprit, layer.is_suspect, own / (layer.allowance or math.inf), own
