"""A model with inputs and profiles that are known to fit it."""

from dataclasses import dataclass
from typing import Any

from trt_bisect.errors import BisectError
from trt_bisect.graph.index import Graph
from trt_bisect.graph.types import declared
from trt_bisect.loading.generate import generate
from trt_bisect.loading.inputs import load_samples
from trt_bisect.loading.model import ModelSource, load_model
from trt_bisect.loading.profile import complete, load_profiles
from trt_bisect.tensors import Profile, Tensors


@dataclass(frozen=True)
class Case:
    graph: Graph
    samples: list[Tensors]
    profiles: list[Profile]
    """Empty for a static model."""
    notes: list[str]
    """What was assumed or converted, for the report."""


def load_case(
    model: ModelSource, inputs: Any = None, profile: Any = None, *, needs_profile: bool = True
) -> Case:
    graph = Graph(load_model(model))
    for name, value in graph.inputs.items():
        if not declared(value).element:
            raise BisectError(
                f"The input '{name}' is not a tensor. Export the model with tensor inputs."
            )
    notes: list[str] = []
    given = load_profiles(graph, profile)
    if inputs is None:
        samples = [generate(graph, each) for each in given or [{}]]
        notes.append("The inputs were generated from a fixed seed. Real ones may show more.")
    else:
        samples = load_samples(graph, inputs, notes)
    profiles = complete(graph, given, samples, notes) if needs_profile else []
    return Case(graph, samples, profiles, notes)
