"""Give a shape and a type to the bytes of a raw input, such as trtexec's `--loadInputs` takes."""

import math

import numpy as np
from onnx import ValueInfoProto

from trt_bisect.errors import BisectError
from trt_bisect.graph.types import declared
from trt_bisect.tensors import Array, Shape, format_shape


def from_raw(value: ValueInfoProto, data: bytes, shape: Shape | None, notes: list[str]) -> Array:
    """With no `shape`, the model's is used. One dynamic dimension follows from the size."""
    kind, name = declared(value), value.name
    dims, dtype = kind.dims if shape is None else shape, kind.dtype
    if dims is None or dims.count(None) > 1 or dtype.kind == "O":
        raise BisectError(
            f"Raw data does not say which shape '{name}' has. "
            "Give --shapes or a profile, or an .npy file."
        )
    known = math.prod(size for size in dims if size is not None)
    sizes = tuple(
        len(data) // dtype.itemsize // max(known, 1) if size is None else size for size in dims
    )
    count = math.prod(sizes)
    if None in dims:
        notes.append(f"The raw input '{name}' was read as {dtype} {format_shape(sizes)}.")
    elif dtype == np.int64 and data and len(data) == count * 4:
        dtype = np.dtype(np.int32)
        notes.append(f"The raw input '{name}' was read as int32, which TensorRT 8 takes for int64.")
    if len(data) != count * dtype.itemsize or (None in dims and not data):
        raise BisectError(
            f"The {len(data)} raw bytes for '{name}' do not make {dtype} {format_shape(dims)}. "
            "Write them in that type and shape, or give an .npy, .npz or .json file."
        )
    return np.frombuffer(data, dtype).reshape(sizes)
