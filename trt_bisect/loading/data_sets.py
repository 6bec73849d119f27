"""Read ONNX's own test data: `test_data_set_N` folders of `input_N.pb` and `output_N.pb`."""

import re
from collections.abc import Collection
from pathlib import Path

from google.protobuf.message import DecodeError
from onnx import TensorProto, numpy_helper

from trt_bisect.errors import BisectError
from trt_bisect.graph import external
from trt_bisect.loading.files import read_file
from trt_bisect.loading.limits import check_array
from trt_bisect.tensors import Array, Tensors


def read_sets(folder: Path, kind: str, names: Collection[str]) -> list[Tensors]:
    """From one such folder, or the one above several. `kind` is "input" or "output"."""
    sets = []
    for each in _numbered(folder, "test_data_set_", "") or [folder]:
        files = _numbered(each, f"{kind}_", ".pb")
        if not files or len(files) > len(names):
            raise BisectError(
                f"{each} holds {len(files)} files named {kind}_N.pb, and the model's {kind}s are "
                f"{list(names)}. Give its test_data_set folder, or an .npz file."
            )
        found = [read_tensor(file, kind) for file in files]
        # ONNX's own runner goes by position, so many files have no name or a stale one.
        is_named = len({name for name, _ in found}.intersection(names)) == len(found)
        arrays = (array for _, array in found)
        sets.append(dict(found if is_named else zip(names, arrays, strict=False)))
    return sets


def read_tensor(path: Path, role: str) -> tuple[str, Array]:
    try:
        tensor = TensorProto.FromString(read_file(path, role))
        if external.is_external(tensor):
            raise ValueError("its data lies in another file")
        check_array(str(path), tensor.dims, 1)
        return tensor.name, numpy_helper.to_array(tensor)
    except (DecodeError, ValueError, TypeError, KeyError) as error:
        raise BisectError(
            f"{path} is not a whole ONNX tensor ({error}). Save it again, or give an .npy file."
        ) from None


def _numbered(folder: Path, start: str, end: str) -> list[Path]:
    found = ((re.fullmatch(rf"{start}(\d+){end}", x.name), x) for x in folder.glob(f"{start}*"))
    return [path for _, path in sorted((int(match[1]), path) for match, path in found if match)]
