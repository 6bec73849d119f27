"""Write a model so that it stands alone, whatever its size."""

from pathlib import Path

from onnx import ModelProto

from trt_bisect.graph import edit, external

# Weights are mapped from such a file, so each starts on a page.
_ALIGNMENT = 2**16


def write_model(model: ModelProto, path: Path) -> None:
    """External weights are copied into a file beside it, with ".data" added to the name."""
    if any(external.weights(model)):
        model = edit.copy(model)
        with path.with_name(path.name + ".data").open("wb") as file:
            for weight in external.weights(model):
                offset = file.seek(-(-file.tell() // _ALIGNMENT) * _ALIGNMENT)
                length = file.write(external.to_array(weight).reshape(-1).view("u1").data)
                del weight.external_data[:]
                entries = {"location": path.name + ".data", "offset": offset, "length": length}
                for key, value in entries.items():
                    weight.external_data.add(key=key, value=str(value))
    path.write_bytes(model.SerializeToString())
