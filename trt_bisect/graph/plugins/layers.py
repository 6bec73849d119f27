"""Define the plugins that stand inside a network."""

import itertools

from onnx import TensorProto

from trt_bisect.graph.plugins.writer import Writer


def group_normalisation(w: Writer) -> list[str]:
    x, scale, bias = w.node.input
    groups = w.setting("num_groups")
    ones, zeros = [1.0] * groups, [0.0] * groups
    grouped = w.Reshape(x, [0, groups, -1])
    normal = w.InstanceNormalization(grouped, ones, zeros, epsilon=w.setting("eps", 1e-5))
    scale, bias = (w.Reshape(w.as_float(each), [-1, 1]) for each in (scale, bias))
    by_channel = w.Reshape(normal, w.join([0], w.length(x, 1), [-1]))
    return [w.Reshape(w.Add(w.Mul(by_channel, scale), bias), w.Shape(x))]


def deformable_attention(w: Writer) -> list[str]:
    """Add up bilinear samples of each level's feature map. Outside a map, its values are 0."""
    value, shapes, starts, places, weights = w.node.input
    images, pixels, heads, depth = (w.length(value, axis) for axis in range(4))
    # The axes are the image, query, head, level and point.
    height, width = (
        w.Reshape(w.Gather(w.Cast(shapes, to=TensorProto.INT64), [axis], axis=1), [-1, 1])
        for axis in (0, 1)
    )
    image = w.Reshape(w.count_to(images), [-1, 1, 1, 1, 1])
    first = w.Add(w.Mul(image, pixels), w.Reshape(w.Cast(starts, to=TensorProto.INT64), [-1, 1]))
    head, table = w.Reshape(w.count_to(heads), [-1, 1, 1]), w.Flatten(value, axis=3)
    rows, columns = (
        _neighbours(w, w.Gather(places, slot, axis=5), size)
        for slot, size in ((1, height), (0, width))
    )
    total = None
    for (row, row_share), (column, column_share) in itertools.product(rows, columns):
        pixel = w.Add(first, w.Add(w.Mul(row, width), column))
        sampled = w.Gather(table, w.Add(w.Mul(pixel, heads), head))
        shares = w.Reshape(w.Mul(weights, w.Mul(row_share, column_share)), [0, 0, 0, 1, -1])
        term = w.MatMul(shares, w.Reshape(sampled, w.join([0, 0, 0, -1], depth)))
        total = w.Add(total, term) if total else term
    return [w.Reshape(total, [0, 0, 0, -1])]


def _neighbours(w: Writer, place: str, size: str) -> list[tuple[str, str]]:
    """Give the index and the share of both pixels around a place from 0 to 1, along one axis."""
    length = w.as_float(size)
    at = w.Sub(w.Mul(place, length), 0.5)
    low = w.Floor(at)
    found = []
    for pixel in (low, w.Add(low, 1.0)):
        is_inside = w.And(w.Greater(pixel, -1.0), w.Less(pixel, length))
        share = w.Where(is_inside, w.Sub(1.0, w.Abs(w.Sub(at, pixel))), 0.0)
        found.append((w.Cast(w.Where(is_inside, pixel, 0.0), to=TensorProto.INT64), share))
    return found
