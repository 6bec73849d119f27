import numpy as np

from tests.rewrites.draws import (
    Drawn,
    Fed,
    Weight,
    any_axis,
    data,
    either,
    fed,
    opset_for,
    pick,
    random_shape,
)
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import masks


@checks(masks.one_hot_by_comparison)
def test_one_hot(rng):
    shape = random_shape(rng, 1, 3)
    indices, depth = rng.integers(-6, 6, shape), either(rng, np.full(pick(rng, (), 1), 4), ())
    operands = [fed(rng, indices), depth, either(rng, data(rng, 2, pick(rng, "f4", "i8")), ())]
    return Drawn("OneHot", operands, {"axis": any_axis(rng, (*shape, 4))}, opset_for(rng))


@checks(masks.diagonals_by_comparison)
def test_diagonals(rng):
    k, x = int(rng.integers(-3, 3)), data(rng, random_shape(rng, 2), pick(rng, "f4", "i8", "?"))
    settings = {"k": k, "dtype": pick(rng, None, 1, 7)}
    return pick(
        rng,
        Drawn("Trilu", [fed(rng, x), pick(rng, None, Weight(k), Fed(k))], {"upper": k % 2}),
        Drawn("EyeLike", [fed(rng, data(rng, random_shape(rng, 2, 2)))], settings, opset_for(rng)),
    )
