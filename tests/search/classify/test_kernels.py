"""What sound kernels really do: sums in FP16, overflow inside an op, and folded NaNs."""

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import CASES, normal, parse, text
from tests.targets import summed_in_fp16
from trt_bisect.backends import trt_settings
from trt_bisect.judge.error_bound.noise import NoisyModel

HALF = np.float16


def half(*shape, seed=0, scale=1.0, shift=0.0):
    return (normal(*shape, seed=seed) * scale + shift).astype(HALF)


def compared(model, inputs, y, precision="fp16"):
    return tb.compare(model, inputs, outputs={"y": y}, precision=precision)


@pytest.fixture(scope="module")
def patches():
    """An edge filter on a smooth image, summed one pixel at a time."""
    x = half(64, 3, 14, 14, scale=0.5, shift=1)
    edge = np.linspace(-1, 1, 14)[:, None] * normal(24, 1, 1, 1, seed=1)
    w = (0.02 * (0.2 * edge + normal(24, 3, 14, 14, seed=2))).astype(HALF)
    w[0] *= 0.1
    w[0] += (0.02 * edge[0] / np.abs(edge[0]).max()).astype(HALF)
    model = parse("(float16[64, 3, 14, 14] x) => (float16[64, 24, 1, 1] y) { y = Conv(x, w) }", w=w)
    left, right = (np.moveaxis(each, 1, -1).reshape(len(each), -1) for each in (x, w))
    return model, x, summed_in_fp16(left, right.T, 3)[..., None, None]


@pytest.mark.parametrize(("scale", "verdict"), [(1, "match"), (1.01, "wrong"), (1.02, "wrong")])
def test_a_convolution_may_sum_in_fp16_but_not_be_off_throughout(patches, scale, verdict):
    model, x, y = patches
    assert compared(model, x, (y * np.float32(scale)).astype(HALF)).verdict == verdict


def test_sums_in_fp16_do_not_excuse_one_element_that_is_far_off(patches):
    model, x, y = patches
    y = y.copy()
    y[3, 5] += HALF(0.06)
    assert compared(model, x, y).verdict == "wrong"


@pytest.mark.parametrize("node", ["MatMul(x, w)", "Gemm<transB=1>(x, turned)"])
def test_a_product_whose_terms_cancel_may_sum_in_fp16(node):
    x = half(32, 1536, scale=0.3, shift=2)
    w = 0.02 * (np.linspace(-1, 1, 1536)[:, None] * normal(16, seed=1) + 0.3 * normal(1536, 16))
    weights = {"w": w.astype(HALF), "turned": w.T.astype(HALF)}
    model = parse(f"(float16[32, 1536] x) => (float16[32, 16] y) {{ y = {node} }}", **weights)
    assert compared(model, x, summed_in_fp16(x, weights["w"], 16)).verdict == "match"


@pytest.mark.parametrize(
    ("terms", "size", "signs"),
    [(1152, 1e-6, np.positive), (2304, 1e-4, np.abs), (512, 1e-5, np.abs)],
)
def test_a_sum_of_tiny_values_rounds_in_whole_steps(terms, size, signs):
    x, w = signs(half(32, terms, scale=size)), signs(half(terms, 64, seed=1, scale=terms**-0.5))
    w = w / HALF(terms**0.5) if signs is np.abs else w
    graph = f"(float16[32, {terms}] x) => (float16[32, 64] y) {{ y = MatMul(x, w) }}"
    assert compared(parse(graph, w=w), x, summed_in_fp16(x, w, 16)).verdict == "match"
    assert compared(parse(graph, w=w), x, 2 * summed_in_fp16(x, w, 16)).verdict == "wrong"


def test_tiny_terms_of_one_sign_are_all_rounded_the_same_way():
    x, w = np.abs(half(32, 2304, scale=1e-5)), np.abs(half(2304, 64, seed=1, scale=1 / 2304))
    model = parse("(float16[32, 2304] x) => (float16[32, 64] y) { y = MatMul(x, w) }", w=w)
    assert compared(model, x, summed_in_fp16(x, w, 16)).verdict == "match"


def test_a_real_engine_sums_subnormal_values_in_fp16():
    folder = CASES / "fp16_subnormal_conv"
    outputs = folder / "tensorrt_outputs.npz"
    report = tb.compare(folder / "model.onnx", folder / "inputs.npz", outputs=outputs)
    assert report.verdict == "match"


def test_each_sum_is_rounded_by_itself_so_a_later_node_cannot_cancel_that():
    """The columns' partial sums are alike, but their errors are not."""
    x = half(32, 1536, scale=0.3, shift=2)
    w = (0.02 * (np.linspace(-1, 1, 1536)[:, None] + 0.1 * normal(1536, 16))).astype(HALF)
    graph = """(float16[32, 1536] x) => (float16[32, 16] y) {
        p = MatMul(x, w) mean = ReduceMean<axes=[1]>(p) y = Sub(p, mean) }"""
    product = summed_in_fp16(x, w, 16).astype("f")
    y = product - product.mean(1, keepdims=True)
    assert compared(parse(graph, w=w), x, y.astype(HALF), "tf32").verdict != "wrong"
    assert compared(parse(graph, w=w), x, (1.5 * y).astype(HALF), "tf32").verdict == "wrong"


