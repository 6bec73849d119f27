"""Refuse sizes and depths that no real model has, before any memory is taken for them."""

import contextlib
import math
from collections.abc import Iterable, Iterator, Sequence

from onnx import ModelProto, NodeProto

from trt_bisect import machine
from trt_bisect.errors import BisectError
from trt_bisect.graph import types, walk
from trt_bisect.tensors import Tensors, format_shape

# Protobuf stops at about 30 bodies, and ONNX's shape inference recurses in C++ through calls.
DEEPEST_BODY, _DEEPEST_CALL = 24, 64
_INPUT_BITS, _TENSOR_BITS = 31, 34
TOO_DEEP = (
    f"The model nests If, Loop or Scan bodies more than {DEEPEST_BODY} deep. "
    "Flatten its control flow."
)


def check_array(what: str, shape: Sequence[int], itemsize: int) -> None:
    """For an array that is about to be read or made."""
    check_elements(what, shape)
    check_bytes(f"{what} ({format_shape(shape)})", math.prod(shape) * itemsize)


def check_bytes(what: str, size: int) -> None:
    if size > machine.memory():
        raise BisectError(
            f"{what} needs {size / 2**30:.1f} GiB, which is more than this machine's memory: "
            f"{_allowed()}. Use a smaller shape."
        )


@contextlib.contextmanager
def within_memory() -> Iterator[None]:
    """Turn a MemoryError into a BisectError. No check of sizes can foresee every array."""
    try:
        yield
    except MemoryError as error:
        said = f" ({error})" if str(error) else ""
        raise BisectError(
            f"This process ran out of memory{said}: {_allowed()}. Use smaller shapes or fewer "
            "samples, or raise the limit of the shell (ulimit) or the container."
        ) from None


def _allowed() -> str:
    return f"it may use {machine.memory() / 2**30:.1f} GiB"


def check_structure(model: ModelProto) -> None:
    """Comes first, since it alone walks a model without recursion."""
    functions = {(each.domain, each.name, each.overload): each for each in model.functions}
    calls = {key: _calls(each.node) & functions.keys() for key, each in functions.items()}
    called = _calls(model.graph.node) | functions.keys()
    for _ in range(_DEEPEST_CALL):
        called = {inner for key in called for inner in calls.get(key, ())}
    if called:
        raise BisectError(
            f"The model's functions call themselves, or nest more than {_DEEPEST_CALL} deep. "
            "Export it with its functions inlined."
        )
    for graph in walk.every_graph(model):
        shapes = [(each.name, each.dims) for each in graph.initializer]
        shapes += ((each.values.name, each.dims) for each in graph.sparse_initializer)
        for name, dims in shapes:
            check_elements(f"The weight '{name}'", dims, _TENSOR_BITS)


def check_inner_tensors(model: ModelProto, samples: Sequence[Tensors]) -> None:
    """Those whose shapes can be inferred, for the largest sample."""
    largest = max(samples, key=lambda each: sum(array.size for array in each.values()))
    for name, kind in types.infer(model, largest).items():
        if kind.dims and kind.size:
            check_elements(f"The tensor '{name}'", [x or 0 for x in kind.dims], _TENSOR_BITS)


def check_elements(what: str, shape: Sequence[int], bits: int = _INPUT_BITS) -> None:
    if min(shape, default=0) < 0 or math.prod(shape) > 2**bits:
        raise BisectError(
            f"{what} has the shape {format_shape(shape)}, and the limit is 0 to 2**{bits} "
            "elements. Check that shape."
        )


def _calls(nodes: Iterable[NodeProto]) -> set[tuple[str, str, str]]:
    found, level = set(), list(nodes)
    for _ in range(DEEPEST_BODY + 1):
        found |= {(node.domain, node.op_type, node.overload) for node in level}
        level = [inner for node in level for body in walk.bodies(node) for inner in body.node]
    if level:
        raise BisectError(TOO_DEEP)
    return found
