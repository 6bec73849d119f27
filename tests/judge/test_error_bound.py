"""The allowance holds where noise alone would mislead: poles, equalities, integers, shapes."""

import numpy as np
import onnx
import pytest

from tests import targets
from tests.models import chain, locate, normal, parse
from trt_bisect import OnnxRuntime
from trt_bisect.judge.causes.explain import explain
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import Reference
from trt_bisect.trials.runner import Runner


@pytest.fixture(scope="module")
def judge():
    """The bound for a model, and what a target that only rounds so gives for it."""
    with Runner(OnnxRuntime()) as runner:

        def judge(model, x, precision):
            copy = onnx.ModelProto.FromString(model.SerializeToString())
            rounded = getattr(targets, precision, targets.healthy)(
                copy, {"x": x}, {"x": [x.shape] * 3}
            )
            return ErrorBound(Reference(runner), model, {"x": x}, precision), rounded

        yield judge


@pytest.mark.parametrize("opset", [6, 7, 9, 11, 13, 18, 21, 22, 23])
@pytest.mark.parametrize("rows", [16, 1100])  # Large tensors get their noise in another way.
def test_every_opset(judge, opset, rows):
    model = parse(
        f"(float[{rows}, 64] x) => (float[{rows}, 64] y) {{ s = MatMul(x, w) y = Tanh(s) }}",
        opset,
        w=normal(64, 64) / 8,
    )
    bound, _ = judge(model, normal(rows, 64, seed=1), "fp32")
    exact = bound.expected["y"]
    assert bound.agrees({"y": exact * (1 + 5e-6)})
    assert not bound.agrees({"y": exact * 1.001})


@pytest.mark.parametrize(
    ("result", "nodes", "precision", "shift"),
    [
        ("float", "s = MatMul(x, w) y = Div(x, s)", "tf32", 0),
        ("float", "s = MatMul(x, w) d = Sub(x, s) a = Abs(d) y = Log(a)", "fp16", 0),
        ("float", "t = Tanh(x) y = LayerNormalization(t, ones)", "fp16", -6),
        ("bool", "s = MatMul(x, w) top = ReduceMax<axes=[1]>(s) y = Equal(s, top)", "fp16", 0),
        ("float", "s = MatMul(x, w) i = Cast<to=6>(s) y = Cast<to=1>(i)", "fp16", 0),
    ],
)
def test_no_alarm(judge, result, nodes, precision, shift):
    weights = {"w": normal(64, 64), "ones": np.ones(64, np.float32)}
    model = parse(f"(float[n, 64] x) => ({result}[n, 64] y) {{ {nodes} }}", **weights)
    bound, rounded = judge(model, normal(2048, 64, seed=1) + shift, precision)
    assert bound.agrees(rounded)
    assert shift or not bound.agrees({"y": np.roll(rounded["y"], 1)})


@pytest.mark.parametrize(
    ("result", "nodes", "garbage"),
    [
        ("int32[4, 64]", "y = Cast<to=6>(x)", -7),
        ("int64[4]", "y = ArgMax<axis=1, keepdims=0>(x)", 12345),
        ("bool[4, 64]", "top = ReduceMax<axes=[1]>(x) y = Equal(x, top)", False),
    ],
)
def test_a_near_tie_does_not_excuse_garbage(judge, result, nodes, garbage):
    model = parse(f"(float[4, 64] x) => ({result} y) {{ {nodes} }}")
    bound, rounded = judge(model, np.round(normal(4, 64) * 3) + 1000, "fp16")
    assert not bound.agrees({"y": np.full_like(rounded["y"], garbage)})


def test_a_shape_that_ties_decide_may_move_only_a_little(judge):
    model = parse(
        """(float[512, 64] x) => (int64[2, n] y)
        { s = MatMul(x, w) above = Greater(s, zero) y = NonZero(above) }""",
        w=normal(64, 64),
        zero=np.float32(0),
    )
    bound, rounded = judge(model, normal(512, 64, seed=1), "tf32")
    (difference,) = bound.measure(rounded).values()
    assert (difference.is_wrong, difference.is_compared) == (False, False)
    assert not bound.agrees({"y": rounded["y"][:, :1000]})


def test_default_attributes_of_functions_are_kept(judge):
    function = """<domain: "local", opset_import: ["" : 17]>
        Leak <slope: float = 0.9> (a) => (b) { b = LeakyRelu <alpha: float = @slope> (a) }"""
    model = parse("(float[64] x) => (float[64] y) { y = local.Leak(x) }", functions=function)
    x = normal(64)
    bound, _ = judge(model, x, "fp32")
    assert not bound.agrees({"y": np.where(x > 0, x, x * 0.01)})


def test_overflow_with_values_on_the_edge(judge):
    model = parse(
        "(float[n, 64] x) => (float[n, 64] y) { y = MatMul(x, w) }", w=normal(64, 64) * 5e3
    )
    bound, rounded = judge(model, normal(1024, 64, seed=1), "fp16")
    assert explain(bound, rounded).verdict == "overflow"
    rounded["y"][0] = 5
    assert explain(bound, rounded) is None


