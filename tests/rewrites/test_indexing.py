import math

import numpy as np

from tests.rewrites.harness import Drawn, Fed, Weight, checks, fed, floats, pick, random_shape
from tests.rewrites.test_axes import any_axis
from trt_bisect.rewrites.ops import indexing


def data(rng, shape, dtype=None):
    return (9 * floats(rng, shape, "f4")).astype(dtype or pick(rng, "f4", "f2", "i4"))


def either(rng, array, may_vary=None):
    return pick(rng, Weight(array), fed(rng, array, may_vary))


def opset_for(rng, *shapes):
    """Before opset 14, no Reshape can be told to make an empty axis."""
    return pick(rng, 11, 13, 18, 23) if all(map(all, shapes)) else pick(rng, 14, 23)


@checks(indexing.non_negative_indices, indexing.gather_as_gather_nd, indexing.gather_as_slice)
def test_gather(rng):
    shape = random_shape(rng, may_be_empty=False)
    axis, count = any_axis(rng, shape), pick(rng, (), (1,), random_shape(rng, 1, 2))
    indices = rng.integers(-shape[axis], shape[axis], count, pick(rng, "i4", "i8"))
    operands = [fed(rng, data(rng, shape)), either(rng, indices)]
    return Drawn("Gather", operands, {"axis": axis}, opset_for(rng))


@checks(indexing.non_negative_indices, indexing.gather_by_flat_indices)
def test_gather_elements_and_nd(rng):
    shape = random_shape(rng, may_be_empty=False)
    x, axis = fed(rng, data(rng, shape)), any_axis(rng, shape)
    if pick(rng, 0, 1):
        count = [int(rng.integers(1, size + 1)) for size in shape]
        count[axis] = pick(rng, 0, 1, 7)
        indices = either(rng, rng.integers(-shape[axis], shape[axis], count, pick(rng, "i4", "i8")))
        return Drawn("GatherElements", [x, indices], {"axis": axis}, opset_for(rng, count))
    batch = axis % len(shape)
    sizes = np.array(shape[batch : rng.integers(batch, len(shape)) + 1])
    indices = rng.integers(-sizes, sizes, (*shape[:batch], *random_shape(rng, 0, 2), len(sizes)))
    operands = [x, either(rng, indices, range(indices.ndim - 1))]
    return Drawn("GatherND", operands, {"batch_dims": batch}, pick(rng, 12, 18))


SCATTERS = indexing.non_negative_indices, indexing.scatter_in_rounds, indexing.scatter_by_mask


def scatter(rng, op, shape, indices, count, settings):
    x, updates = (data(rng, each, "f4") for each in (shape, count))
    if settings["reduction"] in (None, "add") and updates.size:
        updates.flat[0] = pick(rng, np.inf, np.nan, 1)
    if pick(rng, 0, 0, 1):
        x, updates = (rng.integers(-3, 3, each, "i4") for each in (shape, count))
    opset = 18 if settings["reduction"] else opset_for(rng, count)
    operands = [fed(rng, x), either(rng, indices, range(indices.ndim - 1)), fed(rng, updates)]
    return Drawn(op, operands, settings, opset)


@checks(*SCATTERS, indexing.scatter_by_flat_indices)
def test_scatter_elements(rng):
    shape = random_shape(rng, 1, 3, may_be_empty=False)
    axis, kind = any_axis(rng, shape), pick(rng, None, None, "add", "mul", "max", "min")
    count = [pick(rng, size, size, int(rng.integers(1, size + 1))) for size in shape]
    indices = rng.integers(0, shape[axis], count) if kind else np.argsort(rng.random(count), axis)
    indices -= shape[axis] * rng.integers(0, 2, count)
    return scatter(rng, "ScatterElements", shape, indices, count, {"axis": axis, "reduction": kind})


@checks(*SCATTERS, indexing.scatter_as_elements)
def test_scatter_nd(rng):
    shape = random_shape(rng, 1, 3, may_be_empty=False)
    kind = pick(rng, None, None, "add", "mul", "max", "min")
    sizes = shape[: rng.integers(len(shape)) + 1]
    count = random_shape(rng, 0, 2) if kind else (int(rng.integers(math.prod(sizes) + 1)),)
    flat = rng.choice(math.prod(sizes), count, replace=bool(kind))
    indices = np.stack(np.unravel_index(flat, sizes), -1)
    indices -= sizes * rng.integers(0, 2, indices.shape)
    count += shape[len(sizes) :]
    return scatter(rng, "ScatterND", shape, indices, count, {"reduction": kind})


@checks(indexing.slice_as_gather)
def test_slice(rng):
    shape = random_shape(rng)
    axes = rng.permutation(len(shape))[: rng.integers(len(shape)) + 1] - pick(rng, 0, len(shape))
    starts, ends = (either(rng, rng.integers(-7, 7, len(axes)), ()) for _ in range(2))
    rest = [Weight(axes), Weight(rng.choice([1, 2, -1, -2], len(axes)))][: pick(rng, 0, 1, 2, 2)]
    return Drawn("Slice", [fed(rng, data(rng, shape)), starts, ends, *rest], {}, opset_for(rng))


