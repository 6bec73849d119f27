"""Read and write named arrays, never through pickle."""

import io
import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from trt_bisect.errors import BisectError
from trt_bisect.loading.model import read_file
from trt_bisect.tensors import BFLOAT16, Array, Tensors


def as_array(value: Any, role: str) -> Array:
    """A contiguous copy, so that the user's own array is never changed."""
    if hasattr(value, "detach"):  # PyTorch
        value = value.detach().cpu()
    elif hasattr(value, "__cuda_array_interface__") and hasattr(value, "get"):  # CuPy
        value = value.get()
    try:
        return np.asarray(value).copy(order="C")
    except (TypeError, ValueError) as error:
        raise BisectError(f"{role} is not an array ({error}). Give a NumPy array.") from None


def read_arrays(path: Path, role: str) -> Tensors | Array:
    """The arrays of an .npz file, or the one array of an .npy file."""
    data = read_file(path, role)
    try:
        loaded = np.load(io.BytesIO(data), allow_pickle=False)
        if isinstance(loaded, np.ndarray):
            return loaded
        return {name: loaded[name] for name in loaded.files}
    except (ValueError, OSError, EOFError, zipfile.BadZipFile):
        raise BisectError(
            f"{path} is not a whole .npy or .npz file of plain arrays. "
            f"Save the {role} with numpy.savez(path, name=array)."
        ) from None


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
