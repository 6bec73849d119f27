"""Choose shapes within a profile: opt, the corners, and points between."""

import itertools
import math
import random

from trt_bisect.graph import profiles
from trt_bisect.graph.dimensions import Dimensions, names_of
from trt_bisect.graph.index import Graph
from trt_bisect.graph.profiles import Place
from trt_bisect.tensors import Profile, Shape

# In the order in which they are added. The last ones are rarely multiples of anything.
_FRACTIONS = (0.5, 0.25, 0.75, 0.41, 0.125, 0.625, 0.375, 0.875, 0.09, 0.69, 0.19, 0.94, 0.31, 0.56)


def grid(graph: Graph, profile: Profile, most: int) -> list[Profile]:
    """Up to `most` profiles of one shape each: opt first, then from small to large."""
    dimensions = Dimensions(graph)
    derived = dimensions.derived(dimensions.sizes_in({n: x[1] for n, x in profile.items()}))
    groups = [x for x in _tied(graph, profile) if _name(graph, x[0]) not in derived]
    ranges = [_shared_range(profile, group) for group in groups]
    levels = [_levels(*each) for each in ranges]
    usual = tuple(each[1] for each in ranges)
    depth = max(
        (n for n in range(1, len(_FRACTIONS) + 4) if math.prod(len(x[:n]) for x in levels) <= most),
        default=1,
    )
    if depth > 3:  # Room for a full grid with points between the corners.
        points = list(itertools.product(*(each[:depth] for each in levels)))
    else:
        points = _scattered(levels, most)
    others = sorted(set(points) - {usual}, key=lambda point: (math.prod(point), point))
    found = [_at(profile, groups, point) for point in (usual, *others)]
    if not derived:
        return found
    whole = (dimensions.consistent({name: x[1] for name, x in each.items()}) for each in found)
    inside = [each for each in whole if all(_admits(profile[n], x) for n, x in each.items())]
    # If none fits, the names do not mean what they seem to, and the reference must decide.
    return [{name: (x, x, x) for name, x in each.items()} for each in inside] or found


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


def _at(profile: Profile, groups: list[list[Place]], sizes: Shape) -> Profile:
    point = dict(profile)
    for group, size in zip(groups, sizes, strict=True):
        for place in group:
            profiles.set_bounds(point, place, (size,) * 3)
    return point
