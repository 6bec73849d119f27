import numpy as np

from tests.rewrites.draws import Drawn, data, either, fed, floats, pick
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import unpooling


@checks(unpooling.max_pool_with_indices)
def test_max_pool_with_indices(rng):
    count, opset = pick(rng, 1, 2, 2, 3), pick(rng, 12, 22)
    kernel = rng.integers(1, 4, count)
    settings = {
        "kernel_shape": kernel.tolist(),
        "strides": rng.integers(1, 4, count).tolist(),
        "pads": rng.integers([*kernel, *kernel]).tolist(),
        "dilations": pick(rng, None, [2] * count),
        "ceil_mode": pick(rng, 0, 1),
        "storage_order": pick(rng, 0, 0, 1),
    }
    shape = [pick(rng, 1, 2), pick(rng, 1, 3), *rng.integers(5, 9, count)]
    x = (data(rng, shape, "i4") // 6).astype(pick(rng, "f4", "f2", "i1"))  # With many ties.
    return Drawn("MaxPool", [fed(rng, x)], settings, opset, 2)


@checks(unpooling.max_unpool_as_scatter)
def test_max_unpool(rng):
    count = pick(rng, 1, 2, 3)
    x = floats(rng, [pick(rng, 1, 2), 2, *rng.integers(2, 4, count)])
    kernel, strides = rng.integers([[3], [1]], [[5], [3]], (2, count))
    pads = rng.integers(2, size=2 * count)
    sizes = (np.array(x.shape[2:]) - 1) * strides + kernel - pads[:count] - pads[count:]
    is_stated = pick(rng, 0, 1)
    shape = np.array([*x.shape[:2], *sizes + is_stated])
    indices = rng.permutation(shape.prod())[: x.size].reshape(x.shape)
    operands = [fed(rng, x), fed(rng, indices)] + [either(rng, shape, ())] * is_stated
    settings = {"kernel_shape": kernel.tolist(), "strides": strides.tolist(), "pads": pads.tolist()}
    return Drawn("MaxUnpool", operands, settings, pick(rng, 11, 22))
