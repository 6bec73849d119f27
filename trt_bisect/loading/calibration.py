"""TensorRT's calibration cache: a header, then each tensor's scale as a big-endian FP32 in hex."""

import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field

from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph, walk

HEADER = re.compile(r"TRT-\d+-(EntropyCalibration2|EntropyCalibration|MinMaxCalibration)")
_ENTRY = re.compile(r"(.+):\s*([0-9a-fA-F]{1,8})")
# The parser's own names, for tensors inside a node.
_INNER = re.compile(r"\(Unnamed |^ONNXTRT_|_output$")


@dataclass(frozen=True)
class Calibration:
    header: str
    scales: Mapping[str, float]
    """Of the model's own tensors."""
    cache: bytes = field(default=b"", repr=False)
    """All of it, for TensorRT's calibrator. The names of inner tensors fit only the whole model."""
    has_inner_scales: bool = False


def read_cache(data: bytes, origin: str, graph: Graph) -> Calibration:
    lines = map(str.strip, data.decode("utf-8-sig", "replace").splitlines())
    header, *entries = [line for line in lines if line] or [""]
    if not HEADER.fullmatch(header):
        raise BisectError(
            f"{origin} is no calibration cache of an entropy or min-max calibrator. Give the text "
            "file that begins with a line such as TRT-8501-EntropyCalibration2."
        )
    found = {}
    for line in entries:
        if not (entry := _ENTRY.fullmatch(line)):
            raise BisectError(
                f"{origin} is damaged at {line[:80]!r}. Each line must be a tensor's name, a colon "
                "and its scale as eight hex digits. Correct it, or calibrate again."
            )
        found[entry[1]] = struct.unpack(">f", bytes.fromhex(entry[2].zfill(8)))[0]
    known = tensor_names(graph)
    named = [name for name in found if name in known]
    foreign = [name for name in found if name not in known and not _INNER.search(name)]
    if len(named) <= len(foreign):
        lacking = f"The model has no tensor '{foreign[0]}'. " if foreign else ""
        raise BisectError(
            f"{origin} is not for this model: only {len(named)} of its {len(found)} tensors are "
            f"the model's. {lacking}Give the model's own cache, or calibrate again."
        )
    scales = {name: found[name] for name in named if 0 < found[name] < math.inf}
    return Calibration(header, scales, as_cache(header, found), len(named) < len(found))


def as_cache(header: str, scales: Mapping[str, float]) -> bytes:
    lines = (f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items())
    return "\n".join([header, *lines, ""]).encode()


def tensor_names(graph: Graph) -> set[str]:
    nodes = walk.every_node(graph.model)
    return {*graph.inputs, *(name for x in nodes for name in (*x.input, *x.output) if name)}
