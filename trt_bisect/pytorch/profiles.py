"""Turn a module's profile into shapes for each argument, before an export has named any axis."""

import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from onnx import ModelProto

from trt_bisect.errors import BisectError
from trt_bisect.graph import walk
from trt_bisect.graph.profiles import Place
from trt_bisect.loading.profile import dimension_range
from trt_bisect.portable.network import matching
from trt_bisect.tensors import Shape

_MOST_NAMED = 8
_USUAL_AXES = {"batch": 0, "height": -2, "width": -1}


class Ranges(NamedTuple):
    profiles: list[dict[str, Any]]
    """Each has the min, opt and max shapes by argument."""
    names: dict[Place, str]
    """The user's name for each axis that has one."""
    notes: list[str]


def by_input(profile: Any, samples: Sequence[Mapping[str, Shape]]) -> Ranges:
    """Read a profile whose keys are arguments, wildcards or the user's own names for axes."""
    listed = profile if isinstance(profile, list | tuple) else [profile] if profile else []
    if not all(isinstance(each, Mapping) for each in listed):
        raise BisectError("Give the profile as {'argument': (min_shape, opt_shape, max_shape)}.")
    found = Ranges([], {}, [])
    for given in listed:
        entries, ranges = _sorted_out(given, samples[0])
        for key, axes in list(entries.items()):
            if _is_naming(axes):
                found.names.update(_named_axes(key, entries.pop(key), samples[0][key]))
        free = {key: shape for key, shape in samples[0].items() if key not in entries}
        for name in sorted(ranges, key=lambda x: x not in _USUAL_AXES):
            if name in _USUAL_AXES or name not in found.names.values():
                find = _by_usual_name if name in _USUAL_AXES else _by_size
                places = find(name, ranges[name], samples, free, found)
                found.names.update(dict.fromkeys(places, name))
        for key in free.keys() & {key for key, _ in found.names}:
            columns = enumerate(zip(*(each[key] for each in samples), strict=False))
            sizes = (
                ranges.get(found.names.get((key, axis), ""), (min(x), x[0], max(x)))
                for axis, x in columns
            )
            entries[key] = list(zip(*sizes, strict=True))
        found.profiles.append(entries)
    return found


def _sorted_out(
    given: Mapping[Any, Any], shapes: Mapping[str, Shape]
) -> tuple[dict[str, Any], dict[str, Shape]]:
    """Give the entries for arguments, and the ranges of dimensions."""
    entries, ranges = {}, {}
    for key, entry in given.items():
        if key in shapes:
            entries[key] = entry
        elif fitting := [name for name in shapes if matching({str(key): "fits"}, name)]:
            entries |= {name: entry for name in fitting if name not in given}
        elif isinstance(entry, Sequence) and any(isinstance(x, Sequence) for x in entry):
            raise BisectError(
                f"The module has no input named '{key}'. Give (min_shape, opt_shape, max_shape) "
                f"for any of {[*shapes][:_MOST_NAMED]}."
            )
        else:
            ranges[key] = dimension_range(key, entry)
    return entries, ranges


def _is_naming(entry: Any) -> bool:
    return isinstance(entry, list | tuple) and any(isinstance(each, str) for each in entry)


def _named_axes(key: str, axes: Sequence[Any], shape: Shape) -> dict[Place, str]:
    if len(axes) != len(shape):
        raise BisectError(
            f"The profile gives '{key}' the axes {tuple(axes)}, but it has {len(shape)}. Give a "
            "name, or None, for each."
        )
    return {(key, axis): name for axis, name in enumerate(axes) if isinstance(name, str)}


def _sizes(place: Place, samples: Sequence[Mapping[str, Shape]]) -> Shape:
    return tuple(each[place[0]][place[1]] for each in samples)


def _listed(places: Iterable[Place]) -> str:
    return ", ".join(f"{key}[{axis}]" for key, axis in list(places)[:_MOST_NAMED])


