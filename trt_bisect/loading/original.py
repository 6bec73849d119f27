"""Read the model that the user's was converted or quantised from."""

from collections.abc import Mapping

from onnx import ValueInfoProto

from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph
from trt_bisect.graph.types import declared
from trt_bisect.loading.model import ModelSource, load_model
from trt_bisect.tensors import format_shape, is_float

_REMEDY = "Give the model that this one was converted or quantised from."


def load_original(source: ModelSource, converted: Graph) -> Graph:
    try:
        original = Graph(load_model(source))
    except BisectError as error:
        raise BisectError(f"original cannot be read. {error}") from None
    _require_alike("input", original.inputs, converted.inputs)
    _require_alike("output", original.outputs, converted.outputs)
    return original


def _require_alike(
    kind: str, theirs: Mapping[str, ValueInfoProto], ours: Mapping[str, ValueInfoProto]
) -> None:
    """Converters change the width of a type, and may fix a dynamic size."""
    if theirs.keys() != ours.keys():
        raise BisectError(
            f"original has the {kind}s {list(theirs)}, and the model has {list(ours)}. {_REMEDY}"
        )
    for name in ours:
        old, new = declared(theirs[name]), declared(ours[name])
        if old.element and new.element and is_float(old.dtype) != is_float(new.dtype):
            raise BisectError(
                f"The {kind} '{name}' is {old.dtype} in original, and {new.dtype} here. {_REMEDY}"
            )
        if old.dims is not None and new.dims is not None:
            sizes = zip(old.dims, new.dims, strict=False)
            if len(old.dims) != len(new.dims) or any(a != b and a and b for a, b in sizes):
                raise BisectError(
                    f"The {kind} '{name}' is {format_shape(old.dims)} in original, "
                    f"and {format_shape(new.dims)} here. {_REMEDY}"
                )
