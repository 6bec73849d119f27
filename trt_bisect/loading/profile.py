"""Check the user's optimisation profiles, and complete them from the inputs."""

import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from onnx import ValueInfoProto

from trt_bisect.errors import BisectError
from trt_bisect.graph import profiles as ranges
from trt_bisect.graph.dimensions import Dimensions, names_of
from trt_bisect.graph.index import Graph
from trt_bisect.graph.types import declared
from trt_bisect.loading.inputs import require_known
from trt_bisect.loading.limits import check_elements
from trt_bisect.portable.network import matching
from trt_bisect.tensors import Profile, Shape, Tensors, format_shape, shapes_of

_MOST_NAMED = 8
_FORM = (
    "Give {'input': (min_shape, opt_shape, max_shape)} or {'dimension': (min, opt, max)}, "
    "or a list of such dicts."
)


def load_profiles(
    graph: Graph, source: Any, samples: Sequence[Tensors] = (), notes: list[str] | None = None
) -> list[Profile]:
    """Where some dimensions are given by name, the others range over the samples, or are 1."""
    if source is None:
        return []
    given = source if isinstance(source, list | tuple) else [source]
    profiles = []
    for each in given:
        if not isinstance(each, Mapping):
            raise BisectError(f"The profile is a {type(each).__name__}. {_FORM}")
        entries, named = _sorted_out(graph, each)
        profile = {n: x for n, x in entries.items() if _matters(graph.inputs[n], x)}
        if named or not each.keys() <= graph.inputs.keys():  # A wildcard, too, sets dimensions.
            profile = _by_names(graph, profile, named, samples, [] if notes is None else notes)
        for name, (_, _, high) in share_named_dims(graph, profile).items():
            if not ranges.ranged_by_value(graph.inputs[name]):
                check_elements(f"At the profile's max, '{name}'", high)
        profiles.append(profile)
    return [profile for profile in profiles if profile]


def share_named_dims(
    graph: Graph, profile: Profile, named: Mapping[str, Shape] | None = None
) -> Profile:
    """Add entries for inputs whose dynamic dimensions all follow from those in the profile."""
    known = _known(graph, profile, named or {})
    shared = dict(profile)
    for name, value in graph.inputs.items():
        kind = declared(value)
        if name in profile or kind.size is not None or kind.dims is None:
            continue
        sizes = [
            known.get(dim) if size is None else (size,) * 3
            for dim, size in zip(names_of(value), kind.dims, strict=True)
        ]
        if all(sizes):
            low, usual, high = zip(*filter(None, sizes), strict=True)
            shared[name] = (low, usual, high)
    return shared


def _known(graph: Graph, profile: Profile, named: Mapping[str, Shape]) -> dict[str, Shape]:
    """The min, opt and max of each dimension, by its name."""
    dimensions = Dimensions(graph)
    ends = [dimensions.sizes_in({n: x[end] for n, x in profile.items()}) for end in range(3)]
    known = {name: tuple(end[name] for end in ends) for name in ends[0]} | dict(named)
    if known.keys() >= set(dimensions.names):
        return known
    derived = [dimensions.derived({n: x[end] for n, x in known.items()}) for end in range(3)]
    common = derived[0].keys() & derived[1].keys() & derived[2].keys()
    found = {name: [end[name] for end in derived] for name in common}
    return {name: (min(x), x[1], max(x)) for name, x in found.items() if min(x) >= 0} | known


def _sorted_out(graph: Graph, given: Mapping[Any, Any]) -> tuple[Profile, dict[str, Shape]]:
    """The entries for inputs, and those for dimensions. A name goes before a wildcard."""
    dimensions, entries, named = Dimensions(graph).names, {}, {}
    for key, entry in given.items():
        if key in graph.inputs:
            entries[key] = _bounds(key, entry)
        elif key in dimensions:
            named[key] = dimension_range(key, entry)
        elif "*" not in str(key):
            _refuse(key, graph, dimensions)
        elif fitting := [name for name in graph.inputs if matching({key: "fits"}, name)]:
            entries = dict.fromkeys(fitting, _bounds(key, entry)) | entries
        else:
            raise BisectError(
                f"No input's name fits '{key}'. Check it against {[*graph.inputs][:_MOST_NAMED]}."
            )
    return entries, named


def _refuse(key: Any, graph: Graph, dimensions: list[str]) -> None:
    try:
        require_known(key, graph.inputs, "input")
    except BisectError as error:
        others = f" Its dimensions are {dimensions[:_MOST_NAMED]}." if dimensions else ""
        raise BisectError(f"{error}{others}") from None


def dimension_range(name: str, entry: Any) -> Shape:
    """Read a dimension's min, opt and max."""
    try:
        low, usual, high = map(operator.index, [entry] * 3 if np.ndim(entry) == 0 else entry)
        if 0 <= low <= usual <= high:
            return low, usual, high
    except (TypeError, ValueError):
        pass
    raise BisectError(
        f"The range of the dimension '{name}' is {entry!r}. Give (min, opt, max) in order, "
        "or one size."
    )


def _by_names(
    graph: Graph,
    profile: Profile,
    named: dict[str, Shape],
    samples: Sequence[Tensors],
    notes: list[str],
) -> Profile:
    """With an entry for each input that has one of those dimensions."""
    dimensions, known = Dimensions(graph), _known(graph, profile, named)
    lacking = [n for n in dimensions.names if n not in known and n not in dimensions.formulas]
    shapes = list(map(shapes_of, samples))
    seen = [dimensions.sizes_in(each) for each in shapes] or [{}]
    assumed = {name: [each.get(name, 1) for each in seen] for name in lacking}
    known = _known(graph, profile, {n: (min(x), x[0], max(x)) for n, x in assumed.items()} | named)
    result, free = dict(profile), list(lacking)
    for name, value in graph.inputs.items():
        dims = declared(value).dims
        if name in profile or dims is None or known.keys().isdisjoint(names_of(value)):
            continue
        own = _spanning(name, [each[name] for each in shapes] or [tuple(x or 1 for x in dims)])
        axes = zip(names_of(value), zip(*own, strict=True), strict=True)
        low, usual, high = zip(*(known.get(dim, sizes) for dim, sizes in axes), strict=True)
        result[name] = low, usual, high
        unnamed = enumerate(zip(names_of(value), dims, strict=True))
        free += (f"{name}[{axis}]" for axis, (dim, size) in unnamed if size is None and not dim)
    if free:
        how = "as in the inputs"
        if not samples:
            how = "1. If one follows from others, name it so in the model, as in 'past + seq'"
        notes.append(f"The profile leaves out the dimensions {free}, so they are {how}.")
    return result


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