@pytest.mark.parametrize("opset", [9, 13])
def test_a_gemm_with_a_bias_may_sum_in_fp16(opset):
    x, bias = half(32, 1536, scale=0.3, shift=2), half(16, scale=0.01)
    w = (0.02 * np.linspace(-1, 1, 1536)[:, None] * normal(16, seed=1)).astype(HALF)
    graph = "(float16[32, 1536] x) => (float16[32, 16] y) { y = Gemm(x, w, bias) }"
    model = parse(graph, opset, w=w, bias=bias)
    assert compared(model, x, summed_in_fp16(x, w, 16) + bias).verdict != "wrong"


def test_an_fp32_product_may_not(patches):
    _, x, y = patches
    weight = patches[0].graph.initializer[0]
    w = np.frombuffer(weight.raw_data, HALF).reshape(weight.dims).astype("f")
    model = parse("(float[64, 3, 14, 14] x) => (float[64, 24, 1, 1] y) { y = Conv(x, w) }", w=w)
    assert compared(model, x.astype("f"), y.astype("f"), "fp16").verdict == "match"
    assert compared(model, x.astype("f"), y.astype("f"), "tf32").verdict == "wrong"


@pytest.mark.parametrize("scale", [60, 300])
def test_scores_whose_partial_sums_overflow(scale):
    q, k = half(32, 64, scale=scale), half(64, 32, seed=1, scale=scale)
    model = parse("(float16[32, 64] q) => (float16[32, 32] y) { y = MatMul(q, k) }", k=k)
    y = summed_in_fp16(q, k, 16)
    report = compared(model, q, y)
    assert (report.verdict, report.culprit.name) == ("overflow", "Y"), report
    assert "FP16 ends at 65504" in text(report)
    assert compared(model, q, np.full_like(y, 7)).verdict == "wrong"


