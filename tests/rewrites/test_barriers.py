from tests.rewrites.draws import Drawn, Weight, fed, floats, pick, random_shape
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import barriers


@checks(barriers.cumulative_sum_after, barriers.gather_after, barriers.branch_after)
def test_a_barrier_changes_no_value(rng):
    x, opset = floats(rng, random_shape(rng, 0)), pick(rng, 14, 17, 21)
    return pick(
        rng,
        Drawn("Neg", [fed(rng, x)], opset=opset),
        Drawn("Less", [fed(rng, x), Weight(x.dtype.type(0))], opset=opset),
        Drawn("Split", [fed(rng, floats(rng, (3, 2))), Weight([1, 2])], opset=opset, outputs=2),
    )


@checks(barriers.pool_after)
def test_pooling_changes_no_value(rng):
    shape = rng.integers(1, 5, rng.integers(3, 6)).tolist()
    return Drawn("Neg", [fed(rng, floats(rng, shape))], opset=pick(rng, 14, 17, 21))
