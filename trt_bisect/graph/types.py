"""Element types and shapes, as declared or as ONNX infers them."""

import contextlib
import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import TypeAlias

from onnx import (
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    checker,
    helper,
    shape_inference,
)

from trt_bisect.graph import plugins, walk
from trt_bisect.graph.cut import declare
from trt_bisect.tensors import Array, DType, Shape

# Shape inference reads small weights, such as a Reshape's target. Larger ones need no copying.
_LARGEST_WEIGHT_READ = 1024
# The types that every runtime can pass to and from NumPy. FP8 and 4-bit types are not.
PORTABLE_TYPES = frozenset(range(TensorProto.FLOAT, TensorProto.UINT64 + 1)) | {
    TensorProto.BFLOAT16
}


@dataclass(frozen=True)
class TensorType:
    element: int
    """A TensorProto data type; UNDEFINED for a sequence, map or optional."""
    dims: tuple[int | None, ...] | None

    @property
    def dtype(self) -> DType:
        return helper.tensor_dtype_to_np_dtype(self.element)

    @property
    def shape(self) -> Shape | None:
        """Give the dimensions, if all are known."""
        if self.dims is None or None in self.dims:
            return None
        return tuple(size or 0 for size in self.dims)

    @property
    def size(self) -> int | None:
        return None if self.shape is None else math.prod(self.shape)

    @property
    def wide_bytes(self) -> int | None:
        """What it takes in the reference, which has no float narrower than FP32."""
        return self.size and self.size * max(4, self.dtype.itemsize)


Kinds: TypeAlias = dict[str, TensorType | None]
"""Types by tensor name, with None where nothing is known."""


def declared(value: ValueInfoProto) -> TensorType:
    tensor = value.type.tensor_type
    if not tensor.HasField("shape"):
        return TensorType(tensor.elem_type, None)
    dims = (
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else None
        for dim in tensor.shape.dim
    )
    return TensorType(tensor.elem_type, tuple(dims))


def infer(model: ModelProto, inputs: Mapping[str, Array]) -> dict[str, TensorType]:
    """Types by tensor name, in bodies too, at the shapes of `inputs`. Omits unknown ones."""
    light = _light(model, inputs)
    # If inference fails, what is declared is still of use.
    with contextlib.suppress(shape_inference.InferenceError, ValueError, RuntimeError):
        light = shape_inference.infer_shapes(light, data_prop=True)
    return _collect(light)


def is_contradictory(model: ModelProto) -> bool:
    """Say whether inference proves that some node refuses the shapes which reach it."""
    try:
        shape_inference.infer_shapes(_light(model, {}), strict_mode=True, data_prop=True)
    except shape_inference.InferenceError:
        return True
    return False


def _light(model: ModelProto, inputs: Mapping[str, Array]) -> ModelProto:
    """Copy what inference needs: no large weight, and no inner shape that the model declares."""
    light = ModelProto(ir_version=model.ir_version)
    light.opset_import.extend(model.opset_import)
    light.functions.extend(model.functions)
    light.graph.node.extend(each for node in model.graph.node for each in _inferable(node))
    for value in model.graph.input:
        array = inputs.get(value.name)
        light.graph.input.append(
            value if array is None else declare(value.name, array, array.shape)
        )
    for weight in model.graph.initializer:
        if math.prod(weight.dims) <= _LARGEST_WEIGHT_READ:
            light.graph.initializer.append(weight)
        else:
            stand_in = helper.make_tensor_value_info(weight.name, weight.data_type, weight.dims)
            light.graph.input.append(stand_in)
    # Declared shapes may be stale, but declared types carry inference past unknown ops.
    # The dynamo exporter declares weights too, and an entry with no shape would hide theirs.
    given = {each.name for each in (*light.graph.input, *light.graph.initializer)}
    for value in (*model.graph.value_info, *model.graph.output):
        if (element := value.type.tensor_type.elem_type) and value.name not in given:
            light.graph.value_info.append(helper.make_tensor_value_info(value.name, element, None))
    return plugins.spelled_out(light)


def _inferable(node: NodeProto) -> list[NodeProto]:
    """Spell a node as inference needs it. All that follows it would otherwise have no type.

    PyTorch leaves out the last axis of an STFT's real signal, which runtimes accept.
    """
    if walk.op(node) != "STFT" or not node.input or not node.output:
        return [node]
    size, signal = (f"{node.output[0]}/inferred/{each}" for each in ("size", "signal"))
    operands, onesided = [signal, *node.input[1:]], walk.attribute(node, "onesided", 1)
    return [
        helper.make_node("Constant", [], [size], value_ints=[0, 0, -1]),
        helper.make_node("Reshape", [node.input[0], size], [signal]),
        helper.make_node("STFT", operands, node.output, onesided=onesided),
    ]


def written(model: ModelProto, known: Mapping[str, TensorType]) -> Kinds:
    """Give the type of each tensor that a node of the main graph writes, if NumPy may hold it."""
    names = (name for node in model.graph.node for name in walk.writes(node))
    return {n: known.get(n) for n in names if n not in known or known[n].element in PORTABLE_TYPES}


def wide_sizes(kinds: Kinds) -> dict[str, int]:
    """Give each tensor's bytes in the reference. One of unknown size counts as the largest."""
    stated = {name: kind.wide_bytes if kind else None for name, kind in kinds.items()}
    guess = max(filter(None, stated.values()), default=0)
    return {name: guess if size is None else size for name, size in stated.items()}


def _collect(model: ModelProto) -> dict[str, TensorType]:
    types: dict[str, TensorType] = {}
    ambiguous = set()  # Sibling bodies may reuse a name.
    for graph in walk.nested_graphs(model.graph):
        values = (*graph.value_info, *graph.output, *graph.input)
        found = {
            value.name: declared(value)
            for value in values
            if value.type.WhichOneof("value") not in (None, "tensor_type")
            or value.type.tensor_type.elem_type
        }
        found |= {w.name: TensorType(w.data_type, tuple(w.dims)) for w in graph.initializer}
        for name, kind in found.items():
            if types.setdefault(name, kind).element != kind.element:
                ambiguous.add(name)
    return {name: kind for name, kind in types.items() if name not in ambiguous}


def passes_checker(model: ModelProto) -> bool:
    try:
        checker.check_model(model, full_check=True)
    except (checker.ValidationError, shape_inference.InferenceError):
        return False
    return True