@checks(indexing.split_as_slices)
def test_split(rng):
    x, axis = fed(rng, data(rng, (6, pick(rng, 0, 2), 6))), {"axis": pick(rng, None, -1)}
    return pick(
        rng,
        Drawn("Split", [x], axis | {"split": pick(rng, None, [1, 2, 3])}, 11, outputs=3),
        Drawn("Split", [x, either(rng, np.array([4, 0, 2]))], axis, 13, outputs=3),
        Drawn("Split", [fed(rng, data(rng, 7))], axis | {"num_outputs": 3}, 18, outputs=3),
    )


@checks(indexing.concat_pairwise, indexing.concat_by_padding)
def test_concat(rng):
    shape, parts = list(random_shape(rng, may_be_empty=False)), []
    axis, dtype = any_axis(rng, shape), pick(rng, "f4", "f2", "i4")
    for _ in range(rng.integers(2, 5)):
        shape[axis] = int(rng.integers(not parts, 4))
        x = data(rng, shape, dtype)
        parts.append(fed(rng, x if dtype == "i4" else np.where(x > 9, np.nan, x)))
    return Drawn("Concat", parts, {"axis": axis}, opset_for(rng))


@checks(indexing.pad_by_gather, indexing.pad_by_concat)
def test_pad(rng):
    shape, mode = rng.integers(5, 8, 3), pick(rng, None, None, "reflect", "edge", "wrap")
    x, opset = data(rng, shape), 19 if mode == "wrap" else opset_for(rng)
    axes = pick(rng, None, Weight([-1, 0])) if opset >= 18 else None
    pads = Weight(rng.integers(-1, 3, 4 if axes else 6))
    value = pick(rng, None, either(rng, np.array(3, x.dtype)))
    return Drawn("Pad", [fed(rng, x), pads, value, axes][: 3 + bool(axes)], {"mode": mode}, opset)


@checks(indexing.tile_by_gather, indexing.expand_by_broadcast)
def test_tile_and_expand(rng):
    shape, op = random_shape(rng), pick(rng, "Tile", "Expand")
    x = data(rng, shape, pick(rng, None, None, "?"))
    counts = (
        rng.integers(0, 4, len(shape)) if op == "Tile" else [2, *(pick(rng, 1, n) for n in shape)]
    )
    return Drawn(op, [fed(rng, x), either(rng, np.array(counts), ())], {}, opset_for(rng))


@checks(indexing.one_hot_by_comparison)
def test_one_hot(rng):
    shape = random_shape(rng, 1, 3)
    indices, depth = rng.integers(-6, 6, shape), either(rng, np.full(pick(rng, (), 1), 4), ())
    operands = [fed(rng, indices), depth, either(rng, data(rng, 2, pick(rng, "f4", "i8")), ())]
    return Drawn("OneHot", operands, {"axis": any_axis(rng, (*shape, 4))}, opset_for(rng))


@checks(indexing.diagonals_by_comparison)
def test_diagonals(rng):
    k, x = int(rng.integers(-3, 3)), data(rng, random_shape(rng, 2), pick(rng, "f4", "i8", "?"))
    settings = {"k": k, "dtype": pick(rng, None, 1, 7)}
    return pick(
        rng,
        Drawn("Trilu", [fed(rng, x), pick(rng, None, Weight(k), Fed(k))], {"upper": k % 2}),
        Drawn("EyeLike", [fed(rng, data(rng, random_shape(rng, 2, 2)))], settings, opset_for(rng)),
    )


@checks(indexing.blocks_by_transpose)
def test_blocks(rng):
    (n, c, h, w), block = random_shape(rng, 4, 4), pick(rng, 2, 3)
    op, shape, mode = pick(
        rng,
        ("DepthToSpace", (n, c * block**2, h, w), pick(rng, None, "CRD")),
        ("SpaceToDepth", (n, c, h * block, w * block), None),
    )
    settings = {"blocksize": block, "mode": mode}
    return Drawn(op, [fed(rng, floats(rng, shape))], settings, opset_for(rng, shape))


@checks(indexing.reverse_by_gather)
def test_reverse_sequence(rng):
    shape, time = random_shape(rng, 2, may_be_empty=False), pick(rng, 0, 1)
    counts = either(rng, rng.integers(1, shape[time] + 1, shape[1 - time]))
    settings = {"time_axis": time, "batch_axis": 1 - time}
    return Drawn("ReverseSequence", [fed(rng, data(rng, shape)), counts], settings, opset_for(rng))


@checks(indexing.col2im_by_gather)
def test_col2im(rng):
    rank = pick(rng, 2, 2, 3)
    image, pads = rng.integers(3, 6, rank), rng.integers(0, 2, (2, rank))
    block, strides, dilations = rng.integers(1, 3, (3, rank))
    steps = (image + pads.sum(0) - dilations * (block - 1) - 1) // strides + 1
    x = fed(rng, floats(rng, (2, 2 * block.prod(), steps.prod())))
    settings = {"pads": pads.ravel(), "strides": strides, "dilations": dilations}
    # ONNX Runtime misplaces elements in some images of three axes.
    return Drawn("Col2Im", [x, Weight(image), Weight(block)], settings, 18, by_evaluator=rank > 2)
