"""Write a model so that it stands alone, whatever its size."""

import os
from pathlib import Path

from onnx import ModelProto

from trt_bisect.graph import edit, external
from trt_bisect.report.files import new_file
from trt_bisect.tensors import as_bytes, seek_aligned

# Weights are mapped from such a file, so each starts on a page.
_ALIGNMENT = 2**16


def write_model(model: ModelProto, path: Path) -> None:
    """External weights are copied into a file beside it, with ".data" added to the name."""
    if any(external.weights(model)):
        model = edit.copy(model)
        data = path.with_name(path.name + ".data")
        with data.open("wb") as file:
            for weight in external.weights(model):
                offset = seek_aligned(file, _ALIGNMENT)
                file.write(as_bytes(external.to_array(weight)).data)
                external.point_at(weight, data, offset)
                external.set_folder(weight, None)
    path.write_bytes(model.SerializeToString())


def save_model(
    model: ModelProto, file: str | os.PathLike[str], overwrite: bool, given: frozenset[Path]
) -> Path:
    """Write a model to a file, whole or not at all, and never over one that the user has given."""
    with new_file(file, overwrite=overwrite, given=given) as draft:
        write_model(model, draft)
    return Path(file)
