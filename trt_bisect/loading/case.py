"""A model with inputs and profiles that are known to fit it."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple, ParamSpec

import numpy as np

from trt_bisect.errors import BisectError
from trt_bisect.graph.index import Graph
from trt_bisect.graph.profiles import ranged_by_value
from trt_bisect.graph.types import declared
from trt_bisect.loading.files import recording
from trt_bisect.loading.generate import generate
from trt_bisect.loading.inputs import load_samples
from trt_bisect.loading.limits import check_inner_tensors
from trt_bisect.loading.model import ModelSource, load_model
from trt_bisect.loading.original import load_original
from trt_bisect.loading.profile import complete, load_profiles, share_named_dims
from trt_bisect.loading.samples import Recipe
from trt_bisect.loading.shape_grid import grid
from trt_bisect.loading.stored import Stored, joined
from trt_bisect.tensors import Profile, Shape, Tensors

_SHAPES_SWEPT = 49
_NO_SHAPES = "shapes is not a list of dicts. Give [{'input': (1, 3, 8, 8)}, ...]."
_Arguments = ParamSpec("_Arguments")


class Made(NamedTuple):
    """A sample that we have made, with what the reference makes of it."""

    sample: Tensors
    expected: Tensors | None
    """None if the reference refuses the sample."""
    refusal: str = ""
    is_lifelike: bool = True
    """False if its values are unlike the user's, so that only a defect counts, and no overflow."""
    is_twin: bool = False
    """Whether it is only the first sample with other values, to find state between calls."""


@dataclass(frozen=True)
class Case:
    graph: Graph
    samples: Sequence[Tensors]
    """A list, if they are generated. A validation set gives new arrays each time."""
    profiles: list[Profile]
    """Empty for a static model."""
    notes: list[str]
    """What was assumed or converted, for the report."""
    is_generated: bool = False
    original: Graph | None = None
    """The model that this one was converted or quantised from."""
    unrounded: Sequence[Tensors] = ()
    """For that model, each sample's narrow inputs as the user gave them."""
    shapes: Sequence[Profile] | None = ()
    """The further shapes to test, each as a profile of one shape. None: choose some."""
    has_given_profile: bool = False
    """False if the profile only spans the samples."""
    made_up: list[Made] = field(default_factory=list)
    """Samples at other shapes, or for other branches, that were made from the user's own."""
    files: frozenset[Path] = frozenset()
    """Those that it was read from."""

    @property
    def is_only_as_given(self) -> bool:
        """Whether no other shape, and no other branch, is to be tested."""
        return self.shapes is not None and not self.shapes

    @property
    def made_up_samples(self) -> list[Tensors]:
        """Give those that were made for another shape or branch."""
        return [each.sample for each in self.made_up if not each.is_twin]

    @property
    def every_sample(self) -> Sequence[Tensors]:
        return joined(self.samples, [each.sample for each in self.made_up])


def _with_files(load: Callable[_Arguments, Case]) -> Callable[_Arguments, Case]:
    """Make a loader note in its case which files it has read."""

    @functools.wraps(load)
    def recorded(*arguments: _Arguments.args, **options: _Arguments.kwargs) -> Case:
        with recording() as files:
            return replace(load(*arguments, **options), files=frozenset(files))

    return recorded


@_with_files
def load_case(
    model: ModelSource | Graph,
    inputs: Any = None,
    profile: Any = None,
    *,
    needs_profile: bool = True,
    original: ModelSource | None = None,
    shapes: Any = (),
) -> Case:
    graph = model if isinstance(model, Graph) else _load_graph(model)
    notes: list[str] = []
    given = load_profiles(graph, profile)
    source = None if original is None else load_original(original, graph)
    unrounded = None if source is None else Stored()
    samples: Sequence[Tensors]
    if inputs is None:
        samples = [generate(graph, each) for each in given or [{}]]
        notes.append("The inputs were generated from a fixed seed. Real ones may show more.")
        if not given and any(declared(value).size is None for value in graph.inputs.values()):
            notes.append("Each dynamic dimension was set to 1. Give real inputs or a profile.")
    elif isinstance(inputs, Recipe):
        samples = _follow(graph, inputs, given, notes)
    else:
        samples = load_samples(
            graph, inputs, _usual_shapes(graph, given[0] if given else {}), notes, unrounded
        )
    given = load_profiles(graph, profile, () if inputs is None else samples, notes)
    points = None if shapes is None else _load_points(graph, shapes, samples[:1])
    # Where no profile says otherwise, the engine is to take the shapes that are asked for too.
    spanned = joined(samples, [blank_sample(graph, point, samples[0]) for point in points or ()])
    profiles = complete(graph, given, spanned, notes) if needs_profile else []
    check_inner_tensors(graph.model, samples)
    notes = list(dict.fromkeys(notes))
    return Case(
        graph,
        samples,
        profiles,
        notes,
        inputs is None,
        source,
        unrounded or (),
        points,
        bool(given),
    )


