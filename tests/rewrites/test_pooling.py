import pytest

from tests.models import normal
from tests.rewrites.draws import Drawn, Fed, fed, floats, pick
from tests.rewrites.harness import applies, assert_holds, checks
from trt_bisect.rewrites.ops import pooling


@checks(
    *(pooling.pool_after_pad, pooling.average_pool_as_conv),
    *(pooling.pool_as_slices, pooling.pool_in_2d),
)
def test_pools(rng):
    op, opset = pick(rng, "AveragePool", "AveragePool", "MaxPool", "LpPool"), pick(rng, 11, 19, 22)
    count, is_full = pick(rng, 1, 1, 2, 3), opset >= 19 or op == "MaxPool"
    kernel, strides = rng.integers(1, 5, count), rng.integers(1, 4, count)
    settings = {"kernel_shape": kernel.tolist(), "strides": strides.tolist()}
    if rng.random() < 0.3:
        # ONNX Runtime may refuse a stride that is longer than the kernel.
        settings["strides"] = strides.clip(1, kernel).tolist()
        settings["auto_pad"] = pick(rng, "SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        settings["pads"] = rng.integers([*kernel, *kernel]).tolist()
        settings["dilations"] = pick(rng, None, [2] * count) if is_full else None
        settings["ceil_mode"] = pick(rng, 0, 1, 1) if is_full or op != "LpPool" else None
    if op != "MaxPool":
        settings |= {"p": pick(rng, 1, 2, 3)} if op == "LpPool" else {}
        settings |= {"count_include_pad": pick(rng, 0, 1)} if op == "AveragePool" else {}
    shape = [pick(rng, 0, 1, 2, 2), pick(rng, 1, 3), *rng.integers(7, 12, count)]
    return Drawn(op, [fed(rng, floats(rng, shape))], settings, opset)


@checks(pooling.global_pool_as_reduction)
def test_global_pools(rng):
    op = pick(rng, "GlobalAveragePool", "GlobalMaxPool", "GlobalLpPool")
    x = floats(rng, [pick(rng, 0, 1, 2), *rng.integers(1, 5, pick(rng, 2, 3, 4))])
    settings = {"p": pick(rng, None, 1, 3) if op == "GlobalLpPool" else None}
    return Drawn(op, [fed(rng, x)], settings, pick(rng, 11, 13, 18))


@pytest.mark.parametrize("auto_pad", ["SAME_UPPER", "SAME_LOWER"])
@pytest.mark.parametrize("form", [pooling.average_pool_as_conv, pooling.pool_as_slices])
def test_same_padding_counts_the_dilations(form, auto_pad):
    settings = {"kernel_shape": [3], "strides": [2], "dilations": [2], "auto_pad": auto_pad}
    assert_holds(form, Drawn("AveragePool", [normal(1, 2, 6)], settings, 22, by_evaluator=True))


def test_same_padding_is_left_alone_where_runtimes_differ_on_it():
    settings = {"kernel_shape": [1], "strides": [3], "auto_pad": "SAME_UPPER"}
    drawn = Drawn("MaxPool", [Fed(normal(1, 1, 6), (2,))], settings)
    assert not applies(pooling.pool_as_slices, drawn)
