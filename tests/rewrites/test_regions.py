import numpy as np

from tests.rewrites.draws import Drawn, either, fed, floats, pick
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import regions


@checks(regions.roi_align_as_gather, regions.roi_align_as_matmuls)
def test_roi_align(rng):
    batch, count, opset = pick(rng, 1, 3), pick(rng, 0, 1, 6, 6, 6), pick(rng, 11, 16, 20)
    x = floats(rng, [batch, 2, *rng.integers(1, 9, 2)])
    corners = rng.uniform(-4, 8, (count, 2))
    sizes = rng.random((count, 2)) * rng.choice([0, 1, 6, 30], (count, 2))
    boxes = np.hstack([corners, corners + sizes]).astype(x.dtype)
    modes = ["half_pixel", "output_half_pixel"] if opset >= 16 else []
    settings = {
        "mode": pick(rng, "avg", "avg", "max"),
        "output_height": pick(rng, 1, 2, 3),
        "output_width": pick(rng, None, 2, 4),
        "sampling_ratio": pick(rng, 0, 0, 1, 2, 3),
        "spatial_scale": pick(rng, None, 0.5),
        "coordinate_transformation_mode": pick(rng, None, *modes),
    }
    images = either(rng, rng.integers(batch, size=count))
    return Drawn("RoiAlign", [fed(rng, x), either(rng, boxes, [0]), images], settings, opset)
