"""Make inputs at shapes all over a profile, since a fault may show at only some."""

from collections.abc import Sequence

import numpy as np

from trt_bisect.graph import Graph, edit
from trt_bisect.judge import Reference
from trt_bisect.loading.case import Made
from trt_bisect.loading.generate import generate
from trt_bisect.loading.shape_grid import all_over
from trt_bisect.tensors import Array, Profile, Shape, Tensors, cast, is_float


def shape_samples(
    graph: Graph, profiles: Sequence[Profile], reference: Reference, like: Tensors | None = None
) -> list[Tensors]:
    """Make samples all over the profiles, at those shapes that the model can take.

    They have the values of `like` where the model takes those, since seeded ones may be far from
    any that it was made for.
    """
    points = all_over(graph, profiles)
    return [each.sample for each in samples_at(graph, points, reference, like) if each.expected]


def samples_at(
    graph: Graph, points: Sequence[Profile], reference: Reference, like: Tensors | None = None
) -> list[Made]:
    """Make a sample at each point, and run it on the reference. See `shape_samples` for `like`."""
    seeded, model = [generate(graph, point) for point in points], edit.widen(graph.model)
    found: dict[int, Made] = {}
    alike = [_made_from(like, *each) for each in zip(seeded, points, strict=True)] if like else []
    for samples in (alike, seeded):
        left = {n: x for n, x in enumerate(samples) if n not in found or not found[n].expected}
        for number, outcome in zip(
            left, reference.run_each(model, list(left.values())), strict=True
        ):
            refusal = outcome.failure.message if outcome.failure else ""
            found[number] = Made(left[number], outcome.first, refusal)
    return [found[number] for number in range(len(points))]


def _made_from(like: Tensors, seeded: Tensors, point: Profile) -> Tensors:
    """Carry the user's values to other shapes.

    Masks, positions and indices stay seeded, since those fit the new shapes better.
    """
    rng, sample = np.random.default_rng(0), {}
    for name, array in seeded.items():
        own = like[name]
        is_by_value = name in point and point[name][1] != array.shape
        if name not in point or (own.shape == array.shape and not is_by_value):
            sample[name] = own
        elif is_by_value or not own.size or not array.size or own.dtype == bool:
            sample[name] = array
        elif (
            own.dtype.kind not in "iu"
            or own.itemsize == 1
            or (_is_data(own) and not _is_data(array, 1))
        ):
            sample[name] = _resized(own, array.shape, rng)
        else:
            sample[name] = array
    return sample


def _resized(array: Array, shape: Shape, rng: np.random.Generator) -> Array:
    """Crop or repeat it. The repeats are varied, or a fault that mixes them up would not show."""
    places = (np.arange(size) % own for size, own in zip(shape, array.shape, strict=True))
    result = array[np.ix_(*places)]
    if not _is_data(array):
        return result
    if is_float(array.dtype) and (array != np.rint(array)).any():
        varied = cast(result * (1 - 0.75 * rng.random(shape, np.float32)), array.dtype)
    else:
        varied = rng.choice(array.ravel(), shape)
    own = tuple(slice(size) for size in array.shape)
    varied[own] = result[own]
    return np.asarray(varied)


def _is_data(array: Array, fewest: int = 2) -> bool:
    """Say whether an array has more than so many different values. A mask has two."""
    return len(np.unique(array.ravel()[:: array.size // 4096 | 1])) > fewest
