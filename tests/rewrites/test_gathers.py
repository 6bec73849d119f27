import numpy as np

from tests.rewrites.draws import Drawn, any_axis, data, either, fed, opset_for, pick, random_shape
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import gathers


@checks(gathers.non_negative_indices, gathers.gather_as_gather_nd, gathers.gather_as_slice)
def test_gather(rng):
    shape = random_shape(rng, may_be_empty=False)
    axis, count = any_axis(rng, shape), pick(rng, (), (1,), random_shape(rng, 1, 2))
    indices = rng.integers(-shape[axis], shape[axis], count, pick(rng, "i4", "i8"))
    operands = [fed(rng, data(rng, shape)), either(rng, indices)]
    return Drawn("Gather", operands, {"axis": axis}, opset_for(rng))


@checks(gathers.non_negative_indices, gathers.gather_by_flat_indices)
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
