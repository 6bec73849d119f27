"""Models of one plugin, and NumPy versions of what those compute."""

import numpy as np
from onnx import ValueInfoProto, helper

from tests.models import normal
from trt_bisect.graph.cut import declare


def plugin_model(op, inputs, outputs, opset=11, **attributes):
    """`outputs` is a count, or the arrays whose types and shapes they have."""
    if isinstance(outputs, int):
        results = [ValueInfoProto(name=f"out{n}") for n in range(outputs)]
    else:
        results = [declare(f"out{n}", x, x.shape) for n, x in enumerate(outputs)]
    names = [each.name for each in results]
    node = helper.make_node(op, inputs, names, "plugin", domain="TRT", **attributes)
    given = [declare(name, x, x.shape) for name, x in inputs.items()]
    opsets = [helper.make_opsetid("", opset), helper.make_opsetid("TRT", 1)]
    graph = helper.make_graph([node], "graph", given, results)
    return helper.make_model(graph, opset_imports=opsets, ir_version=8)


def overlap(one, other):
    (a, b), (c, d) = (np.sort(each.reshape(2, 2), 0) for each in (one, other))
    shared = np.clip(np.minimum(b, d) - np.maximum(a, c), 0, None).prod()
    return shared and shared / ((b - a).prod() + (d - c).prod() - shared)


def greedy(boxes, scores, least, most_overlap, rows, background, is_agnostic):
    """`boxes` are corners, as [images, anchors, 1 or classes, 4]."""
    images = len(scores)
    count, classes = np.zeros((images, 1), "i4"), np.zeros((images, rows), "i4")
    corners, best = np.zeros((images, rows, 4), "f"), np.zeros((images, rows), "f")
    for n in range(images):
        for anchor, label in sorted(np.ndindex(scores.shape[1:]), key=lambda x: -scores[n][x]):
            box, row = boxes[n, anchor, label % boxes.shape[2]], count[n, 0]
            rivals = (corners[n, k] for k in range(row) if is_agnostic or classes[n, k] == label)
            is_wanted = scores[n, anchor, label] >= least and label != background and row < rows
            if is_wanted and all(overlap(box, each) < most_overlap for each in rivals):
                corners[n, row], best[n, row], classes[n, row] = (
                    box,
                    scores[n, anchor, label],
                    label,
                )
                count[n] += 1
    return count, corners, best, classes


def efficient_nms(boxes, scores, anchors=None, **given):
    boxes = boxes.reshape(*boxes.shape[:2], -1, 2, 2)
    anchors = None if anchors is None else anchors.reshape(len(anchors), -1, 1, 2, 2)
    if given["box_coding"]:
        centre, size = boxes[..., 0, :], boxes[..., 1, :]
        if anchors is not None:
            centre = centre * anchors[..., 1, :] + anchors[..., 0, :]
            size = np.exp(size) * anchors[..., 1, :]
        boxes = np.stack([centre - size / 2, centre + size / 2], -2)
    elif anchors is not None:
        boxes = np.sort(boxes, -2) + np.sort(anchors, -2)
    return greedy(
        boxes.reshape(*boxes.shape[:3], 4),
        1 / (1 + np.exp(-scores)) if given["score_activation"] else scores,
        given["score_threshold"],
        given["iou_threshold"],
        given["max_output_boxes"],
        given["background_class"],
        given.get("class_agnostic"),
    )


def detector_case(seed, may_be_agnostic=True):
    """Give a seeded EfficientNMS_TRT, its inputs and its outputs."""
    rng = np.random.default_rng(seed)
    images, anchors, classes = rng.integers(1, 4), rng.integers(3, 40), rng.integers(2, 5)
    each = [(), (1,), (classes,)][rng.integers(3)]
    inputs = {
        "boxes": rng.random((images, anchors, *each, 4), "f"),
        "scores": rng.random((images, anchors, classes), "f"),
    }
    if rng.integers(2):
        inputs["anchors"] = rng.random((rng.choice([1, images]), anchors, 4), "f")
    settings = {
        "score_threshold": rng.choice([0.001, 0.05, 0.6, 0.99]),  # The first has its own kernel.
        "iou_threshold": rng.uniform(0.1, 0.7),
        "max_output_boxes": int(rng.choice([1, 7, 60])),
        "background_class": int(rng.integers(-1, 2)),
        "score_activation": int(rng.integers(2)),
        "box_coding": int(rng.integers(2)),
    } | ({"class_agnostic": 1} if rng.integers(2) and may_be_agnostic else {})
    outputs, opset = efficient_nms(*inputs.values(), **settings), int(rng.choice([11, 13, 18]))
    return plugin_model("EfficientNMS_TRT", inputs, outputs, opset, **settings), inputs, outputs


def attention_case():
    rng = np.random.default_rng(0)
    inputs = {
        "value": normal(2, 26, 3, 4),
        "shapes": np.int32([[4, 5], [3, 2]]),
        "starts": np.int32([0, 20]),
        "places": rng.uniform(-0.3, 1.3, (2, 5, 3, 2, 6, 2)).astype("f"),
        "weights": rng.random((2, 5, 3, 2, 6), "f"),
    }
    outputs = [np.empty((2, 5, 3, 4), "f")]
    return plugin_model("MultiscaleDeformableAttnPlugin_TRT", inputs, outputs), inputs