def _by_usual_name(
    name: str,
    bounds: Shape,
    samples: Sequence[Mapping[str, Shape]],
    free: Mapping[str, Shape],
    found: Ranges,
) -> list[Place]:
    """Find the further axes of a usual name. One dimension has one size in each sample."""
    axis, named = _USUAL_AXES[name], [place for place, x in found.names.items() if x == name]
    keys = (key for key, x in free.items() if len(x) >= (3 if axis else 1))
    usual = ((key, axis % len(free[key])) for key in keys if key not in dict(named))
    if not (places := [place for place in usual if place not in found.names]):
        return []

    def fit(place: Place) -> tuple[bool, bool, int]:
        sizes = _sizes(place, samples)
        is_inside = bounds[0] <= min(sizes) and max(sizes) <= bounds[2]
        return is_inside, len(set(sizes)) > 1, len(free[place[0]]) if axis else 0

    sizes = _sizes(named[0] if named else max(places, key=fit), samples)
    taken = [place for place in places if _sizes(place, samples) == sizes]
    if left := [place for place in places if place not in taken]:
        found.notes.append(
            f"The dimension '{name}' was taken to be {_listed(named + taken)}, and not "
            f"{_listed(left)}, of another size. If it is some other axis too, name that in the "
            "profile."
        )
    return taken


def _by_size(
    name: str,
    bounds: Shape,
    samples: Sequence[Mapping[str, Shape]],
    free: Mapping[str, Shape],
    found: Ranges,
) -> list[Place]:
    """Find the axes that a name must mean, by their sizes in the samples."""
    low, usual, high = bounds
    places = ((key, axis) for key, shape in free.items() for axis in range(len(shape)))
    sizes = {x: _sizes(x, samples) for x in places if x not in found.names}
    inside = {place: x for place, x in sizes.items() if low <= min(x) and max(x) <= high}
    varying = {place: x for place, x in inside.items() if len(set(x)) > 1}
    fitting = varying or inside
    fitting = {place: x for place, x in fitting.items() if usual in x} or fitting
    is_one_each = len({key for key, _ in fitting}) == len(fitting)
    if len(set(fitting.values())) != 1 or not (is_one_each or varying):
        key, shape = next(iter(free.items()), ("x", (1,)))
        example = (*[None] * (len(shape) - 1), name)
        raise BisectError(
            f"The module has no input named '{name}', and the samples do not show which axis it "
            f"is. Name the axes in the profile too, as in {{'{key}': {example}}}. The inputs are "
            f"{[*samples[0]][:_MOST_NAMED]}."
        )
    found.notes.append(f"By its size, the dimension '{name}' was taken to be {_listed(fitting)}.")
    return list(fitting)


def tied_axes(
    samples: Sequence[Mapping[str, Shape]], profiles: Sequence[Mapping[str, Any]]
) -> dict[Place, str]:
    """Give one name to the axes of different inputs that vary, and always have the same size.

    A cache's keys and values do, and neither the exporter nor PyTorch checks that.
    """
    groups: dict[object, dict[str, int]] = {}
    for key in samples[0]:
        for axis, sizes in enumerate(zip(*(each[key] for each in samples), strict=True)):
            bounds = tuple(shape[axis] for each in profiles for shape in each.get(key, ()))
            if len(set(sizes)) > 1:
                groups.setdefault((sizes, bounds), {}).setdefault(key, axis)
    tied = (list(each.items()) for each in groups.values() if len(each) > 1)
    return {place: "{}_{}".format(*places[0]) for places in tied for place in places}


def name_dimensions(model: ModelProto, names: Mapping[Place, str]) -> None:
    """Replace the exporter's symbols with the user's names, also inside formulas."""
    new: dict[str, str] = {}
    for value in model.graph.input:
        for axis, dim in enumerate(value.type.tensor_type.shape.dim):
            if dim.dim_param and (value.name, axis) in names:
                new.setdefault(dim.dim_param, names[value.name, axis])
    for graph in walk.nested_graphs(model.graph):
        for value in (*graph.input, *graph.output, *graph.value_info):
            for dim in (x for x in value.type.tensor_type.shape.dim if x.dim_param):
                dim.dim_param = re.sub(r"\w+", lambda x: new.get(x[0], x[0]), dim.dim_param)