@_with_files
def load_sweep(model: ModelSource, profile: Any, shapes: Any) -> Case:
    """A generated sample for each shape."""
    graph = _load_graph(model)
    notes: list[str] = []
    given = load_profiles(graph, profile, notes=notes)
    dynamic = [name for name, value in graph.inputs.items() if declared(value).size is None]
    if shapes is not None:
        if not (points := _load_points(graph, shapes)):
            raise BisectError(_NO_SHAPES)
    elif dynamic and not given:
        raise BisectError(f"The input '{dynamic[0]}' is dynamic. Give a profile to sweep over.")
    else:
        shared = (share_named_dims(graph, each) for each in given)
        points = [point for each in shared for point in grid(graph, each, _SHAPES_SWEPT)] or [{}]
    samples = [generate(graph, point) for point in points]
    check_inner_tensors(graph.model, samples)
    return Case(graph, samples, complete(graph, given, samples, []), notes, is_generated=True)


def _load_points(graph: Graph, shapes: Any, like: Sequence[Tensors] = ()) -> list[Profile]:
    """Read `shapes` as profiles of one shape. An unnamed dimension is as in `like`, or 1."""
    is_list = isinstance(shapes, list | tuple) and all(isinstance(x, Mapping) for x in shapes)
    if not is_list:
        raise BisectError(_NO_SHAPES)
    return [share_named_dims(graph, _exactly(graph, each, like)) for each in shapes]


def blank_sample(graph: Graph, point: Profile, like: Tensors) -> Tensors:
    """A sample at that point which takes no memory. Other inputs are as in `like`."""
    blank = dict(like)
    for name, (_, numbers, _) in point.items():
        if ranged_by_value(graph.inputs[name]):
            blank[name] = np.reshape(numbers, like[name].shape).astype(like[name].dtype)
        else:
            blank[name] = np.broadcast_to(np.zeros((), like[name].dtype), numbers)
    return blank


def _exactly(graph: Graph, shapes: Mapping[str, Shape], like: Sequence[Tensors] = ()) -> Profile:
    exact = {name: (size_or_shape,) * 3 for name, size_or_shape in shapes.items()}
    return next(iter(load_profiles(graph, exact, like)), {})


def _usual_shapes(graph: Graph, profile: Profile) -> dict[str, Shape]:
    shared = share_named_dims(graph, profile).items()
    return {name: bounds[1] for name, bounds in shared if not ranged_by_value(graph.inputs[name])}


def _follow(
    graph: Graph, recipe: Recipe, given: list[Profile], notes: list[str]
) -> Sequence[Tensors]:
    at = (given[0] if given else {}) | share_named_dims(graph, _exactly(graph, recipe.shapes))
    values: dict[str, Any] = dict(recipe.files)
    if lacking := [name for name in graph.inputs if name not in values]:
        values = generate(graph, at) | values
        notes.append(f"The inputs {lacking} were generated from a fixed seed.")
    return load_samples(graph, values, _usual_shapes(graph, at), notes)


def _load_graph(model: ModelSource) -> Graph:
    graph = Graph(load_model(model))
    for name, value in graph.inputs.items():
        if not declared(value).element:
            raise BisectError(
                f"The input '{name}' is not a tensor. Export the model with tensor inputs."
            )
    return graph