@pytest.mark.parametrize(
    "nodes",
    [
        "k = Transpose<perm=[0, 1, 3, 2]>(keys) s = MatMul(q, k) t = Mul(s, scale) p = Softmax(t)"
        " y = MatMul(p, v)",
        "y = Attention(q, keys, v)",
    ],
)
def test_fused_attention_that_clamps_its_scores(nodes):
    q, keys, v = (half(1, 1, 32, 64, seed=n, scale=x) for n, x in enumerate((60, 60, 1)))
    shape = "float16[1, 1, 32, 64]"
    model = parse(
        f"({shape} q) => ({shape} y) {{ {nodes} }}", 23, keys=keys, v=v, scale=HALF(1 / 8)
    )
    scores = summed_in_fp16(q, keys[0, 0].T, 16).astype("f").clip(-65504, 65504) / 8
    shares = np.exp(scores - scores.max(-1, keepdims=True))
    y = (shares / shares.sum(-1, keepdims=True) @ v).astype(HALF)
    assert compared(model, q, y).verdict == "overflow"
    assert compared(model, q // 100, y).verdict == "wrong"


@pytest.mark.parametrize(
    ("node", "shape", "result"),
    [
        ("ReduceL2<axes=[3]>(x)", (2, 8, 16, 1), np.inf),
        ("ReduceMean<axes=[2, 3]>(x)", (2, 8, 1, 1), np.inf),
        ("GlobalAveragePool(x)", (2, 8, 1, 1), np.inf),
        ("LpNormalization(x)", (2, 8, 16, 64), 0),
        ("LayerNormalization(x, ones, halves)", (2, 8, 16, 64), 0.5),
        ("LayerNormalization(x, ones, halves)", (2, 8, 16, 64), np.nan),
        ("InstanceNormalization(x, eight, eight)", (2, 8, 16, 64), 1),
    ],
)
def test_a_sum_or_normalisation_that_overflows_inside(node, shape, result):
    weights = {"ones": np.ones(64, HALF), "halves": np.full(64, 0.5, HALF)}
    weights["eight"] = np.ones(8, HALF)
    model = parse(f"(float16[2, 8, 16, 64] x) => (float16[] y) {{ y = {node} }}", **weights)
    x, y = half(2, 8, 16, 64, scale=200, shift=200), np.full(shape, result, HALF)
    report = compared(model, x, y)
    assert (report.verdict, report.culprit.name) == ("overflow", "Y"), report
    assert compared(model, x / HALF(100), y).verdict == "wrong"
    assert compared(model, x, np.full(shape, 7, HALF)).verdict == "wrong"


@pytest.mark.parametrize("value", [0, np.nan])
def test_an_overflow_in_a_normalisation_would_spoil_whole_rows(value):
    graph = "(float16[4, 768] x) => (float16[4, 768] y) { y = LayerNormalization(x, ones) }"
    model, x = parse(graph, ones=np.ones(768, HALF)), half(4, 768, scale=10)
    y = targets.healthy(model, {"x": x}, None)["y"]
    y[:, -8:] = value
    assert compared(model, x, y).verdict == "wrong"


def test_a_gemm_may_overflow_before_it_scales():
    q, k = half(8, 64, scale=100), half(64, 8, seed=1, scale=100)
    model = parse("(float16[8, 64] q) => (float16[8, 8] y) { y = Gemm<alpha=0.01>(q, k) }", k=k)
    assert compared(model, q, summed_in_fp16(q, k, 16) * HALF(0.01)).verdict == "overflow"


def test_overflow_is_seen_with_both_the_fp16_and_the_bf16_flag():
    both = trt_settings.arithmetic(tb.TensorRT(fp16=True, bf16=True))
    model = parse("(float[4] x) => (float[4] y) { s = Mul(x, x) y = Sqrt(s) }")
    x = np.float32([1, 2, 300, 4])
    report = tb.bisect(model, x, target=targets.Compiled(targets.fp16, precision=both))
    assert (report.verdict, report.culprit.name) == ("overflow", "S")


@pytest.mark.parametrize(
    ("node", "folded"), [("Mul(x, zero)", 0), ("Sub(x, x)", 0), ("Div(x, x)", 1)]
)
def test_a_nan_that_folding_loses_is_no_defect(node, folded):
    model = parse(f"(float[3] x) => (float[3] y) {{ a = {node} y = Exp(a) }}", zero=np.float32(0))
    x = np.float32([2, np.nan, np.inf])
    report = compared(model, x, np.exp(np.full(3, folded, "f")), "tf32")
    assert (report.verdict, report.culprit.name) == ("undefined", "A")
    assert "STRICT_NANS" in text(report) and "strict_nans=True" in text(report)
    assert compared(model, x, np.exp(np.float32([folded, 5, 5])), "tf32").verdict == "wrong"


def test_strict_nans_is_the_workaround_for_a_lost_nan():
    model = parse("(float[3] x) => (float[3] y) { a = Sqrt(x) y = Sub(a, a) }")
    report = tb.bisect(model, np.float32([1, -1, 4]), target=targets.FoldsNans())
    assert (report.verdict, report.workaround.target.strict_nans) == ("undefined", True), report


def test_a_fourier_transform_may_round_as_tf32():
    x, window = normal(1, 256, 1), np.hanning(64).astype("f")
    graph = "(float[1, 256, 1] x) => (float[1, 4, 33, 2] y) { y = STFT(x, hop, window, hop) }"
    model = parse(graph, hop=np.int64(64), window=window)
    frames = np.fft.rfft(x.astype(HALF).astype("f").reshape(1, 4, 64) * window)
    y = np.stack([frames.real, frames.imag], -1).astype("f")
    assert compared(model, x, y, "tf32").verdict == "match"
    assert compared(model, x, y * 1.02, "tf32").verdict == "wrong"


def ranged(start, limit, step):
    ends = dict(zip("abc", np.float32([start, limit, step]), strict=True))
    return parse("(float[1] x) => (float[n] y) { r = Range(a, b, c) y = Add(r, x) }", **ends)


def test_a_float_range_may_add_up_its_steps_or_multiply():
    model, x, steps = ranged(0, 999.95, 0.1), np.float32([0]), np.full(10_000, 0.1, "f")
    for y in (np.arange(10_000, dtype="f") * steps, np.cumsum(steps) - steps):
        assert compared(model, x, y, "tf32").verdict == "match"
    assert compared(model, x, y * 1.01, "tf32").verdict == "wrong"
    whole = np.arange(10_000, dtype="f")
    assert compared(ranged(0, 10_000, 1), x, whole * 1.0001, "tf32").verdict == "wrong"


def test_a_range_whose_length_rounding_decides_is_undefined():
    y = 1 + np.arange(10_000, dtype="f") * np.float32(1e-4)
    assert compared(ranged(1, 2, 1e-4), np.float32([0]), y, "tf32").verdict == "undefined"


def test_selu_may_use_the_constants_of_opset_1():
    model, x = parse("(float[64] x) => (float[64] y) { y = Selu(x) }"), normal(64)
    y = np.float32(1.0507) * np.where(x > 0, x, np.float32(1.6732) * np.expm1(x))
    assert compared(model, x, y, "tf32").verdict == "match"
    assert compared(model, x, y * 1.001, "tf32").verdict == "wrong"


def test_the_higher_index_of_an_exact_tie_is_wrong_or_else_said():
    model = parse("(float[2, 3] x) => (int64[2, 1] y) { y = ArgMax<axis=1>(x) }")
    x, last = np.float32([[1, 3, 3], [2, 0, 1]]), np.array([[2], [0]])
    assert compared(model, x, last, "tf32").verdict == "wrong"
    assert "Exact tie: In 1 of 2 results, 'Y' (ArgMax) chose" in text(compared(model, x, last))


def test_sums_in_fp16_excuse_no_output_that_does_not_depend_on_one():
    graph = """(float16[32, 64] x) => (float16[32, 32] y, float16[32, 64] other) {
        y = MatMul(x, w) other = Softmax(x) }"""
    noisy = NoisyModel(parse(graph, w=half(64, 32)), {"x": half(32, 64)}, "tf32")
    assert noisy.after_fp16_sums == {"y"}