def test_an_unsorted_topk_may_only_reorder(judge):
    model = parse("(float[32] x) => (float[5] y) { y, at = TopK<sorted=0>(x, k) }", k=[5])
    bound, rounded = judge(model, normal(32), "fp32")
    assert explain(bound, {"y": rounded["y"][::-1]}).verdict == "undefined"
    assert explain(bound, {"y": rounded["y"] + 1}) is None


def test_each_turn_of_a_loop_gets_noise_of_its_own(judge):
    model = parse(
        """(float[16384] x) => (float[16384] y) {
            y = Loop(turns, go, x) <body = step
            (int64 i, bool on, float[16384] a) => (bool more, float[16384] b)
            { more = Identity(on) b = Mul(a, one) }> }""",
        turns=np.array(200),
        go=np.array(True),
        one=np.float32(1),
    )
    x = normal(16384)
    bound, _ = judge(model, x, "fp32")
    bound = ErrorBound(bound.reference, model, {"x": x}, "fp16")
    assert not bound.agrees({"y": x * 1.5})


INVERTED = "off = Sub(one, keep) bias = Mul(off, low)"


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize(
    ("dtype", "nodes"),
    [
        ("int64", f"row = Unsqueeze(mask, axis) keep = Cast<to=1>(row) {INVERTED}"),
        ("float", f"keep = Identity(mask) {INVERTED}"),
        ("bool", f"m = Cast<to=1>(mask) keep = Mul(m, causal) {INVERTED}"),
        ("float", f"keep = Trilu<upper=0>(causal) {INVERTED}"),
        (
            "float",
            "on = Equal(mask, one) zero = Sub(one, one) bias = Where(on, zero, low)",
        ),
        (
            "float",
            """go = Constant<value=bool {1}>() bias = If(go) <
                then_branch = a () => (float[16] b) { off = Sub(one, mask) b = Mul(off, low) },
                else_branch = c () => (float[16] d) { d = Neg(mask) }>""",
        ),
    ],
)
def test_an_attention_mask_does_not_excuse_everything(judge, dtype, nodes, precision):
    model = parse(
        f"""(float[16, 16] x, {dtype}[16] mask) => (float[16, 16] y)
        {{ {nodes} scores = Add(x, bias) y = Softmax(scores) }}""",
        one=np.float32(1),
        low=np.float32(-1e4 if precision == "fp16" else np.finfo(np.float32).min),
        axis=np.array([0]),
        causal=np.tri(16, dtype=np.float32),
    )
    mask = (np.arange(16) < 12).astype(np.float32 if dtype == "float" else dtype)
    reference = judge(chain(1), normal(2, 8), "fp32")[0].reference
    bound = ErrorBound(reference, model, {"x": normal(16, 16), "mask": mask}, precision)
    exact = bound.expected["y"]
    assert bound.typical_error()["y"][1] < 0.01
    assert bound.agrees({"y": exact.astype(np.float16) if precision == "fp16" else exact})
    assert not bound.agrees({"y": exact * 1.05})


def test_whole_numbers_that_are_no_mask_still_round(judge):
    """A compiler may turn (x - 128) * s into x * s - 128 * s."""
    model = parse(
        "(float[256] x) => (float[256] y) { d = Sub(x, mean) y = Mul(d, s) }",
        mean=np.float32(128),
        s=np.float32(0.017),
    )
    x, s = np.arange(256, dtype=np.float32), np.float16(0.017)
    assert judge(model, x, "fp16")[0].agrees({"y": x.astype(np.float16) * s - 128 * s})


def test_a_table_of_indices_that_is_worked_out_in_floats_may_round():
    model = parse(
        """(int64[18] x) => (int64[18] y) {
        l = Log(places) d = Div(l, base) m = Mul(d, count) bucket = Cast<to=7>(m)
        y = Add(bucket, x) }""",
        places=(np.arange(1, 19) / 8).astype(np.float16),
        base=np.float16(np.log(16)),
        count=np.float16(8),
    )
    assert locate(model, np.zeros(18, np.int64), target=targets.strict_fp16).verdict == "match"


def test_a_part_of_the_loss_from_truncation_can_move_an_element_most(judge):
    """As in a vocoder's phase: for some columns, all of the loss is a whole period."""
    weights = np.random.default_rng(0).uniform(1, 2, (4096, 512)) * np.geomspace(0.01, 1, 512)
    graph = "(float[1, 4096] x) => (float[1, 512] y) { s = MatMul(x, w) y = Sin(s) }"
    x = np.random.default_rng(1).uniform(1, 2, (1, 4096)).astype(np.float32)
    bound, truncated = judge(parse(graph, w=weights.astype(np.float32)), x, "tf32")
    assert bound.agrees(truncated)
