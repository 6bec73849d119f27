"""The error along the model, before and after a repair. Its size does not grow with the model's."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from trt_bisect.report.page.chart import BOTTOM, LEFT, MOST_COLUMNS, RIGHT, TOP, Scale
from trt_bisect.search.result import Result


class Point(NamedTuple):
    """Stands for one node, or for the worst of several neighbours."""

    x: float
    before: float
    after: float | None
    kept_wide: Sequence[str]


@dataclass(frozen=True)
class Curves:
    points: Sequence[Point]
    ticks: Sequence[tuple[float, str]]
    count: int
    is_repaired: bool
    box: tuple[float, float, float, float] = (LEFT, RIGHT, TOP, BOTTOM)


def curves(result: Result) -> Curves | None:
    fix, along = result.fix, dict[str, tuple[float, float | None]]()
    if fix and fix.repair:
        along = dict(fix.repair.along)
    if not along and result.accuracy:
        along = {name: (error, None) for name, error in result.accuracy.along.items()}
    if not along:
        return None
    names, wide = list(along), set(fix.nodes if fix else ())
    count = min(len(names), MOST_COLUMNS)
    groups = [names[len(names) * n // count : len(names) * (n + 1) // count] for n in range(count)]
    scale = Scale([error for pair in along.values() for error in pair if error is not None])
    points = []
    for number, group in enumerate(groups):
        after = [error for name in group if (error := along[name][1]) is not None]
        before = scale(max(along[name][0] for name in group))
        x, kept = LEFT + (RIGHT - LEFT) * (number + 0.5) / count, [n for n in group if n in wide]
        points.append(Point(x, before, scale(max(after)) if after else None, kept))
    return Curves(points, scale.ticks(), len(names), any(x.after is not None for x in points))
