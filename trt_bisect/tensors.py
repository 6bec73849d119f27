"""Types and small helpers for arrays, shared by every layer."""

from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import IO, Any, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

Array: TypeAlias = NDArray[Any]
DType: TypeAlias = np.dtype[Any]
Tensors: TypeAlias = dict[str, Array]
Shape: TypeAlias = tuple[int, ...]
# Input name to min, opt and max shapes; for a shape-tensor input, to its values.
Profile: TypeAlias = dict[str, tuple[Shape, Shape, Shape]]

BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FP16_MAX, FP16_SMALLEST_NORMAL = 65504.0, 2.0**-14
# More samples than this are a validation set: kept on disk, and not each judged in full.
FEW_SAMPLES = 32
_EVERY_FP16 = np.arange(2**16, dtype=np.uint16).view(np.float16).astype(np.float32)
_WORTH_A_THREAD, _THREADS = 2**21, 4


def is_float(dtype: DType) -> bool:
    return dtype.kind == "f" or dtype == BFLOAT16


def is_narrow_float(dtype: DType) -> bool:
    return is_float(dtype) and dtype.itemsize == 2


def literal(value: Any) -> Array:
    """Make an array in which Python's integers are INT64. NumPy 1 on Windows would take INT32."""
    array = np.array(value)
    is_plain = array.dtype.kind == "i" and not hasattr(value, "dtype")
    return array.astype(np.int64) if is_plain else array


def cast(array: Array, dtype: Any) -> Array:
    """Convert as hardware would: overflow gives inf, without a warning."""
    if array.dtype == np.float16 and array.size >= _EVERY_FP16.size and dtype == np.float32:
        return _fp16_by_table(array)
    with np.errstate(all="ignore"):
        return array.astype(dtype, copy=False)


def _fp16_by_table(array: Array) -> Array:
    """NumPy converts FP16 in software, and subnormals, as after a Softmax, ten times slower."""
    bits, result = array.reshape(-1).view(np.uint16), np.empty(array.size, np.float32)

    def convert(first: int) -> None:
        for at in range(first, min(first + _WORTH_A_THREAD, bits.size), step := _EVERY_FP16.size):
            _EVERY_FP16.take(bits[at : at + step], out=result[at : at + step], mode="wrap")

    with ThreadPoolExecutor(_THREADS) as threads:
        starts = range(0, bits.size, _WORTH_A_THREAD)
        list((threads.map if len(starts) > 1 else map)(convert, starts))
    return result.reshape(array.shape)


def total_bytes(tensors: Mapping[str, Array]) -> int:
    return sum(array.nbytes for array in tensors.values())


def in_common(expected: Mapping[str, Array], actual: Mapping[str, Array]) -> Tensors:
    """Take those of `actual` that are expected too, in that order, and widen them."""
    return widened({name: actual[name] for name in expected if name in actual})


def widened(tensors: Mapping[str, Array]) -> Tensors:
    """The same values, with FP16 and BF16 as FP32."""
    return {
        name: cast(array, np.float32) if is_narrow_float(array.dtype) else array
        for name, array in tensors.items()
    }


def identical(first: Mapping[str, Array], second: Mapping[str, Array]) -> bool:
    """Whether two results hold the same values, with NaN equal to NaN."""
    left, right = widened(first), widened(second)
    return left.keys() == right.keys() and all(
        np.array_equal(array, right[name], equal_nan=array.dtype.kind == "f")
        for name, array in left.items()
    )


def as_bytes(array: Array) -> Array:
    """Its elements in C order, as UINT8. No copy is made of a contiguous array."""
    return np.ascontiguousarray(array).reshape(-1).view(np.uint8)


def seek_aligned(file: IO[bytes], alignment: int) -> int:
    """Move on to the next multiple, where an array can be mapped from, and return it."""
    return file.seek(-(-file.tell() // alignment) * alignment)


def shapes_of(tensors: Mapping[str, Array]) -> dict[str, Shape]:
    return {name: array.shape for name, array in tensors.items()}


def first_shapes(shapes: Mapping[str, Shape], most: int = 4) -> str:
    """Name the first few shapes, as in "x 1x8, mask 1x9"."""
    return ", ".join(f"{name} {format_shape(x)}" for name, x in list(shapes.items())[:most])


def format_shape(shape: Sequence[object]) -> str:
    return "x".join("?" if size is None else str(size) for size in shape) or "scalar"
