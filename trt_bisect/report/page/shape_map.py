"""Arrange a sweep's points in a grid, by the dimensions that vary."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from trt_bisect.report.points import Point
from trt_bisect.tensors import Shape


@dataclass(frozen=True)
class ShapeMap:
    across: str
    down: str
    """Every other dimension that varies. Empty if there is none."""
    columns: Sequence[int]
    rows: Sequence[Shape]
    cells: Mapping[tuple[Shape, int], Point]


def shape_map(points: Sequence[Point]) -> ShapeMap | None:
    """None if no dimension varies. Dimensions that always go together count as one.

    Of points with the same shapes, the last is shown.
    """
    varying: dict[Shape, str] = {}
    for name in points[0].shapes:
        shapes = (point.shapes[name] for point in points)
        for axis, sizes in enumerate(zip(*shapes, strict=False)):
            if len(set(sizes)) > 1:
                varying.setdefault(sizes, f"{name}[{axis}]")
    if not varying:
        return None
    *others, last = varying
    cells = {(tuple(sizes[n] for sizes in others), last[n]): x for n, x in enumerate(points)}
    down = ", ".join(varying[sizes] for sizes in others)
    rows = sorted({row for row, _ in cells})
    return ShapeMap(varying[last], down, sorted(set(last)), rows, cells)
