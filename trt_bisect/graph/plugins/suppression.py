"""Define the plugins that end a detector. Each gives a count, boxes, scores and classes."""

from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from trt_bisect.graph.plugins.writer import Undefined, Writer

# EfficientNMS looks only at so many of the best scores. Its README says 4096, and its code this.
_MOST_CANDIDATES = 5000
# Below any threshold that the plugins take.
_OUT = -1.0
_MOST_BITS_THAT_ROUND_SCORES = 10


class _Candidates(NamedTuple):
    """The best scores of each image, each with its box and class."""

    scores: str
    """As [images, candidates]."""
    anchors: str
    classes: str


def efficient_nms(w: Writer) -> list[str]:
    scores = _without_background(w, w.setting("background_class"), w.setting("score_activation"))
    classes, flat = w.length(scores, 2), w.Reshape(scores, [0, -1])
    best, places = w.largest(flat, _least(w, w.length(flat, 1), _MOST_CANDIDATES))
    found = _Candidates(best, w.Div(places, classes), w.Mod(places, classes))
    boxes = _corners(w, _boxes_of(w, found, scores), found)
    # The plugin keeps a score that equals its threshold, and drops an overlap that does.
    least, overlap = (_just_below(w.setting(f"{x}_threshold")) for x in ("score", "iou"))
    groups = None if w.setting("class_agnostic", 0) else classes
    *results, labels = _suppress(
        w, found, boxes, groups, w.setting("max_output_boxes"), least, overlap
    )
    return [*results, w.Cast(w.Where(w.Less(labels, 0), 0, labels), to=TensorProto.INT32)]


def batched_nms(w: Writer) -> list[str]:
    # For pixels, its overlap of two boxes that lie apart is not 0, which ONNX's op cannot say.
    if (
        not w.setting("isNormalized")
        or 0 < w.setting("scoreBits", 0) <= _MOST_BITS_THAT_ROUND_SCORES
    ):
        raise Undefined
    scores = _without_background(w, w.setting("backgroundLabelId"), False)
    best, anchors = w.largest(
        w.Transpose(scores, perm=[0, 2, 1]), _least(w, w.length(scores, 1), w.setting("topK"))
    )
    classes = w.length(scores, 2)
    labels = w.Expand(w.Reshape(w.count_to(classes), [-1, 1]), w.Shape(best))
    found = _Candidates(*(w.Reshape(each, [0, -1]) for each in (best, anchors, labels)))
    thresholds = w.setting("scoreThreshold"), w.setting("iouThreshold")
    count, boxes, kept, labels = _suppress(
        w, found, _boxes_of(w, found, scores), classes, w.setting("keepTopK"), *thresholds
    )
    boxes = w.Min(w.Max(boxes, 0.0), 1.0) if w.setting("clipBoxes", 1) else boxes
    count = count if "Dynamic" in w.node.op_type else w.Reshape(count, [-1])
    return [count, boxes, kept, w.as_float(labels)]


def _without_background(w: Writer, background: int, are_logits: bool) -> str:
    """Give the scores as [images, anchors, classes]."""
    scores = w.Reshape(w.node.input[1], [0, 0, -1])
    scores = w.Sigmoid(scores) if are_logits else scores
    if background < 0:
        return scores
    return w.Where(w.Equal(w.count_to(w.length(scores, 2)), background), _OUT, scores)


def _boxes_of(w: Writer, found: _Candidates, scores: str) -> str:
    """Take each candidate's box. An anchor has one for all classes, or one for each."""
    boxes = w.Reshape(w.node.input[0], [0, -1, 4])
    each = w.Div(w.length(boxes, 1), w.length(scores, 1))
    return _rows(w, boxes, w.Add(w.Mul(found.anchors, each), w.Mod(found.classes, each)))


def _corners(w: Writer, boxes: str, found: _Candidates) -> str:
    """Decode boxes against any anchors, and give them by two corners."""

    def halves(tensor: str) -> tuple[str, str]:
        return w.Gather(tensor, [0, 1], axis=2), w.Gather(tensor, [2, 3], axis=2)

    def in_order(tensor: str) -> str:
        return w.join(w.Min(*halves(tensor)), w.Max(*halves(tensor)), axis=2)

    anchors = None
    if any(w.node.input[2:]):
        for_each_image = w.Expand(w.node.input[2], w.join(w.length(boxes, 0), [1, 1]))
        anchors = _rows(w, for_each_image, found.anchors)
    if not w.setting("box_coding"):
        return w.Add(in_order(boxes), in_order(anchors)) if anchors else boxes
    centre, size = halves(boxes)
    if anchors:
        origin, unit = halves(anchors)
        centre, size = w.Add(w.Mul(centre, unit), origin), w.Mul(unit, w.Exp(size))
    half = w.Mul(size, 0.5)
    return w.join(w.Sub(centre, half), w.Add(centre, half), axis=2)


def _suppress(
    w: Writer,
    found: _Candidates,
    boxes: str,
    classes: str | None,
    most: int,
    least_score: float,
    most_overlap: float,
) -> list[str]:
    """Keep the best candidates that no better one overlaps, within each of so many `classes`.

    The results have `most` rows. Those past the count are 0, with the class -1.
    """
    scores = w.Reshape(found.scores, [0, 1, -1])
    if classes:
        is_own = w.Equal(
            w.Reshape(found.classes, [0, 1, -1]), w.Reshape(w.count_to(classes), [-1, 1])
        )
        scores = w.Where(is_own, scores, _OUT)
    wide = (w.Cast(each, to=TensorProto.FLOAT) for each in (boxes, scores))
    limits = (w.constant([each], np.float32) for each in (most_overlap, least_score))
    chosen = w.Gather(w.NonMaxSuppression(*wide, [most], *limits), [0, 2], axis=1)
    nothing = w.Expand(_OUT, w.Shape(found.scores))
    kept = w.ScatterND(nothing, chosen, w.GatherND(found.scores, chosen))
    # There may be fewer candidates than rows.
    padded = w.join(kept, w.Expand(_OUT, w.join(w.length(kept, 0), [most])), axis=1)
    best, places = w.largest(padded, [most])
    is_found = w.Greater(best, _OUT / 2)  # The error bound's noise moves the padding too.
    places = w.Where(is_found, places, 0)
    count = w.MatMul(
        w.Cast(is_found, to=TensorProto.FLOAT), w.constant(np.ones((most, 1)), np.float32)
    )
    return [
        w.Cast(count, to=TensorProto.INT32),
        w.Where(w.Reshape(is_found, [0, most, 1]), _rows(w, boxes, places), 0.0),
        w.Where(is_found, best, 0.0),
        w.Where(is_found, w.GatherElements(found.classes, places, axis=1), -1),
    ]


def _rows(w: Writer, boxes: str, places: str) -> str:
    return w.GatherElements(boxes, w.Tile(w.Reshape(places, [0, 0, 1]), [1, 1, 4]), axis=1)


def _least(w: Writer, length: str, limit: int) -> str:
    return w.Where(w.Less(length, [limit]), length, [limit])  # Min takes integers only from 12.


def _just_below(number: float) -> float:
    return float(np.nextafter(np.float32(number), np.float32(-np.inf)))
