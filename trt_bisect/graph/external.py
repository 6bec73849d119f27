"""Weights that lie in files: the user's own past protobuf's 2 GB limit, else a spilled one.

In our copies each such weight carries its folder, under ONNX's key "basepath". Runtimes do not
know that key, so `detached` takes it out of whatever leaves this process.
"""

import math
import sys
from collections.abc import Callable, Iterator
from copy import deepcopy
from pathlib import Path

import numpy as np
from onnx import ModelProto, TensorProto, helper, numpy_helper

from trt_bisect.tensors import Array, as_bytes

_FOLDER = "basepath"
_LARGEST_TAKEN_IN = 2**27
# Ends the name of a temporary file, whose weights the user gave inside the model.
SPILLED = ".trt_bisect_spill"


def is_external(weight: TensorProto) -> bool:
    return weight.data_location == TensorProto.EXTERNAL


def is_spilled(weight: TensorProto) -> bool:
    return entry(weight, "location").endswith(SPILLED)


def weights(model: ModelProto) -> Iterator[TensorProto]:
    return filter(is_external, model.graph.initializer)


def has_spill(model: ModelProto) -> bool:
    return any(map(is_spilled, weights(model)))


def byte_size(weight: TensorProto) -> int:
    return math.prod(weight.dims) * helper.tensor_dtype_to_np_dtype(weight.data_type).itemsize


def weight_bytes(model: ModelProto) -> int:
    """Wherever they lie."""
    return sum(byte_size(each) for each in model.graph.initializer if each.data_type)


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


def point_at(weight: TensorProto, path: Path, offset: int) -> None:
    """Replace a weight's data with its place in a file."""
    weight.ClearField("raw_data")
    del weight.external_data[:]
    weight.data_location = TensorProto.EXTERNAL
    for key, value in (("location", path.name), ("offset", offset), ("length", byte_size(weight))):
        weight.external_data.add(key=key, value=str(value))
    set_folder(weight, path.parent)


def to_array(weight: TensorProto) -> Array:
    """An external weight is mapped read-only, not read."""
    if not is_external(weight):
        return numpy_helper.to_array(weight)
    (path, offset), dtype = place(weight), helper.tensor_dtype_to_np_dtype(weight.data_type)
    return np.asarray(np.memmap(path, dtype, "r", offset, tuple(weight.dims)))


def take_in(model: ModelProto, read: Callable[[TensorProto], Array] = to_array) -> ModelProto:
    """Make a copy of a model that holds its external weights itself."""
    result = ModelProto()
    result.CopyFrom(model)
    for weight in list(weights(result)):
        weight.raw_data = read(weight).tobytes()
        weight.ClearField("data_location")
        del weight.external_data[:]
    return result


def self_contained(model: ModelProto) -> ModelProto:
    """Give the model or, if it has only a few of the user's external weights, a copy with them."""
    size = sum(map(byte_size, weights(model)))
    return take_in(model) if 0 < size <= _LARGEST_TAKEN_IN and not has_spill(model) else model


def without_spill(model: ModelProto) -> ModelProto:
    """Give the model, or a copy that needs no temporary file."""
    return take_in(model) if has_spill(model) else model


class Lasting:
    """A model that outlasts its temporary file. The weights are read only if it is asked for."""

    def __init__(self, model: ModelProto) -> None:
        self._model, self._data = model, np.empty(0, np.uint8)
        if has_spill(model):
            path, _ = place(next(weights(model)))
            # Windows cannot delete a file while it is mapped.
            is_read = sys.platform == "win32"
            self._data = np.fromfile(path, np.uint8) if is_read else np.memmap(path, np.uint8, "r")

    def copy(self) -> ModelProto:
        if has_spill(self._model):
            return take_in(self._model, lambda x: self._data[place(x)[1] :][: byte_size(x)])
        return deepcopy(self._model)


def serialised_with_weights(model: ModelProto, folder: Path) -> bytes:
    """As `take_in` and then serialising, but with one copy of the weights in place of four.

    A protobuf message is its fields in any order, each after its number and length.
    """

    def field(number: int, *content: bytes | memoryview) -> list[bytes | memoryview]:
        size, header = sum(map(len, content)), bytearray([number << 3 | 2])
        while size >= 0x80:
            header.append(size & 0x7F | 0x80)
            size >>= 7
        return [bytes([*header, size]), *content]

    rest = ModelProto()
    rest.CopyFrom(model)
    parts = []
    for weight in rest.graph.initializer:
        data = []
        if is_external(weight):
            set_folder(weight, folder)
            data = field(weight.RAW_DATA_FIELD_NUMBER, as_bytes(to_array(weight)).data)
            weight.ClearField("data_location")
            del weight.external_data[:]
        parts += field(rest.graph.INITIALIZER_FIELD_NUMBER, weight.SerializeToString(), *data)
    del rest.graph.initializer[:]
    parts = field(rest.GRAPH_FIELD_NUMBER, rest.graph.SerializeToString(), *parts)
    rest.ClearField("graph")
    return b"".join([rest.SerializeToString(), *parts])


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
    files = sorted({place(weight)[0] for weight in weights(model) if not is_spilled(weight)})
    return [(str(file), file.stat().st_size, file.stat().st_mtime_ns) for file in files]
