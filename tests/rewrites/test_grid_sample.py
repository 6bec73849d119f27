from tests.rewrites.draws import Drawn, Weight, fed, floats, pick
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import grid_sample


@checks(grid_sample.grid_sample_as_gather)
def test_grid_sample(rng):
    count, mode = pick(rng, 1, 2, 2, 3), pick(rng, "nearest", "linear", "linear", "cubic")
    opset = pick(rng, 16, 20, 22) if count == 2 else pick(rng, 20, 22)
    by_evaluator = count == 1 or (count, mode) == (3, "cubic")
    batch = pick(rng, 1, 2) if by_evaluator else pick(rng, 0, 1, 2, 2)
    x = floats(rng, [batch, pick(rng, 1, 2), *rng.integers(1 + by_evaluator, 5, count)])
    grid = floats(rng, [batch, *rng.integers(1, 3, count), count], x.dtype) * pick(rng, 1, 1, 3)
    # For cubic, the evaluator clamps a point to the border, and others clamp only its neighbours.
    paddings = ["zeros"] if by_evaluator and mode == "cubic" else ["zeros", "border", "reflection"]
    settings = {
        "mode": f"bi{mode}" if opset == 16 and mode != "nearest" else mode,
        "padding_mode": pick(rng, *paddings),
        "align_corners": pick(rng, 0, 1),
    }
    operands = [fed(rng, x), pick(rng, fed(rng, grid), fed(rng, grid), Weight(grid))]
    return Drawn("GridSample", operands, settings, opset, by_evaluator=by_evaluator, atol=1e-4)
