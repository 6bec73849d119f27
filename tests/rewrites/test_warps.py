import numpy as np

from tests.rewrites.draws import Drawn, either, fed, floats, pick
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import warps


@checks(warps.affine_grid_as_sum)
def test_affine_grid(rng):
    count, batch, aligns = pick(rng, 2, 3), pick(rng, 1, 3), pick(rng, 0, 1)
    size = np.array([batch, 2, *rng.integers(1, 6, count)])
    operands = [fed(rng, floats(rng, [batch, count, count + 1]), [0]), either(rng, size, ())]
    return Drawn("AffineGrid", operands, {"align_corners": aligns}, 20)


@checks(warps.deform_conv_by_sampling)
def test_deform_conv(rng):
    batch, groups, sets = pick(rng, 1, 2), pick(rng, 1, 2), pick(rng, 1, 2, 3)
    kernel, strides, dilations = rng.integers(1, [[4, 4], [3, 3], [3, 3]])
    pads, x = rng.integers(0, 3, 4), floats(rng, [batch, 6, *rng.integers(5, 8, 2)])
    size = (x.shape[2:] + pads[:2] + pads[2:] - (kernel - 1) * dilations - 1) // strides + 1
    offsets, mask = (floats(rng, [batch, n * sets * kernel.prod(), *size], x.dtype) for n in (2, 1))
    operands = [
        fed(rng, x),
        either(rng, floats(rng, [4, 6 // groups, *kernel], x.dtype), ()),
        fed(rng, offsets * 2),
        pick(rng, None, either(rng, floats(rng, 4, x.dtype), ())),
        pick(rng, None, fed(rng, mask)),
    ]
    steps = {"strides": strides.tolist(), "dilations": dilations.tolist(), "pads": pads.tolist()}
    settings = {"group": groups, "offset_group": sets, **steps}
    return Drawn("DeformConv", operands, settings, pick(rng, 19, 22), atol=1e-4)
