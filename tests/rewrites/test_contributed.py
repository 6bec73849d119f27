import numpy as np

import trt_bisect as tb
from tests.models import normal, parse
from tests.rewrites.draws import Drawn, Weight, fed, floats, integers, pick
from tests.rewrites.harness import checks
from tests.rewrites.test_quantisation import scales
from trt_bisect.rewrites.ops import contributed


def drawn(op, operands, attributes=None, **more):
    return Drawn(op, operands, attributes or {}, 17, domain="com.microsoft", **more)


def data(rng, *shape):
    return fed(rng, floats(rng, shape, "f4"))


def weight(rng, *shape):
    return Weight(floats(rng, shape, "f4"))


ACTIVATIONS = {"Relu": [], "Tanh": [], "LeakyRelu": [0.3], "HardSigmoid": [0.3, 0.4]}


@checks(contributed.without_fused_activation)
def test_fused_conv(rng):
    name, numbers = pick(rng, *ACTIVATIONS.items(), ("Clip", [0.0, 1.5]))
    operands = [
        data(rng, 2, 4, 5, 5),
        weight(rng, 6, 2, 3, 3),
        weight(rng, 6),
        data(rng, 2, 6, 5, 5),
    ]
    given = {"activation": name, "activation_params": numbers or None, "group": 2, "pads": [1] * 4}
    return drawn("FusedConv", operands[: pick(rng, 2, 3, 4)], given)


@checks(contributed.without_fused_activation)
def test_fused_gemm(rng):
    name, numbers = pick(rng, *ACTIVATIONS.items())
    given = dict(zip(("activation_alpha", "activation_beta"), numbers, strict=False))
    operands = [data(rng, 2, 4), weight(rng, 3, 4), weight(rng, 3)]
    return drawn("FusedGemm", operands, {"activation": name, "transB": 1, "alpha": 0.5, **given})


@checks(contributed.plain_matmul)
def test_fused_matmul(rng):
    given = {name: pick(rng, 0, 1) for name in ("transA", "transB", "transBatchA", "transBatchB")}
    operands = [data(rng, 3, 3, 3, 3), data(rng, 3, 3, 3, 3)]
    return drawn("FusedMatMul", operands, {**given, "alpha": pick(rng, None, 0.25)})


@checks(contributed.plain_gelu)
def test_gelu(rng):
    op, count = pick(
        rng, ("Gelu", 1), ("BiasGelu", 2), ("FastGelu", 1), ("FastGelu", 2), ("QuickGelu", 1)
    )
    alpha = pick(rng, None, 1.0) if op == "QuickGelu" else None
    return drawn(op, [data(rng, 2, 5), weight(rng, 5)][:count], {"alpha": alpha})


@checks(contributed.plain_layer_norm)
def test_skip_norm(rng):
    op, most = pick(rng, ("SkipLayerNormalization", 5), ("SkipSimplifiedLayerNormalization", 4))
    operands = [data(rng, 2, 3, 8), data(rng, 2, 3, 8), *(weight(rng, 8) for _ in range(3))]
    return drawn(op, operands[: rng.integers(3, most + 1)], {"epsilon": pick(rng, None, 0.1)})


@checks(contributed.plain_layer_norm)
def test_simplified_norm(rng):
    axis, given = pick(rng, -1, 1), {"epsilon": pick(rng, None, 0.1)}
    operands = [data(rng, 2, 3, 8), weight(rng, *(2, 3, 8)[axis:])]
    return Drawn("SimplifiedLayerNormalization", operands, {"axis": axis, **given}, 17)


@checks(contributed.unpacked_matmul)
def test_packed_matmul(rng):
    bits, depth = pick(rng, 4, 4, 8), pick(rng, 32, 40, 48)
    blocks = -(-depth // 16)
    zero = pick(rng, None, Weight(integers(rng, (5, -(-blocks * bits // 8)), "u1")))
    codes, steps = integers(rng, (5, blocks, 2 * bits), "u1"), scales(rng, (5, blocks)) / 16
    operands = [data(rng, 2, depth), Weight(codes), Weight(steps), zero, None, weight(rng, 5)]
    given = {"K": depth, "N": 5, "bits": bits, "block_size": 16}
    return drawn("MatMulNBits", operands, given, atol=1e-4)


def quantised(rng, dtype, shape=None):
    """Gives a scale and a zero point, and before them a tensor if there is a shape."""
    tensor = [fed(rng, integers(rng, shape, dtype))] if shape else []
    return [*tensor, Weight(np.float32(rng.uniform(0.02, 0.1))), Weight(integers(rng, (), dtype))]


@checks(contributed.quantised_op_in_floats)
def test_quantised_ops(rng):
    dtype = pick(rng, "u1", "i1")
    a, b, own = (quantised(rng, dtype, shape) for shape in [(1, 2, 3, 3), (1, 2, 3, 3), None])
    return pick(
        rng,
        drawn(pick(rng, "QLinearAdd", "QLinearMul"), a + b + own),
        drawn(pick(rng, "QLinearSigmoid", "QLinearGlobalAveragePool"), a + own),
        drawn("QLinearLeakyRelu", a + own, {"alpha": 0.2}),
        drawn("QLinearConcat", own + a + b, {"axis": 1}),
    )


@checks(contributed.quantised_gemm_in_floats)
def test_quantised_gemm(rng):
    given = {"transA": pick(rng, 0, 1), "transB": pick(rng, 0, 1), "alpha": pick(rng, None, 0.5)}
    each = pick(rng, (), (4,))
    b = [integers(rng, (4, 4), "i1") // 2, scales(rng, each) / 64, np.zeros(each, "i1")]
    operands = [*quantised(rng, "u1", (4, 4)), *map(Weight, b), Weight(np.int32([1, -90, 7, 300]))]
    return drawn("QGemm", operands + pick(rng, [], quantised(rng, "u1")), given)


def test_the_real_builder_takes_a_model_that_onnx_runtime_has_optimised(rtx):
    graph = """(float[n, 8] x) => (float[n, 8] y) {
        p = com.microsoft.FusedMatMul <alpha = 0.5> (x, w) g = com.microsoft.BiasGelu(p, b)
        y, "", "", s = com.microsoft.SkipSimplifiedLayerNormalization(g, x, b) }"""
    model = parse(graph, w=normal(8, 8), b=normal(8))
    model.opset_import.add(domain="com.microsoft", version=1)
    report = tb.bisect(model, profile={"n": (1, 2, 4)}, shrink_tensors=False)
    refused = {name for cause in report.causes for name in cause.nodes}
    left = {node.name for node in report.workaround.model.graph.node if node.domain}
    assert refused >= {"P", "G"} and not refused & left
