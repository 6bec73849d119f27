"""Small detectors with many near ties, in the forms in which exporters end them."""

import numpy as np
import onnx

from tests import targets
from tests.models import normal, parse

_HEAD = """logits = MatMul(x, to_scores) all_scores = Sigmoid(logits)
    corners = MatMul(x, to_boxes) unit = Sigmoid(corners) all_boxes = Mul(unit, pixels)
    best = ReduceMax<axes=[2], keepdims=0>(all_scores)"""
_TOP = "scores, at = TopK(best, k) column = Unsqueeze(at, last)"
_BOXES = "boxes = GatherND<batch_dims=1>(all_boxes, column)"
_ROWS = f"""{_TOP} {_BOXES} each = GatherND<batch_dims=1>(all_scores, column)
    label = ArgMax<axis=2>(each) as_float = Cast<to=1>(label) score = Unsqueeze(scores, last)
    rows = Concat<axis=2>(boxes, score, as_float)"""
_NMS = """by_class = Transpose<perm=[0, 2, 1]>(all_scores)
    kept = NonMaxSuppression(all_boxes, by_class, most, overlap, least)"""
ENDINGS = {
    "indices": ("int64[b, n] at", _TOP),
    "indices and boxes": ("int64[b, n] at, float[b, n, 4] boxes", f"{_TOP} {_BOXES}"),
    "boxes": ("float[b, n, 4] boxes", f"{_TOP} {_BOXES}"),
    "boxes and scores": ("float[b, n, 4] boxes, float[b, n] scores", f"{_TOP} {_BOXES}"),
    "rows": ("float[b, n, 6] rows", _ROWS),
    "columns first": ("float[b, 6, n] y", f"{_ROWS} y = Transpose<perm=[0, 2, 1]>(rows)"),
    "the start of a sort": (
        "float[b, n, 4] boxes",
        f"""scores, at = TopK(best, anchors) first = Slice(at, zero, k, one)
        column = Unsqueeze(first, last) {_BOXES}""",
    ),
    "over all classes": (
        "int64[b, n] labels, float[b, n, 4] boxes, float[b, n] scores",
        f"""flat = Flatten(all_scores) scores, at = TopK(flat, k) labels = Mod(at, classes)
        anchor = Div(at, classes) column = Unsqueeze(anchor, last) {_BOXES}""",
    ),
    "two stages": (
        "float[b, n, 4] y, float[b, n] top",
        f"""scores, at = TopK(best, twice) column = Unsqueeze(at, last) {_BOXES}
        each = GatherND<batch_dims=1>(all_scores, column) flat = Flatten(each)
        top, again = TopK(flat, k) row = Div(again, classes) place = Unsqueeze(row, last)
        y = GatherND<batch_dims=1>(boxes, place)""",
    ),
    "NMS": ("int64[n, 3] kept", _NMS),
    "boxes by NMS": (
        "float[n, 4] boxes",
        f"{_NMS} place = Gather<axis=1>(kept, ends) boxes = GatherND(all_boxes, place)",
    ),
}


def detector(ending, *, seed=0, batch=2, anchors=1000, k=60, classes=5):
    """The model and an input for it."""
    outputs, nodes = ENDINGS[ending]
    weights = {
        "to_scores": normal(32, classes, seed=seed) / 8,
        "to_boxes": normal(32, 4, seed=seed + 1) / 6,
        "pixels": np.float32(640),
        "overlap": np.float32([0.5]),
        "least": np.float32([0.7]),
        "ends": [0, 2],
    }
    numbers = {"k": k, "twice": 2 * k, "most": k // 4, "anchors": anchors, "classes": classes}
    weights |= {name: [x] for name, x in (numbers | {"last": -1, "zero": 0, "one": 1}).items()}
    graph = f"(float[{batch}, {anchors}, 32] x) => ({outputs}) {{ {_HEAD} {nodes} }}"
    used = {name: x for name, x in weights.items() if f"{name}" in graph}
    return parse(graph, **used), normal(batch, anchors, 32, seed=seed + 2)


def outputs_of(model, inputs, target=targets.fp16):
    """What a target gives for the model's own outputs."""
    given = target(onnx.ModelProto.FromString(model.SerializeToString()), inputs, None)
    return {value.name: given[value.name] for value in model.graph.output}
