"""Choose shapes within a profile: opt, the corners, and points between."""

import itertools
import math
import operator
import random
from collections.abc import Sequence

from trt_bisect.graph import profiles
from trt_bisect.graph.dimensions import Dimensions, names_of
from trt_bisect.graph.index import Graph
from trt_bisect.graph.profiles import Place
from trt_bisect.tensors import Profile, Shape

# In the order in which they are added. The last ones are rarely multiples of anything.
_FRACTIONS = (0.5, 0.25, 0.75, 0.41, 0.125, 0.625, 0.375, 0.875, 0.09, 0.69, 0.19, 0.94, 0.31, 0.56)
_MOST_MIXED_CORNERS = 3
SHAPES_PER_PROFILE = 16


class Space:
    """The dimensions that a profile lets vary freely. A point has a size for each of them."""

    def __init__(self, graph: Graph, profile: Profile, *, ties_sums: bool = False) -> None:
        """Find the dimensions. With `ties_sums`, a sum of two others at opt and max stays so."""
        self._profile, self._dimensions = profile, Dimensions(graph)
        usual = self._dimensions.sizes_in({name: x[1] for name, x in profile.items()})
        derived = self._dimensions.derived(usual)
        groups = [x for x in _tied(graph, profile) if _name(graph, x[0]) not in derived]
        ranges = [_shared_range(profile, group) for group in groups]
        self._groups, self._sums = groups, _sums(ranges) if ties_sums else {}
        self.ranges = ranges
        """The min, opt and max of each dimension."""

    def corner(self, end: int) -> Shape:
        """The point at min, opt or max, for 0, 1 or 2."""
        return tuple(each[end] for each in self.ranges)

    def at(self, point: Shape, *, is_consistent: bool = True) -> Profile | None:
        """A profile of one shape. None if a dimension that follows from others leaves its range."""
        found = dict(self._profile)
        for number, group in enumerate(self._groups):
            size = sum(point[part] for part in self._sums.get(number, [number]))
            for place in group:
                profiles.set_bounds(found, place, (size,) * 3)
        shapes = {name: bounds[1] for name, bounds in found.items()}
        shapes = self._dimensions.consistent(shapes) if is_consistent else shapes
        is_inside = all(_admits(self._profile[name], shape) for name, shape in shapes.items())
        return {name: (x, x, x) for name, x in shapes.items()} if is_inside else None


def grid(graph: Graph, profile: Profile, most: int) -> list[Profile]:
    """Up to `most` profiles of one shape each: opt first, then from small to large."""
    space = Space(graph, profile)
    levels, usual = [_levels(*each) for each in space.ranges], space.corner(1)
    depth = max(
        (n for n in range(1, len(_FRACTIONS) + 4) if math.prod(len(x[:n]) for x in levels) <= most),
        default=1,
    )
    if depth > 3:  # Room for a full grid with points between the corners.
        points = list(itertools.product(*(each[:depth] for each in levels)))
    else:
        points = _scattered(levels, most)
    points = [usual, *sorted(set(points) - {usual}, key=lambda point: (math.prod(point), point))]
    # If none fits, the names do not mean what they seem to, and the reference must decide.
    as_named = (space.at(point, is_consistent=False) for point in points)
    return list(filter(None, map(space.at, points))) or list(filter(None, as_named))


def all_over(graph: Graph, given: Sequence[Profile]) -> list[Profile]:
    """Choose the shapes that stand for the whole of each profile."""
    return [point for each in given for point in grid(graph, each, SHAPES_PER_PROFILE)]


def few_points(space: Space) -> list[Shape]:
    """The corners, and some odd sizes between, with the most telling first."""
    low, usual, high = map(space.corner, range(3))
    above = tuple(min(least + 1, most) for least, most in zip(low, high, strict=True))
    # Each dimension gets another fraction, so that a mix-up of height and width shows.
    first, second = (
        tuple(
            odd_size(least, most, shares[n % 3]) for n, (least, _, most) in enumerate(space.ranges)
        )
        for shares in ((0.6, 0.45, 0.7), (0.2, 0.85, 0.33))
    )
    free = [number for number, each in enumerate(space.ranges) if each[0] < each[2]]
    alone = (profiles.with_size(low, n, high[n]) for n in free[:_MOST_MIXED_CORNERS])
    return list(dict.fromkeys([low, usual, above, high, first, *alone, second]))


def odd_size(low: int, high: int, share: float) -> int:
    """An odd number about that far from `low` to `high`, if there is one."""
    return min((low + round(share * (high - low))) | 1, high)


def _sums(ranges: list[Shape]) -> dict[int, list[int]]:
    """For each dimension whose range is the sum of two others', as a mask's may be, those two."""
    sums: dict[int, list[int]] = {}
    for total, bounds in enumerate(ranges):
        others = (n for n in range(len(ranges)) if n != total and any(ranges[n]))
        for first, second in itertools.combinations(others, 2):
            if bounds[1:] == tuple(map(operator.add, ranges[first], ranges[second]))[1:]:
                sums[total] = [first, second]
    return sums


def _name(graph: Graph, place: Place) -> str:
    names = names_of(graph.inputs[place[0]])
    return names[place[1]] if place[1] < len(names) else ""


def _admits(bounds: tuple[Shape, Shape, Shape], shape: Shape) -> bool:
    return all(a <= size <= b for a, size, b in zip(bounds[0], shape, bounds[2], strict=True))


def _tied(graph: Graph, profile: Profile) -> list[list[Place]]:
    """Unnamed dimensions with one axis and one range, such as a batch, are moved together."""
    tied: dict[object, list[Place]] = {}
    for group in profiles.dynamic_groups(profile, graph.inputs):
        name, axis = group[0]
        value = graph.inputs[name]
        dims = value.type.tensor_type.shape.dim
        is_free = profiles.ranged_by_value(value) or (dims and dims[axis].dim_param)
        key = group[0] if is_free else (axis, profiles.bounds_at(profile, group[0]))
        tied.setdefault(key, []).extend(group)
    return list(tied.values())


def _shared_range(profile: Profile, group: list[Place]) -> Shape:
    lows, usuals, highs = zip(*(profiles.bounds_at(profile, each) for each in group), strict=True)
    return max(lows), min(max(usuals[0], *lows), *highs), min(highs)


def _levels(low: int, usual: int, high: int) -> list[int]:
    between = (low + round(each * (high - low)) for each in _FRACTIONS)
    return list(dict.fromkeys([low, high, usual, *between]))


def _scattered(levels: list[list[int]], most: int) -> list[Shape]:
    """Corners for up to half of the points, and seeded ones for the rest."""
    rng = random.Random(0)
    points = dict.fromkeys(tuple(each[:2][end] for each in levels) for end in (0, -1))
    for share, depth in ((most // 2, 2), (most - 1, None)):
        for _ in range(8 * most):
            if len(points) < share:
                points[tuple(rng.choice(each[:depth]) for each in levels)] = None
    return list(points)
