"""Read arrays from JSON: plain lists, and what Polygraphy and trtexec write."""

import base64
import io
import json
import math
import re
from pathlib import Path
from typing import Any

import numpy as np

from trt_bisect.errors import BisectError
from trt_bisect.loading.arrays import parse_arrays
from trt_bisect.loading.files import read_file
from trt_bisect.tensors import Array, Tensors

# C++ streams print these, which JSON does not allow. Strings are matched only to skip them.
_NON_FINITE = re.compile(r'"[^"\\]*(?:\\.[^"\\]*)*"|(-?)(nan(?:\(ind\))?|inf(?:inity)?)', re.I)
# trtexec prints this before the values of an output whose shape depends on the data.
_FINAL_SHAPE = re.compile(
    r'"dimensions" : "[^"]*"(\s*, "values" : \[ )'
    r"Final shape is ([^\n]*) reported by the output allocator\."
)
_CLASS, _OLD_MARK = "polygraphy_class", "polygraphy_serialized_json_type"


def read_json(path: Path, role: str) -> Any:
    """Polygraphy's arrays become NumPy's."""
    data = read_file(path, role)

    def as_object(pairs: list[tuple[str, Any]]) -> Any:
        fields = dict(pairs)
        if len(fields) < len(pairs):
            raise ValueError("an object has the same key twice")
        return _from_polygraphy(fields, path, role)

    try:
        text = _FINAL_SHAPE.sub(r'"dimensions" : "\2"\1', data.decode(json.detect_encoding(data)))
        text = _NON_FINITE.sub(_as_json, text)
        return json.loads(text, object_pairs_hook=as_object)
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise BisectError(
            f"{path} is not whole JSON ({error}). Write the {role} again, or give an .npz file."
        ) from None


def is_from_trtexec(content: Any) -> bool:
    first = content[0] if isinstance(content, list) and content else None
    return isinstance(first, dict) and isinstance(first.get("name"), str)


def from_trtexec(content: Any, path: Path) -> Tensors:
    try:
        return {entry["name"]: _printed(entry) for entry in content}
    except (ValueError, KeyError, TypeError) as error:
        raise BisectError(
            f"{path} is not a whole trtexec output file ({error}). "
            "Write it with `trtexec --exportOutput=FILE`, or give an .npz file."
        ) from None


def _printed(entry: dict[str, Any]) -> Array:
    shape = tuple(map(int, re.findall(r"\d+", str(entry["dimensions"]))))
    array = np.array(entry["values"])
    if array.dtype.kind not in "biuf":
        raise ValueError(f"the values of {entry['name']!r} are not numbers")
    if array.size != math.prod(shape):
        raise ValueError(f"{entry['name']!r} has {array.size} values for the shape {shape}")
    return array.reshape(shape)


def _from_polygraphy(fields: dict[str, Any], path: Path, role: str) -> Any:
    # Its early releases marked an object with a key of its own for each class.
    marks = (key for key, value in fields.items() if isinstance(value, str) and value == _OLD_MARK)
    kind = fields.get(_CLASS) or next(marks, "").removeprefix("__polygraphy_encoded_")
    if kind == "ndarray":
        text = fields["array"]
        is_plain = text.startswith(("\x93NUMPY", "PK\x03"))
        data = text.encode("latin-1") if is_plain else base64.b64decode(text, validate=True)
        loaded = parse_arrays(io.BytesIO(data), f"An array in {path}")
        return next(iter(loaded.values()), None) if isinstance(loaded, dict) else loaded
    if kind == "Tensor":
        raise BisectError(
            f"{path} holds PyTorch tensors, which are pickles and are never opened. "
            f"Save the {role} as NumPy arrays."
        )
    if kind in ("LazyArray", "LazyNumpyArray"):
        return fields["values"]
    if kind == "IterationResult":
        return fields["outputs"]
    if kind == "RunResults":
        return _results_of_tensorrt(fields["lst"], path)
    return fields


def _results_of_tensorrt(runners: list[list[Any]], path: Path) -> Any:
    chosen = [each for each in runners if each[0].startswith("trt")] or runners
    if len(chosen) != 1:
        names = [name for name, _ in runners]
        raise BisectError(f"{path} holds the results of {names}. Save those of one runner.")
    return chosen[0][1]


def _as_json(found: re.Match[str]) -> str:
    if found[2] is None:
        return found[0]
    return "NaN" if found[2].lower().startswith("nan") else f"{found[1]}Infinity"
