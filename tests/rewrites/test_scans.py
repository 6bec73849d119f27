from tests.rewrites.draws import Drawn, Weight, any_axis, fed, floats, pick, random_shape
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import scans


@checks(scans.cumsum_by_doubling, scans.cumsum_under_mask)
def test_cumsum(rng):
    x = (floats(rng, random_shape(rng)) * 4).astype(pick(rng, "f4", "f2", "i4", "i8"))
    axis = Weight(int(rng.integers(-x.ndim, x.ndim)))
    settings = {"exclusive": pick(rng, 0, 1), "reverse": pick(rng, 0, 1)}
    opset = 14 if x.dtype == "f2" else pick(rng, 11, 14)
    return Drawn("CumSum", [fed(rng, x), axis], settings, opset)


@checks(scans.cumprod_by_doubling, scans.cumprod_under_mask)
def test_cumprod(rng):
    x = (floats(rng, random_shape(rng)) * 2).astype(pick(rng, "f4", "f2", "i4", "i8"))
    settings = {"exclusive": pick(rng, 0, 1), "reverse": pick(rng, 0, 1)}
    return Drawn("CumProd", [fed(rng, x), Weight(any_axis(rng, x.shape))], settings, 26)
