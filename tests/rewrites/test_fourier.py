import numpy as np

from tests.models import normal
from tests.rewrites.draws import Drawn, Fed, Weight, either, fed, floats, pick
from tests.rewrites.harness import applies, checks
from trt_bisect.rewrites.ops import fourier


@checks(fourier.dft_as_matmul)
def test_dft(rng):
    inverse, onesided, opset = pick(rng, 0, 1), pick(rng, 0, 1), pick(rng, 17, 20)
    shape = rng.integers(2, 8, pick(rng, 2, 3)).tolist()
    x = floats(rng, [*shape, 1 + inverse if onesided else pick(rng, 1, 2)])
    axis = pick(rng, None, 0, 1, -2, -3)
    operands = [fed(rng, x, range(len(shape))), pick(rng, None, Weight(rng.integers(2, 10)))]
    operands += [Weight(axis)] if opset == 20 and axis is not None else []
    settings = {"inverse": inverse, "onesided": onesided, "axis": axis if opset == 17 else None}
    return Drawn("DFT", operands, settings, opset, by_evaluator=True)


@checks(fourier.stft_as_conv)
def test_stft(rng):
    parts, length = pick(rng, 1, 1, 2), rng.integers(2, 9)
    x = floats(rng, [pick(rng, 1, 2), rng.integers(9, 20), parts])
    window = pick(rng, None, either(rng, floats(rng, length, x.dtype), ()))
    stated = Weight(length) if window is None else pick(rng, None, Weight(length))
    operands = [fed(rng, x, (0, 1)), Weight(rng.integers(1, 5)), window, stated]
    settings = {"onesided": pick(rng, None, 0) if parts == 1 else 0}
    return Drawn("STFT", operands, settings, pick(rng, 17, 20), by_evaluator=parts == 2)


def test_a_length_that_may_vary_or_is_too_long_has_no_matrix():
    for x in (Fed(normal(1, 8, 1), (1,)), np.zeros((1, 2**16, 1), "f4")):
        assert not applies(fourier.dft_as_matmul, Drawn("DFT", [x]))
