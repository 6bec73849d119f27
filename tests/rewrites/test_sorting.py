import numpy as np

from tests.rewrites.draws import Drawn, Fed, Weight, any_axis, fed, pick, random_shape
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import sorting


def with_ties(rng, shape):
    dtype = pick(rng, "f4", "f2", "i4")
    ends = [-(2**31), 2**31 - 1] if dtype == "i4" else [-np.inf, np.inf]
    return rng.choice([*ends, -1, 0, 1, 2], shape).astype(dtype)


@checks(sorting.top_k_in_rounds)
def test_large_k(rng):
    size = pick(rng, 3841, 4500, 7800)
    shape, axis = pick(rng, ((size,), 0), ((pick(rng, 0, 1, 2), size), None), ((size, 2), -2))
    operands = [fed(rng, with_ties(rng, shape)), Weight([pick(rng, 3841, size)])]
    settings = {"axis": axis, "largest": pick(rng, 0, 1)}
    return Drawn("TopK", operands, settings, pick(rng, 11, 23), outputs=2)


@checks(sorting.top_k_of_all, sorting.smallest_by_negation, sorting.top_one_as_arg_max)
def test_top_k(rng):
    shape = random_shape(rng, may_be_empty=False)
    axis = any_axis(rng, shape)
    k = pick(rng, Weight, Fed)([pick(rng, 1, int(rng.integers(shape[axis] + 1)))])
    settings = {"axis": axis, "largest": pick(rng, None, 0)}
    operands = [fed(rng, with_ties(rng, shape)), k]
    return Drawn("TopK", operands, settings, pick(rng, 11, 23), outputs=2)


@checks(sorting.smallest_by_negation, sorting.arg_max_as_top_one, sorting.last_index_by_flipping)
def test_arg_max(rng):
    shape, opset = random_shape(rng, may_be_empty=False), pick(rng, 11, 13, 23)
    settings = {"axis": any_axis(rng, shape), "keepdims": pick(rng, None, 0)}
    settings["select_last_index"] = pick(rng, 0, 1) if opset > 11 else None
    return Drawn(pick(rng, "ArgMax", "ArgMin"), [fed(rng, with_ties(rng, shape))], settings, opset)
