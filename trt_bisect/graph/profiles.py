"""What an optimisation profile says about a set of inputs."""

from collections.abc import Hashable, Mapping, Sequence
from typing import TypeAlias

from onnx import TensorProto, ValueInfoProto

from trt_bisect.graph.types import declared
from trt_bisect.tensors import Array, Profile, Shape

# An input's name and an axis; for a shape tensor, the position of a value.
Place: TypeAlias = tuple[str, int]


def ranged_by_value(value: ValueInfoProto) -> bool:
    """Whether a profile entry for this input bounds its values, as for a shape tensor."""
    kind = declared(value)
    return (
        kind.element in (TensorProto.INT32, TensorProto.INT64)
        and kind.size is not None
        and len(kind.dims or ()) <= 1
    )


def needs_entry(value: ValueInfoProto) -> bool:
    """Whether a profile can say anything about this input."""
    return declared(value).size is None or ranged_by_value(value)


def extent(value: ValueInfoProto, array: Array) -> Shape:
    """The numbers that a profile bounds for this input."""
    return tuple(array.ravel().tolist()) if ranged_by_value(value) else array.shape


def outside(
    profile: Profile, declarations: Mapping[str, ValueInfoProto], inputs: Mapping[str, Array]
) -> list[str]:
    """The inputs that the profile does not admit."""
    names = []
    for name, (low, _, high) in profile.items():
        actual = extent(declarations[name], inputs[name])
        if len(actual) != len(low) or any(
            not least <= size <= most for least, size, most in zip(low, actual, high, strict=True)
        ):
            names.append(name)
    return names


def admitting(
    profiles: Sequence[Profile],
    declarations: Mapping[str, ValueInfoProto],
    inputs: Mapping[str, Array],
) -> list[int]:
    """List the numbers of the profiles that admit these inputs."""
    return [n for n, each in enumerate(profiles) if not outside(each, declarations, inputs)]


def first_admitting(
    profiles: Sequence[Profile],
    declarations: Mapping[str, ValueInfoProto],
    inputs: Mapping[str, Array],
) -> int | None:
    return next(iter(admitting(profiles, declarations, inputs)), None)


def dynamic_groups(
    profile: Profile, declarations: Mapping[str, ValueInfoProto]
) -> list[list[Place]]:
    """The profile's dynamic dimensions. Those that the model names alike are one group."""
    groups: dict[Hashable, list[Place]] = {}
    for name, (low, _, _) in profile.items():
        value = declarations[name]
        dims = declared(value).dims
        for axis in range(len(low)):
            if ranged_by_value(value) or dims is None:
                groups[name, axis] = [(name, axis)]
            elif dims[axis] is None:
                key = value.type.tensor_type.shape.dim[axis].dim_param or (name, axis)
                groups.setdefault(key, []).append((name, axis))
    return list(groups.values())


def spanning(usual: Shape, shapes: Sequence[Shape]) -> tuple[Shape, Shape, Shape]:
    """The narrowest bounds that admit shapes of one rank."""
    sizes = list(zip(*shapes, strict=True))
    return tuple(map(min, sizes)), usual, tuple(map(max, sizes))


def with_size(shape: Shape, axis: int, size: int) -> Shape:
    return (*shape[:axis], size, *shape[axis + 1 :])


def exact(
    declarations: Mapping[str, ValueInfoProto], profile: Profile, inputs: Mapping[str, Array]
) -> Profile:
    """The profile that admits these inputs' shapes alone."""
    extents = {name: extent(declarations[name], inputs[name]) for name in profile}
    return {name: (numbers, numbers, numbers) for name, numbers in extents.items()}


def bounds_at(profile: Profile, place: Place) -> Shape:
    """The min, opt and max of one dimension."""
    return tuple(shape[place[1]] for shape in profile[place[0]])


def set_bounds(profile: Profile, place: Place, sizes: Sequence[int]) -> None:
    """Change one dimension in place, if the profile has that input."""
    name, axis = place
    if name in profile:
        low, usual, high = (
            with_size(shape, axis, size) for shape, size in zip(profile[name], sizes, strict=True)
        )
        profile[name] = (low, usual, high)
