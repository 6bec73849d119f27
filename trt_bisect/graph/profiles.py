"""What an optimisation profile says about a set of inputs."""

from collections.abc import Mapping, Sequence

from onnx import TensorProto, ValueInfoProto

from trt_bisect.graph.types import declared
from trt_bisect.tensors import Array, Profile, Shape


def ranged_by_value(value: ValueInfoProto) -> bool:
    """Whether a profile entry for this input bounds its values, as for a shape tensor."""
    kind = declared(value)
    return (
        kind.element in (TensorProto.INT32, TensorProto.INT64)
        and kind.size is not None
        and len(kind.dims or ()) <= 1
    )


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


def first_admitting(
    profiles: Sequence[Profile],
    declarations: Mapping[str, ValueInfoProto],
    inputs: Mapping[str, Array],
) -> int | None:
    fitting = (i for i, each in enumerate(profiles) if not outside(each, declarations, inputs))
    return next(fitting, None)
