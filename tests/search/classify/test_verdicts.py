"""Rounding, overflow, undefined behaviour and defects are told apart, with no tolerance given."""

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import bisect_case, chain, locate, normal, parse, text
from tests.targets import Planted
from trt_bisect.graph.edit import widen
from trt_bisect.tensors import widened

FP16 = tb.Custom(targets.fp16, "fp16")


def after(name, change):
    """A target that alters one output wherever a node writes it."""

    def target(model, inputs, profile):
        outputs = targets.healthy(model, inputs, profile)
        if name in outputs and any(name in node.output for node in model.graph.node):
            outputs[name] = change(outputs[name].copy())
        return outputs

    return target


def put(index, value):
    def change(array):
        array[index] = value
        return array

    return change


def mlp(layers, width=64):
    lines = [f"m{i} = MatMul(t{i}, w{i}) t{i + 1} = Tanh(m{i})" for i in range(layers)]
    weights = {
        f"w{i}": normal(width, width, seed=i) * np.float32(1.5 / width**0.5) for i in range(layers)
    }
    return parse(
        f"(float[16, {width}] t0) => (float[16, {width}] t{layers}) {{ {' '.join(lines)} }}",
        **weights,
    )


@pytest.mark.parametrize("target", [targets.tf32, FP16])
@pytest.mark.parametrize(
    ("x", "w"),
    [
        (normal(8, 64) + 300, np.resize(np.float32([1, 1, -1, -1]), (64, 2))),
        (np.abs(normal(2, 50_000)) / 100, np.abs(normal(50_000, 2, seed=1))),
        (np.full((2, 4096), 0.1, np.float32), np.full((4096, 2), 0.3, np.float32)),
        (normal(8, 64) * 1e-6, normal(64, 2, seed=1)),
    ],
    ids=["cancellation", "long sum", "equal terms", "near zero"],
)
def test_hard_sums_raise_no_alarm(target, x, w):
    model = parse("(float[a, b] x) => (float[a, 2] y) { y = MatMul(x, w) }", w=w)
    assert tb.bisect(model, {"x": x}, target=target).verdict == "match"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (put((3, 17), 0.5), "1 of 262144 elements"),
        (put((0, 0), np.nan), "is nan where"),
        (put((0, 0), np.inf), "is inf where"),
        (lambda x: x[:, 1:], "has the shape 512x511"),
        (lambda x: x[None], "has the shape 1x512x512"),
    ],
)
def test_nothing_is_averaged_away(change, words):
    model = parse(
        "(float[512, 64] x) => (float[512, 512] y) { a = Neg(x) y = MatMul(a, w) }",
        w=normal(64, 512),
    )
    report = tb.bisect(model, target=after("y", change))
    assert (report.verdict, report.culprit.name) == ("wrong", "Y")
    assert words in text(report)


def test_a_mask_does_not_hide_errors_beside_it():
    mask = np.triu(np.full((32, 32), np.finfo(np.float32).min, np.float32), -8)
    model = parse("(float[32, 32] x) => (float[32, 32] y) { y = Add(x, mask) }", mask=mask)
    assert tb.bisect(model, target=after("y", put((31, 0), 9))).verdict == "wrong"


@pytest.mark.parametrize("node", ["M3", "T4"])
def test_one_percent_in_one_node_is_found_under_the_noise(node):
    model = mlp(40)
    assert tb.bisect(model, target=targets.tf32).verdict == "match"
    report = tb.bisect(model, target=Planted(node, scale=1.01, shift=0, base=targets.tf32))
    assert [(each.verdict, each.culprit.name) for each in report.findings] == [("wrong", node)]


def test_a_fault_that_both_marking_and_noise_hide():
    report = tb.bisect(mlp(30), target=targets.fused("M4", "T5", scale=1.03, shift=0))
    assert (report.verdict, report.culprit.name) == ("wrong", "T5"), report


@pytest.mark.parametrize(
    ("result", "nodes"),
    [
        ("int64[n]", "y = ArgMax<axis=1, keepdims=0>(s)"),
        ("int64[n, 2]", "v, y = TopK(s, two)"),
        ("bool[n, 8]", "y = Greater(s, step)"),
        ("float[n, 8]", "y = Round(s)"),
        ("float[n, 8]", "q = QuantizeLinear(s, step, zero) y = DequantizeLinear(q, step, zero)"),
    ],
)
def test_near_ties_are_rounding_and_clear_losses_are_not(result, nodes):
    weights = {"w": normal(32, 8), "two": [2], "step": np.float32(0.25), "zero": np.int8(0)}
    model = parse(f"(float[n, 32] x) => ({result} y) {{ s = MatMul(x, w) {nodes} }}", **weights)
    inputs = {"x": normal(4096, 32, seed=1)}
    report = tb.bisect(model, inputs, target=targets.tf32)
    assert report.verdict == "match", report
    assert "Near tie" in text(report)
    assert tb.bisect(model, inputs, target=after("y", lambda y: np.roll(y, 1))).verdict == "wrong"


