import numpy as np

from tests.rewrites.draws import (
    Drawn,
    Weight,
    any_axis,
    data,
    either,
    fed,
    floats,
    opset_for,
    pick,
    random_shape,
)
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import layout


@checks(layout.slice_as_gather)
def test_slice(rng):
    shape = random_shape(rng)
    axes = rng.permutation(len(shape))[: rng.integers(len(shape)) + 1] - pick(rng, 0, len(shape))
    starts, ends = (either(rng, rng.integers(-7, 7, len(axes)), ()) for _ in range(2))
    rest = [Weight(axes), Weight(rng.choice([1, 2, -1, -2], len(axes)))][: pick(rng, 0, 1, 2, 2)]
    return Drawn("Slice", [fed(rng, data(rng, shape)), starts, ends, *rest], {}, opset_for(rng))


@checks(layout.split_as_slices)
def test_split(rng):
    x, axis = fed(rng, data(rng, (6, pick(rng, 0, 2), 6))), {"axis": pick(rng, None, -1)}
    return pick(
        rng,
        Drawn("Split", [x], axis | {"split": pick(rng, None, [1, 2, 3])}, 11, outputs=3),
        Drawn("Split", [x, either(rng, np.array([4, 0, 2]))], axis, 13, outputs=3),
        Drawn("Split", [fed(rng, data(rng, 7))], axis | {"num_outputs": 3}, 18, outputs=3),
    )


@checks(layout.concat_pairwise, layout.concat_by_padding)
def test_concat(rng):
    shape, parts = list(random_shape(rng, may_be_empty=False)), []
    axis, dtype = any_axis(rng, shape), pick(rng, "f4", "f2", "i4")
    for _ in range(rng.integers(2, 5)):
        shape[axis] = int(rng.integers(not parts, 4))
        x = data(rng, shape, dtype)
        parts.append(fed(rng, x if dtype == "i4" else np.where(x > 9, np.nan, x)))
    return Drawn("Concat", parts, {"axis": axis}, opset_for(rng))


@checks(layout.tile_by_gather, layout.expand_by_broadcast)
def test_tile_and_expand(rng):
    shape, op = random_shape(rng), pick(rng, "Tile", "Expand")
    x = data(rng, shape, pick(rng, None, None, "?"))
    counts = (
        rng.integers(0, 4, len(shape)) if op == "Tile" else [2, *(pick(rng, 1, n) for n in shape)]
    )
    return Drawn(op, [fed(rng, x), either(rng, np.array(counts), ())], {}, opset_for(rng))


@checks(layout.blocks_by_transpose)
def test_blocks(rng):
    (n, c, h, w), block = random_shape(rng, 4, 4), pick(rng, 2, 3)
    op, shape, mode = pick(
        rng,
        ("DepthToSpace", (n, c * block**2, h, w), pick(rng, None, "CRD")),
        ("SpaceToDepth", (n, c, h * block, w * block), None),
    )
    settings = {"blocksize": block, "mode": mode}
    return Drawn(op, [fed(rng, floats(rng, shape))], settings, opset_for(rng, shape))


@checks(layout.reverse_by_gather)
def test_reverse_sequence(rng):
    shape, time = random_shape(rng, 2, may_be_empty=False), pick(rng, 0, 1)
    counts = either(rng, rng.integers(1, shape[time] + 1, shape[1 - time]))
    settings = {"time_axis": time, "batch_axis": 1 - time}
    return Drawn("ReverseSequence", [fed(rng, data(rng, shape)), counts], settings, opset_for(rng))


@checks(layout.col2im_by_gather)
def test_col2im(rng):
    rank = pick(rng, 2, 2, 3)
    image, pads = rng.integers(3, 6, rank), rng.integers(0, 2, (2, rank))
    block, strides, dilations = rng.integers(1, 3, (3, rank))
    steps = (image + pads.sum(0) - dilations * (block - 1) - 1) // strides + 1
    x = fed(rng, floats(rng, (2, 2 * block.prod(), steps.prod())))
    settings = {"pads": pads.ravel(), "strides": strides, "dilations": dilations}
    # ONNX Runtime misplaces elements in some images of three axes.
    return Drawn("Col2Im", [x, Weight(image), Weight(block)], settings, 18, by_evaluator=rank > 2)
