"""TensorRT's calibration cache: a header, then each tensor's scale as a big-endian FP32 in hex."""

import math
import re
import struct
from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph, walk
from trt_bisect.prose import shortened

HEADER = re.compile(r"TRT-\d+-(EntropyCalibration2|EntropyCalibration|MinMaxCalibration)")
_ENTRY = re.compile(r"(.+):\s*([0-9a-fA-F]{1,8})")
# The parser's own names, for tensors inside a node.
_INNER = re.compile(r"\(Unnamed |^ONNXTRT_")


@dataclass(frozen=True)
class Calibration:
    header: str
    scales: Mapping[str, float]
    """Of the model's own tensors."""
    cache: bytes = field(default=b"", repr=False)
    """All of it, for TensorRT's calibrator. The names of inner tensors fit only the whole model."""
    has_inner_scales: bool = False
    tensor_count: int = 0
    """In the whole model, to tell that from a subgraph or a patched model."""

    def corrected(self, scales: Mapping[str, float]) -> "Calibration":
        """Replace some scales, in the cache too."""
        entries = map(_ENTRY.fullmatch, self.cache.decode().splitlines()[1:])
        every = {each[1]: _scale(each[2]) for each in entries if each} or dict(self.scales)
        cache = as_cache(self.header, every | dict(scales))
        return replace(self, scales={**self.scales, **scales}, cache=cache)


def _scale(digits: str) -> float:
    return float(struct.unpack(">f", bytes.fromhex(digits.zfill(8)))[0])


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
        entry = _ENTRY.fullmatch(line)
        is_cut_off = entry and len(entry[2]) < 8 and data.endswith(line.encode())
        if not entry or (is_cut_off and line is entries[-1]):
            raise BisectError(
                f"{origin} is damaged at {shortened(line, 80)!r}. "
                "Each line must be a tensor's name, a colon "
                "and its scale as eight hex digits. Correct it, or calibrate again."
            )
        found[entry[1]] = _scale(entry[2])
    known = tensor_names(graph)
    named = [name for name in found if name in known]
    inner = {f"{node.name}_output" for node in graph.nodes}
    foreign = [n for n in found if n not in known and n not in inner and not _INNER.search(n)]
    ends = {*graph.inputs, *graph.outputs}
    # Many models have the same names at their ends.
    fits_only_ends = ends.issuperset(named) and len(found) > len(named) + 2 * len(graph.nodes)
    if len(named) <= len(foreign) or fits_only_ends:
        lacking = f"The model has no tensor '{foreign[0]}'. " if foreign else ""
        raise BisectError(
            f"{origin} is not for this model: only {len(named)} of its {len(found)} tensors are "
            f"the model's. {lacking}Give the model's own cache, or calibrate again."
        )
    scales = {name: found[name] for name in named if 0 < found[name] < math.inf}
    if not scales or any(scale < 0 for scale in found.values()):
        raise BisectError(f"{origin} has a negative scale, or none above 0. Calibrate again.")
    return Calibration(header, scales, as_cache(header, found), len(named) < len(found), len(known))


def as_cache(header: str, scales: Mapping[str, float]) -> bytes:
    lines = (f"{name}: {struct.pack('>f', scale).hex()}" for name, scale in scales.items())
    return "\n".join([header, *lines, ""]).encode()


def tensor_names(graph: Graph) -> set[str]:
    nodes = walk.every_node(graph.model)
    return {*graph.inputs, *(name for x in nodes for name in (*x.input, *x.output) if name)}
