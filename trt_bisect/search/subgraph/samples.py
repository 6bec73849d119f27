"""Make inputs at shapes all over a profile, since a fault may show at only some."""

from collections.abc import Sequence

from trt_bisect.graph import Graph, edit
from trt_bisect.judge import Reference
from trt_bisect.loading.generate import generate
from trt_bisect.loading.shape_grid import grid
from trt_bisect.tensors import Profile, Tensors

_SHAPES_PER_PROFILE = 16


def shape_samples(graph: Graph, profiles: Sequence[Profile], reference: Reference) -> list[Tensors]:
    """Only at shapes that the model can take. Each profile's opt is among them, if it can."""
    points = [point for each in profiles for point in grid(graph, each, _SHAPES_PER_PROFILE)]
    samples = [generate(graph, point) for point in points]
    outcomes = reference.run_each(edit.widen(graph.model), samples)
    return [sample for sample, outcome in zip(samples, outcomes, strict=True) if outcome.results]
