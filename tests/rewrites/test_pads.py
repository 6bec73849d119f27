import numpy as np

from tests.rewrites.draws import Drawn, Weight, data, either, fed, opset_for, pick
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import pads


@checks(pads.pad_by_gather, pads.pad_by_concat)
def test_pad(rng):
    shape, mode = rng.integers(5, 8, 3), pick(rng, None, None, "reflect", "edge", "wrap")
    x, opset = data(rng, shape), 19 if mode == "wrap" else opset_for(rng)
    axes = pick(rng, None, Weight([-1, 0])) if opset >= 18 else None
    margins = Weight(rng.integers(-1, 3, 4 if axes else 6))
    value = pick(rng, None, either(rng, np.array(3, x.dtype)))
    return Drawn(
        "Pad", [fed(rng, x), margins, value, axes][: 3 + bool(axes)], {"mode": mode}, opset
    )
