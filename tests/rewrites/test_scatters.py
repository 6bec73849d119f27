import math

import numpy as np

from tests.rewrites.draws import Drawn, any_axis, data, either, fed, opset_for, pick, random_shape
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import gathers, scatters

SCATTERS = gathers.non_negative_indices, scatters.scatter_in_rounds, scatters.scatter_by_mask


def scatter(rng, op, shape, indices, count, settings):
    x, updates = (data(rng, each, "f4") for each in (shape, count))
    if settings["reduction"] in (None, "add") and updates.size:
        updates.flat[0] = pick(rng, np.inf, np.nan, 1)
    if pick(rng, 0, 0, 1):
        x, updates = (rng.integers(-3, 3, each, "i4") for each in (shape, count))
    opset = 18 if settings["reduction"] else opset_for(rng, count)
    operands = [fed(rng, x), either(rng, indices, range(indices.ndim - 1)), fed(rng, updates)]
    return Drawn(op, operands, settings, opset)


@checks(*SCATTERS, scatters.scatter_by_flat_indices)
def test_scatter_elements(rng):
    shape = random_shape(rng, 1, 3, may_be_empty=False)
    axis, kind = any_axis(rng, shape), pick(rng, None, None, "add", "mul", "max", "min")
    count = [pick(rng, size, size, int(rng.integers(1, size + 1))) for size in shape]
    indices = rng.integers(0, shape[axis], count) if kind else np.argsort(rng.random(count), axis)
    indices -= shape[axis] * rng.integers(0, 2, count)
    return scatter(rng, "ScatterElements", shape, indices, count, {"axis": axis, "reduction": kind})


@checks(*SCATTERS, scatters.scatter_as_elements)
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
