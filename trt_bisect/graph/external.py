"""Weights that stay in the user's files, for models past protobuf's 2 GB limit.

In our copies each such weight carries its folder, under ONNX's key "basepath". Runtimes do not
know that key, so `detached` takes it out of whatever leaves this process.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from trt_bisect.tensors import Array

_FOLDER = "basepath"


def is_external(weight: TensorProto) -> bool:
    return weight.data_location == TensorProto.EXTERNAL


def weights(model: ModelProto) -> Iterator[TensorProto]:
    return filter(is_external, model.graph.initializer)


def byte_size(weight: TensorProto) -> int:
    return math.prod(weight.dims) * helper.tensor_dtype_to_np_dtype(weight.data_type).itemsize


def entry(weight: TensorProto, key: str, default: str = "") -> str:
    return next((each.value for each in reversed(weight.external_data) if each.key == key), default)


def place(weight: TensorProto) -> tuple[Path, int]:
    """The file and the offset."""
    return Path(entry(weight, _FOLDER), entry(weight, "location")), int(
        entry(weight, "offset", "0")
    )


def set_folder(weight: TensorProto, folder: Path | None) -> None:
    others = [each for each in weight.external_data if each.key != _FOLDER]
    del weight.external_data[:]
    weight.external_data.extend(others)
    if folder:
        weight.external_data.add(key=_FOLDER, value=str(folder))


def to_array(weight: TensorProto) -> Array:
    """An external weight is mapped read-only, not read."""
    if not is_external(weight):
        return numpy_helper.to_array(weight)
    (path, offset), dtype = place(weight), helper.tensor_dtype_to_np_dtype(weight.data_type)
    return np.asarray(np.memmap(path, dtype, "r", offset, tuple(weight.dims)))


def take_in(model: ModelProto, most: int) -> None:
    """Read the external weights into the model, in place, if they come to `most` bytes or less."""
    if sum(map(byte_size, weights(model))) <= most:
        for weight in list(weights(model)):
            weight.CopyFrom(numpy_helper.from_array(to_array(weight), weight.name))


def detached(model: ModelProto) -> tuple[ModelProto, str | None]:
    """The model as plain ONNX, and the folder that its weights' locations start from."""
    first = next(weights(model), None)
    if first is None:
        return model, None
    result = ModelProto()
    result.CopyFrom(model)
    for weight in weights(result):
        set_folder(weight, None)
    return result, entry(first, _FOLDER)


def fingerprint(model: ModelProto) -> list[tuple[str, int, int]]:
    """Sizes and times stand for the files' content, which would take seconds to hash."""
    files = sorted({place(weight)[0] for weight in weights(model)})
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
