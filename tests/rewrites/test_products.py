import numpy as np

from tests.rewrites.draws import Drawn, Fed, Weight, fed, floats, pick
from tests.rewrites.harness import applies, assert_holds, checks
from trt_bisect.rewrites.ops import products


@checks(products.gemm_as_matmul)
def test_gemm(rng):
    m, k, n, dtype = pick(rng, 0, 1, 4), pick(rng, 1, 3), pick(rng, 1, 5), pick(rng, "f4", "f2")
    settings = {name: pick(rng, 0, 1) for name in ("transA", "transB")}
    settings |= {"alpha": pick(rng, None, 0.5), "beta": pick(rng, None, 0.0, 2.0)}
    a = floats(rng, (k, m) if settings["transA"] else (m, k), dtype)
    b = floats(rng, (n, k) if settings["transB"] else (k, n), dtype)
    c = floats(rng, pick(rng, (), (n,), (m, 1), (m, n)), dtype)
    operands = [fed(rng, a), pick(rng, b, Weight(b)), pick(rng, None, c, Weight(c))]
    return Drawn("Gemm", operands, settings, pick(rng, 11, 13, 23))


@checks(
    products.matmul_transposed,
    products.matmul_at_other_rank,
    products.matmul_as_sum,
    products.matmul_as_conv,
)
def test_matmul(rng):
    opset, dtype = pick(rng, 11, 13, 17, 17), pick(rng, "f4", "f2", "i4")
    m, k, n = pick(rng, 0 if opset > 13 else 1, 2, 4), pick(rng, 1, 3, 70), pick(rng, 1, 5)
    a = floats(rng, pick(rng, (k,), (m, k), (3, m, k), (2, 1, m, k)), dtype)
    b = floats(rng, pick(rng, (k,), (k, n), (k, n), (3, k, n)), dtype)
    operands = [fed(rng, a), pick(rng, fed(rng, b), Weight(b))]
    return Drawn("MatMul", operands, opset=opset, by_evaluator=True)


def convolution(rng, op):
    count, group, dtype = pick(rng, 1, 1, 2, 3), pick(rng, 1, 2), pick(rng, "f4", "f2")
    kernel, strides = rng.integers(1, 4, count), rng.integers(1, 4, count)
    x = floats(
        rng, [pick(rng, 1, 2, 0 if op == "Conv" else 1), 2, *rng.integers(5, 8, count)], dtype
    )
    w = floats(rng, [2, 2 // group, *kernel], dtype)
    bias = floats(rng, 2, dtype)
    settings = {"group": group, "strides": strides.tolist()}
    settings["kernel_shape"] = pick(rng, None, kernel.tolist())
    if rng.random() < 0.4:
        settings["auto_pad"] = pick(rng, "SAME_UPPER", "SAME_LOWER", "VALID")
    else:
        settings["pads"] = rng.integers(0, 3, 2 * count).tolist()
        settings["dilations"] = rng.integers(1, 3, count).tolist()
    operands = [fed(rng, x), Weight(w), pick(rng, None, bias, Weight(bias))]
    return Drawn(op, operands, settings, pick(rng, 11, 13, 22), atol=1e-4)


@checks(products.conv_in_2d, products.conv_after_pad, products.conv_then_bias)
def test_conv(rng):
    return convolution(rng, "Conv")


@checks(
    *(products.conv_in_2d, products.conv_then_bias),
    *(products.dilation_in_weights, products.conv_transpose_then_crop),
    products.conv_transpose_as_conv,
)
def test_conv_transpose(rng):
    drawn = convolution(rng, "ConvTranspose")
    settings, (x, w, _) = drawn.attributes, drawn.operands
    strides = np.array(settings["strides"])
    if "pads" in settings and rng.random() < 0.4:
        del settings["pads"], settings["dilations"]
        full = strides * (np.array(x.value.shape[2:]) - 1) + w.value.shape[2:]
        settings["output_shape"] = (full - rng.integers(-1 * (strides > 1), 4)).tolist()
    elif "pads" in settings:
        settings["output_padding"] = rng.integers(strides).tolist()
    return drawn


def test_same_padding_that_is_negative_at_some_sizes_is_left_alone():
    def node(*dynamic):
        operands = [Fed(np.ones((1, 1, 5), "f4"), dynamic), Weight(np.ones((1, 1, 2), "f4"))]
        return Drawn("Conv", operands, {"strides": [4], "auto_pad": "SAME_UPPER"})

    assert_holds(products.conv_after_pad, node())
    assert not applies(products.conv_after_pad, node(2))
