import numpy as np

from tests.rewrites.draws import Drawn, either, fed, integers, pick, random_shape
from tests.rewrites.harness import checks
from trt_bisect.rewrites.ops import bits


@checks(bits.bitwise_as_arithmetic)
def test_bitwise_ops(rng):
    op, shape = pick(rng, "And", "Or", "Xor", "Not"), random_shape(rng)
    dtype, divisor = pick(rng, "i4", "i8", "i8", "i1", "u1", "u4"), pick(rng, 1, 1, 99)
    x, y = (integers(rng, each, dtype) // divisor for each in (shape, shape[1:]))
    operands = [fed(rng, x), either(rng, np.asarray(y))]
    return Drawn(f"Bitwise{op}", operands[: 1 if op == "Not" else 2], opset=18)


@checks(bits.shift_as_arithmetic)
def test_shifts(rng):
    dtype, shape = np.dtype(pick(rng, "u1", "u2", "u4", "i1", "i4", "i8")), random_shape(rng)
    width = 8 * dtype.itemsize
    amounts = rng.choice([-1, 0, 1, 3, width - 2, width - 1, width, 99], shape[rng.integers(2) :])
    operands = [
        fed(rng, integers(rng, shape, dtype)),
        either(rng, np.asarray(amounts).astype(dtype)),
    ]
    opset = pick(rng, 11, 18) if dtype.kind == "u" else 28
    settings = {"direction": pick(rng, "LEFT", "RIGHT")}
    return Drawn("BitShift", operands, settings, opset, by_evaluator=True)