def test_a_match_says_how_close_and_on_what():
    report = tb.bisect(mlp(2), target=targets.tf32)
    for words in ("relative error of 0.000", "rounding alone can give", "t0 16x64", "generated"):
        assert words in text(report)


def test_a_probe_warns_if_rounding_swamps_its_output():
    model = parse("(float[64] x) => (float[64] y) { y = Sin(x) }")
    target = Planted("Y", shift=1e-6)
    report = tb.probe(model, normal(64) * 1e-6, target=target)
    assert report.verdict == "match" and "comparing it proves little" in text(report)


def test_a_declared_precision_is_held_to():
    assert tb.bisect(mlp(1), target=tb.Custom(targets.tf32, "fp32")).verdict == "wrong"


def test_the_users_own_tolerance():
    model = parse(
        """(float[8, 64] x) => (float[8, 64] y)
        { a = MatMul(x, w) b = MatMul(x, small) y = Add(a, b) }""",
        w=normal(64, 64),
        small=normal(64, 64, seed=1) / 100,
    )
    report = tb.bisect(model, target=targets.tf32, atol=1e-6)
    assert (report.verdict, report.culprit) == ("rounding", None)
    assert "By its own rounding, 'A' (MatMul) adds" in text(report)
    assert tb.bisect(model, target=targets.tf32, atol=0.1, rtol=0.01).verdict == "match"

    def same(expected, actual):
        return (expected["y"] == actual["y"]).all()

    assert tb.bisect(model, target=targets.tf32, accept=same).verdict == "rounding"


def test_rounding_that_ruins_an_output_is_no_match():
    model = parse(
        "(float[256] x) => (float[256] y) { n = Neg(x) angle = Mul(n, w) y = Sin(angle) }",
        w=np.float32(2999),
    )
    x, target = normal(256).astype(np.float16), tb.Custom(targets.fp16, "fp16")
    report = tb.bisect(model, x, target=target)
    assert (report.verdict, report.culprit) == ("rounding", None)
    assert "By its own rounding, 'ANGLE' (Mul) adds" in text(report)
    assert tb.bisect(model, x, target=target, atol=2).verdict == "match"


def test_an_output_that_should_be_zero_is_not_ruined_by_noise():
    model = parse(
        "(float[300] x) => (float[1] y) { m = ReduceMean(x) c = Sub(x, m) y = ReduceMean(c) }"
    )
    assert tb.compare(model, normal(300), outputs=np.float32([3e-8])).verdict == "match"


def test_a_fault_that_the_outputs_hide_comes_with_their_error():
    model = parse("(float[8] x) => (float[8] y) { a = Neg(x) y = Add(a, w) }", w=np.float32(1e5))
    report = locate(model, target=Planted("A"))
    assert report.culprit.name == "A"
    assert "the output 'y' has a relative error of 7.5e-06" in text(report)


def test_overflow_in_an_fp16_model():
    def in_real_fp16(model, inputs, profile):
        wanted = targets.outputs(model)
        outputs = targets.fp16(widen(model), widened(inputs), profile)
        return {name: outputs[name].astype(np.float16) for name in wanted}

    report = bisect_case("fp16_layernorm_overflow", target=in_real_fp16)
    assert [(each.verdict, each.culprit.name) for each in report.findings] == [
        ("overflow", "square")
    ]
    assert "783225" in text(report)
    # Left alone, ONNX Runtime keeps the inner tensors in FP32, and nothing overflows.
    assert bisect_case("fp16_layernorm_overflow", target=targets.healthy).verdict == "match"


@pytest.mark.parametrize(
    ("first", "second", "words"),
    [
        (1e5, 1e-3, "weight 'w', which reaches 100000"),
        (6e4, 1e-3, "writes 'big'"),
        (1e-9, 6e4, "becomes 0"),
    ],
)
def test_overflow_under_the_fp16_flag(first, second, words):
    model = parse(
        "(float[8] x) => (float[8] y) { a = Neg(x) big = Mul(a, w) c = Neg(big) y = Mul(c, v) }",
        w=np.float32(first),
        v=np.float32(second),
    )
    report = tb.bisect(model, {"x": np.linspace(1e3, 2e3, 8, dtype=np.float32)}, target=FP16)
    assert (report.verdict, report.culprit.name) == ("overflow", "BIG"), report
    assert words in text(report)


def test_a_harmless_overflow_hides_no_defect():
    model = parse(
        "(float[4, 4] x) => (float[4, 4] y) { m = Add(x, mask) p = Softmax(m) y = Neg(p) }",
        mask=np.triu(np.full((4, 4), -1e9, np.float32), 1),
    )
    assert tb.bisect(model, target=FP16).verdict == "match"
    report = tb.bisect(model, target=tb.Custom(Planted("Y", base=targets.fp16), "fp16"))
    assert [(each.verdict, each.culprit.name) for each in report.findings] == [("wrong", "Y")]


