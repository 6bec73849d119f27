"""Make inputs at shapes all over a profile, since a fault may show at only some."""

from collections.abc import Sequence

import numpy as np

from trt_bisect.graph import Graph, edit
from trt_bisect.judge import Reference
from trt_bisect.loading.generate import generate
from trt_bisect.loading.shape_grid import grid
from trt_bisect.tensors import Profile, Tensors, is_float

_SHAPES_PER_PROFILE = 16


def shape_samples(
    graph: Graph, profiles: Sequence[Profile], reference: Reference, like: Tensors | None = None
) -> list[Tensors]:
    """Only at shapes that the model can take. Each profile's opt is among them, if it can.

    They have the values of `like` where the model takes those, since seeded ones may be far from
    any that it was made for.
    """
    points = [point for each in profiles for point in grid(graph, each, _SHAPES_PER_PROFILE)]
    seeded, model = [generate(graph, point) for point in points], edit.widen(graph.model)
    found: dict[int, Tensors] = {}
    alike = [_drawn_from(like, *each) for each in zip(seeded, points, strict=True)] if like else []
    for samples in (alike, seeded):
        left = {n: each for n, each in enumerate(samples) if n not in found}
        outcomes = reference.run_each(model, list(left.values()))
        found |= {n: left[n] for n, x in zip(left, outcomes, strict=True) if x.results}
    return [found[number] for number in sorted(found)]


def _drawn_from(like: Tensors, seeded: Tensors, point: Profile) -> Tensors:
    """Drawn and not tiled, or a fault that mixes up the items of a batch would not show."""
    rng, sample = np.random.default_rng(0), {}
    for name, array in seeded.items():
        if name not in point:
            sample[name] = like[name]
        elif is_float(array.dtype) and like[name].size:
            sample[name] = np.asarray(rng.choice(like[name].ravel(), array.shape))
        else:
            sample[name] = array  # Real indices may be out of range at another size.
    return sample
