"""Check the user's optimisation profiles, and complete them from the inputs."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

from onnx import ValueInfoProto

from trt_bisect.errors import BisectError
from trt_bisect.graph import profiles as ranges
from trt_bisect.graph.index import Graph
from trt_bisect.graph.types import declared
from trt_bisect.loading.inputs import require_known
from trt_bisect.loading.limits import check_elements
from trt_bisect.tensors import Profile, Shape, Tensors, format_shape

_FORM = "Give {'input': (min_shape, opt_shape, max_shape)}, or a list of such dicts."


def load_profiles(graph: Graph, source: Any) -> list[Profile]:
    if source is None:
        return []
    given = source if isinstance(source, list | tuple) else [source]
    profiles = []
    for each in given:
        if not isinstance(each, Mapping):
            raise BisectError(f"The profile is a {type(each).__name__}. {_FORM}")
        profile = {}
        for name, entry in each.items():
            require_known(name, graph.inputs, "input")
            bounds = _bounds(name, entry)
            if _matters(graph.inputs[name], bounds):
                profile[name] = bounds
        for name, (_, _, high) in share_named_dims(graph, profile).items():
            if not ranges.ranged_by_value(graph.inputs[name]):
                check_elements(f"At the profile's max, '{name}'", high)
        profiles.append(profile)
    return [profile for profile in profiles if profile]


def share_named_dims(graph: Graph, profile: Profile) -> Profile:
    """Add entries for inputs whose dynamic dimensions are all named as ones in the profile."""
    named = {
        dim.dim_param: sizes
        for name, bounds in profile.items()
        for dim, sizes in zip(
            graph.inputs[name].type.tensor_type.shape.dim, zip(*bounds, strict=True), strict=False
        )
        if dim.dim_param
    }
    shared = dict(profile)
    for name, value in graph.inputs.items():
        kind = declared(value)
        if name in profile or kind.size is not None or kind.dims is None:
            continue
        sizes = [
            named.get(dim.dim_param) if size is None else (size,) * 3
            for dim, size in zip(value.type.tensor_type.shape.dim, kind.dims, strict=True)
        ]
        if all(sizes):
            low, usual, high = zip(*filter(None, sizes), strict=True)
            shared[name] = (low, usual, high)
    return shared


def complete(
    graph: Graph, given: Sequence[Profile], samples: Sequence[Tensors], notes: list[str]
) -> list[Profile]:
    """Profiles with an entry for every dynamic input, which between them admit every sample."""
    profiles = [share_named_dims(graph, profile) for profile in given] or [{}]
    assumed = []
    for name, value in graph.inputs.items():
        lacking = [profile for profile in profiles if name not in profile]
        if lacking and declared(value).size is None:
            low, _, high = bounds = _spanning(name, [sample[name].shape for sample in samples])
            for profile in lacking:
                profile[name] = bounds
            span = " to ".join(dict.fromkeys(map(format_shape, (low, high))))
            assumed.append(f"'{name}' as {span}")
    if assumed:
        notes.append(
            f"With no profile given, the engine takes only {', '.join(assumed)}. "
            "Some faults show only with the profile that you deploy."
        )
    for sample in samples:
        if ranges.first_admitting(profiles, graph.inputs, sample) is None:
            name = ranges.outside(profiles[0], graph.inputs, sample)[0]
            low, _, high = profiles[0][name]
            actual = ranges.extent(graph.inputs[name], sample[name])
            raise BisectError(
                f"The input '{name}' ({format_shape(actual)}) is outside the profile "
                f"({format_shape(low)} to {format_shape(high)}). "
                "Widen the profile or give other inputs."
            )
    return [profile for profile in profiles if profile]


def _bounds(name: str, entry: Any) -> tuple[Shape, Shape, Shape]:
    try:
        low, usual, high = (tuple(operator.index(size) for size in shape) for shape in entry)
        ordered = all(a <= b <= c for a, b, c in zip(low, usual, high, strict=True))
    except (TypeError, ValueError):
        raise BisectError(
            f"The profile of '{name}' is not three shapes of one rank. {_FORM}"
        ) from None
    if not ordered:
        raise BisectError(
            f"The profile of '{name}' is out of order: min {low}, opt {usual}, max {high}. "
            "Make min <= opt <= max in every dimension."
        )
    return low, usual, high


def _matters(value: ValueInfoProto, bounds: tuple[Shape, Shape, Shape]) -> bool:
    """False for an entry that only repeats a static shape. Raises if it contradicts the model."""
    kind = declared(value)
    low, _, high = bounds
    if low == high == kind.dims:
        return False
    if ranges.ranged_by_value(value):
        fits = len(low) == kind.size
    else:
        dims = (None,) * len(low) if kind.dims is None else kind.dims
        fits = len(dims) == len(low) and all(
            least >= 0 and (want is None or least == most == want)
            for want, least, most in zip(dims, low, high, strict=True)
        )
    if not fits:
        raise BisectError(
            f"The profile of '{value.name}' ({format_shape(low)} to {format_shape(high)}) does "
            f"not fit its shape in the model, {format_shape(kind.dims or ())}. "
            "Vary only the dynamic dimensions, or export the model with more of them."
        )
    return True


def _spanning(name: str, shapes: Sequence[Shape]) -> tuple[Shape, Shape, Shape]:
    if len({len(shape) for shape in shapes}) > 1:
        raise BisectError(f"The samples of '{name}' differ in rank. Check them one at a time.")
    return ranges.spanning(shapes[0], shapes)