@pytest.mark.parametrize("is_constant", [False, True])
def test_a_constant_beyond_fp16_is_a_weight_like_any_other(is_constant):
    model = parse(
        f"""(float[4, 4] x, float[4] off) => (float[4, 4] y) {{
        {"low = Constant<value = float {-1e9}>()" * is_constant}
        bias = Mul(off, low) m = Add(x, bias) p = Softmax(m) y = Neg(p) }}""",
        **({} if is_constant else {"low": np.float32(-1e9)}),
    )
    inputs = {"x": normal(4, 4), "off": np.float32([0, 0, 1, 1])}
    report = locate(model, inputs, target=FP16)
    assert (report.verdict, report.culprit.name) == ("overflow", "BIAS")
    assert "It reads the weight 'low'" in text(report)

    clamping = targets.fp16_with_clamped_weights
    assert locate(model, inputs, target=tb.Custom(clamping, "fp16")).verdict == "match"
    report = locate(model, inputs, target=tb.Custom(Planted("Y", base=clamping), "fp16"))
    assert [(each.verdict, each.culprit.name) for each in report.findings] == [("wrong", "Y")]


@pytest.mark.parametrize(
    ("result", "node", "first", "words"),
    [
        ("int32[4]", "Cast<to=6>(x)", np.nan, "casts nan to int32"),
        ("int32[4]", "Cast<to=6>(x)", 1e20, "casts 1e+20 to int32"),
        ("float[4]", "Relu(x)", np.nan, "holds NaN"),
        ("float[4]", "ScatterND(x, pairs, updates)", 1, "indices repeat"),
        ("float[4]", "ScatterElements(x, zeros, updates)", 1, "indices repeat"),
    ],
)
def test_undefined_behaviour_excuses_only_what_it_touches(result, node, first, words):
    weights = {"pairs": [[0], [-4]], "zeros": [0, 0], "updates": np.float32([5, 6])}
    model = parse(f"(float[4] x) => ({result} y) {{ y = {node} }}", **weights)
    inputs = {"x": np.float32([first, 1, 2, 3])}
    report = tb.bisect(model, inputs, target=after("y", put(0, 5)))
    assert (report.verdict, report.culprit.name) == ("undefined", "Y")
    assert words in text(report)
    assert tb.bisect(model, inputs, target=after("y", put(2, 5))).verdict == "wrong"


def test_an_index_out_of_range_is_undefined():
    model = parse("(float[4] x, int64[2] i) => (float[2] y) { a = Neg(x) y = Gather(a, i) }")
    inputs = {"x": normal(4), "i": np.array([1, 9])}
    report = tb.bisect(model, inputs, target=lambda *_: {"y": np.zeros(2, np.float32)})
    assert (report.verdict, report.culprit.name) == ("undefined", "Y")
    assert "index 9 is out of range" in text(report)


def test_random_numbers_are_undefined():
    model = parse("(float[4] x) => (float[4] y) { r = RandomNormalLike(x) y = Add(x, r) }")
    report = tb.bisect(model, target=Planted("R"))
    assert (report.verdict, report.culprit.name) == ("undefined", "R")


def test_with_no_onnxruntime_the_evaluator_is_the_reference(monkeypatch):
    monkeypatch.setattr("importlib.util.find_spec", lambda name: None)
    report = tb.bisect(chain(), target=Planted("T1"))
    assert report.culprit.name == "T1"
    assert "ONNX Runtime is not installed" in text(report)


@pytest.mark.parametrize(
    ("x", "verdict", "words"),
    [
        ([np.nan, np.nan], "unchecked", "even the reference gives only NaN. The input 'x'"),
        ([-1, -2], "unchecked", "It starts at 'ROOT'."),
        ([-1, 2], "match", "The reference gives NaN in ['y'] too. It starts at 'ROOT'."),
    ],
)
def test_nan_on_both_sides_is_not_passed_over(x, verdict, words):
    model = parse("(float[2] x) => (float[2] y) { root = Sqrt(x) y = Neg(root) }")
    inputs = {"x": np.float32(x)}
    for report in (
        tb.bisect(model, inputs, target=targets.healthy),
        tb.compare(model, inputs, outputs=targets.healthy(model, inputs, None)),
    ):
        assert report.verdict == verdict and words in text(report)


def test_a_match_at_one_shape_of_a_profile_points_to_the_sweep():
    profile = {"x": ((1, 8), (2, 8), (8, 8))}
    options = {"profile": profile, "shapes": [], "target": targets.healthy}
    report = tb.bisect(chain(2, "n, 8"), normal(2, 8), **options)
    assert report.verdict == "match" and "or `sweep` the ONNX model" in text(report)
