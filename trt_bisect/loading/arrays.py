"""Read and write named arrays, never through pickle."""

import zipfile
import zlib
from collections.abc import Mapping
from io import BytesIO
from pathlib import Path
from tokenize import TokenError
from typing import IO, Any

import numpy as np

from trt_bisect.errors import BisectError
from trt_bisect.loading.files import opened
from trt_bisect.loading.limits import check_array
from trt_bisect.tensors import BFLOAT16, Array, Tensors


def as_array(value: Any, role: str) -> Array:
    """A contiguous copy, so that the user's own array is never changed."""
    try:
        if hasattr(value, "detach"):  # PyTorch, which cannot hand BF16 to NumPy.
            value = value.detach().cpu()
            if str(value.dtype) == "torch.bfloat16":
                value = np.asarray(value.float()).astype(BFLOAT16)
        elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
            value = value.get()
        array = np.asarray(value)
    except (TypeError, ValueError, RuntimeError) as error:
        raise BisectError(f"{role} is not an array ({error}). Give a NumPy array.") from None
    check_array(role, array.shape, array.itemsize)  # A broadcast view takes no room until now.
    return array.copy(order="C")


def read_arrays(path: Path, role: str) -> Tensors | Array:
    """The arrays of an .npz file, or the one array of an .npy file."""
    with opened(path, role) as file:
        return parse_arrays(file, str(path))


def parse_arrays(file: IO[bytes], origin: str) -> Tensors | Array:
    file = file if file.seekable() else BytesIO(file.read())
    try:
        if file.read(2) != b"PK":
            return _parse_array(file, origin)
        with zipfile.ZipFile(file) as archive:
            return {
                name.removesuffix(".npy"): _parse_array(archive.open(name), f"'{name}' in {origin}")
                for name in archive.namelist()
            }
    except (ValueError, EOFError, RuntimeError, TokenError, zipfile.BadZipFile, zlib.error):
        raise BisectError(
            f"{origin} is not a whole .npy or .npz file of plain arrays. "
            "Save them with numpy.savez(path, name=array)."
        ) from None


def _parse_array(file: IO[bytes], origin: str) -> Array:
    """NumPy takes the memory that the header asks for before it reads any data."""
    npy = np.lib.format
    file.seek(0)
    is_first = npy.read_magic(file) == (1, 0)
    shape, _, dtype = (npy.read_array_header_1_0 if is_first else npy.read_array_header_2_0)(file)
    check_array(origin, shape, dtype.itemsize)
    file.seek(0)
    return npy.read_array(file, allow_pickle=False)


def storable(array: Array) -> Array:
    """NumPy's format has no BF16, and holds objects only through pickle."""
    if array.dtype == BFLOAT16:
        return array.astype(np.float32)
    return array.astype(str) if array.dtype == object else array


def write_arrays(path: Path, tensors: Mapping[str, Array]) -> None:
    """Write an .npz file. `numpy.savez` would take a tensor named "file" for its own argument."""
    with zipfile.ZipFile(path, "w") as archive:
        for name, array in tensors.items():
            with archive.open(name + ".npy", "w", force_zip64=True) as file:
                np.lib.format.write_array(file, storable(array), allow_pickle=False)
