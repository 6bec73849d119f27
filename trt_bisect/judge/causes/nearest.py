"""Find the results of a nearest Resize for which rounding decides which element is read.

A position may fall exactly on the border between two elements. If FP32 cannot hold the scale, it
then depends on the order of the arithmetic which of them a runtime takes.
"""

from collections.abc import Callable, Mapping

import numpy as np
from onnx import NodeProto

from trt_bisect.graph import walk
from trt_bisect.tensors import Array

_ROUNDING: dict[bytes, Callable[[Array], Array]] = {
    b"floor": np.floor,
    b"ceil": np.ceil,
    b"round_prefer_floor": lambda at: np.ceil(at - 0.5),
    b"round_prefer_ceil": lambda at: np.floor(at + 0.5),
}
_OFFSETS = {b"asymmetric": 0.0, b"half_pixel": 0.5, b"pytorch_half_pixel": 0.5}
_SIZES = 3


def on_a_border(node: NodeProto, values: Mapping[str, Array]) -> Array:
    """Mark such elements in the result of a Resize that is given its sizes."""
    source, result = values[node.input[0]], values[node.output[0]]
    marked = np.zeros(result.shape, bool)
    offset = _OFFSETS.get(walk.attribute(node, "coordinate_transformation_mode", b"half_pixel"))
    rounded = _ROUNDING.get(walk.attribute(node, "nearest_mode", b"round_prefer_floor"))
    is_nearest = walk.attribute(node, "mode", b"nearest") == b"nearest"
    if not (is_nearest and rounded and any(node.input[_SIZES:]) and result.size) or offset is None:
        return marked
    for axis, (old, new) in enumerate(zip(source.shape, result.shape, strict=True)):
        at = np.arange(new, dtype=np.float32) + offset
        ways = (at / np.float32(new / old), at * np.float32(old / new), at * old / new)
        places = np.clip([rounded(each - offset) for each in ways], 0, old - 1)
        np.moveaxis(marked, axis, 0)[(places != places[0]).any(0)] = True
    return marked
