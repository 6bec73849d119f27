"""Check a model's weights, and read those in external files if they fit."""

import math
from pathlib import Path

import onnx
from onnx import ModelProto, TensorProto, external_data_helper, helper

from trt_bisect.errors import BisectError
from trt_bisect.graph import edit, external, walk
from trt_bisect.graph.types import PORTABLE_TYPES
from trt_bisect.loading import files

PROTOBUF_LIMIT = 2**31 - 1
_LARGEST_IN_MEMORY = 2**31 - 2**27  # Leaves room for added nodes.
# Runtimes want shapes, axes and the like inside the model.
_SMALLEST_EXTERNAL = 2**14


def load_weights(model: ModelProto, folder: Path | None) -> None:
    tensors = [weight for graph in walk.nested_graphs(model.graph) for weight in graph.initializer]
    tensors += [
        each.t for node in walk.every_node(model) for each in node.attribute if each.HasField("t")
    ]
    plain = [tensor for tensor in tensors if tensor.data_type in PORTABLE_TYPES]
    is_large = sum(map(_widened_size, plain)) > _LARGEST_IN_MEMORY
    stay = {
        id(each)
        for each in tensors[: len(model.graph.initializer)]
        if is_large and can_be_external(each)
    }
    for tensor in filter(external.is_external, tensors):
        if folder is None:
            raise BisectError(
                "The model's weights are in external files. Give the model as a path."
            )
        _load(tensor, folder, stays=id(tensor) in stay)
    inside = [tensor for tensor in plain if not external.is_external(tensor)]
    if sum(map(_widened_size, inside)) > PROTOBUF_LIMIT:
        raise BisectError(
            "The model's weights come to over 2 GB as FP32. Save it with onnx.save(..., "
            "save_as_external_data=True), and give its path."
        )
    for weight in inside:
        if not _is_filled(weight):
            raise BisectError(
                f"The weight '{weight.name}' does not fill its shape. Export the model again."
            )


def _is_filled(weight: TensorProto) -> bool:
    if weight.HasField("raw_data"):
        return len(weight.raw_data) == external.byte_size(weight)
    values = getattr(weight, helper.tensor_dtype_to_field(weight.data_type))
    return len(values) == math.prod(weight.dims)


def _widened_size(tensor: TensorProto) -> int:
    """The reference gets a copy with FP16 and BF16 as FP32, which must fit too."""
    return external.byte_size(tensor) * (2 if tensor.data_type in edit.NARROW_FLOATS else 1)


def can_be_external(tensor: TensorProto) -> bool:
    return tensor.data_type in PORTABLE_TYPES and external.byte_size(tensor) >= _SMALLEST_EXTERNAL


def _load(tensor: TensorProto, folder: Path, *, stays: bool) -> None:
    files.record(folder / external.entry(tensor, "location"))
    try:
        if stays:
            external.set_folder(tensor, folder.resolve())
            path, offset = external.place(tensor)
            # To resolve a path on another share, Windows would call that host.
            here = folder.resolve()
            if path.drive != here.drive or not path.resolve().is_relative_to(here):
                raise ValueError("It lies outside the model's folder.")
            if offset < 0 or path.stat().st_size < offset + external.byte_size(tensor):
                raise ValueError(f"{path.name} is cut off.")
            return
        external.set_folder(tensor, None)
        # ONNX refuses locations outside the folder.
        external_data_helper.load_external_data_for_tensor(tensor, str(folder))
    except (OSError, ValueError, onnx.checker.ValidationError) as error:
        raise BisectError(
            f"Cannot read the external weight '{tensor.name}': {error} "
            "Keep the weight files in the model's folder."
        ) from None
    tensor.data_location = TensorProto.DEFAULT
    del tensor.external_data[:]
