import ml_dtypes
import numpy as np

from tests.rewrites.draws import Drawn, Fed, Weight, pick
from tests.rewrites.harness import applies, assert_holds, checks
from trt_bisect.rewrites.ops import ranges


@checks(ranges.range_of_scalars, ranges.range_in_integers)
def test_range(rng):
    dtype, shape = pick(rng, "f4", "f4", "f8", "i8"), pick(rng, (), (1,))
    start, limit, delta = rng.integers(-3, 3), rng.integers(-9, 9), pick(rng, 1, 1.25, -2.5)
    bounds = [np.full(shape, each).astype(dtype) for each in (start, limit, delta)]
    return Drawn("Range", [*bounds[:2], pick(rng, Fed, Weight)(bounds[2])], {}, pick(rng, 11, 17))


@checks(ranges.range_in_fp32)
def test_narrow_range(rng):
    bounds = rng.integers(-3, 3), rng.integers(-9, 9), pick(rng, 1, 0.3, -2.5)
    dtype = pick(rng, np.float16, ml_dtypes.bfloat16)
    operands = [pick(rng, Fed, Weight)(np.array(each, dtype)) for each in bounds]
    return Drawn("Range", operands, opset=27)


def test_a_step_that_is_rounded_does_not_change_the_count():
    start, limit, delta = map(Weight, np.float32([0, 0.3, 0.1]))
    assert_holds(ranges.range_in_integers, Drawn("Range", [start, limit, delta]))
    assert not applies(ranges.range_in_integers, Drawn("Range", [start, limit.value, delta]))
    assert not applies(ranges.range_in_integers, Drawn("Range", [start, limit, delta.value]))
