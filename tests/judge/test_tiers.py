"""A large model is judged by the cheapest tier that can, and large weights get no noise."""

import numpy as np
import pytest

import trt_bisect as tb
from benchmarks.attention import attention_model
from tests import targets
from tests.models import normal, parse
from trt_bisect.graph import edit
from trt_bisect.judge import ErrorBound, Reference
from trt_bisect.judge.error_bound import weights
from trt_bisect.judge.error_bound.draws import Draws
from trt_bisect.judge.error_bound.noise import NoisyModel
from trt_bisect.loading.spill import spilled
from trt_bisect.trials.runner import Runner


@pytest.fixture(scope="module")
def reference():
    with Runner(tb.OnnxRuntime()) as runner:
        yield Reference(runner)


@pytest.fixture
def full_draws(monkeypatch):
    """Collects the number of each full draw that is made."""
    made, make = [], Draws.make

    def counting(self, names, draws):
        made.extend(draws)
        return make(self, names, draws)

    monkeypatch.setattr(Draws, "make", counting)
    return made


def attention():
    return attention_model(2, 256, 128, 8, np.float32)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
def test_rounding_passes_with_no_full_draw(reference, full_draws, precision):
    model, inputs = attention()
    bound = ErrorBound(reference, model, inputs, precision)
    (found,) = bound.measure(getattr(targets, precision)(edit.copy(model), inputs, None)).values()
    least, most = bound.typical_error()["b1/skip2"]
    assert (found.is_wrong, full_draws) == (False, [])
    assert least / 4 < found.relative_error < 2 * most


def test_the_light_draw_allows_little_that_the_full_ones_would_not(reference):
    model, inputs = attention()
    bound = ErrorBound(reference, model, inputs, "tf32")
    assert bound.agrees(targets.tf32(edit.copy(model), inputs, None))
    ratios = bound.allowance_so_far("b1/skip2") / bound.allowance("b1/skip2")
    assert 0.3 < np.median(ratios) < 1 and ratios.max() < 2.5


def scaled_product(gains):
    rows, columns = gains.shape
    graph = f"(float[{rows}, 4096] x) => (float[?, ?] y) {{ s = MatMul(x, w) y = Mul(s, k) }}"
    model = parse(graph, w=normal(4096, columns) / 64, k=gains.astype(np.float32))
    return model, {"x": normal(rows, 4096, seed=1)}


def test_large_elements_do_not_excuse_small_ones(reference):
    """As with boxes beside their scores, in too few rows to tell the columns apart."""
    gains = np.where(np.arange(1024) < 600, 1e3, 1e-2) * np.ones((4, 1))
    bound = ErrorBound(reference, *scaled_product(gains), "tf32")
    actual = bound.expected["y"].copy()
    actual[:, 600:] *= 1.2
    assert not bound.agrees({"y": actual})


def test_a_large_row_and_a_large_column_do_not_excuse_their_crossing(reference):
    gains = np.ones((128, 1024))
    gains[:16] = gains[:, :128] = 100
    bound = ErrorBound(reference, *scaled_product(gains), "tf32")
    actual = bound.expected["y"].copy()
    actual[:16, :128] += 5
    assert not bound.agrees({"y": actual})


@pytest.mark.parametrize("error", [0.1, np.nan, np.inf])
def test_one_wrong_element_is_still_enough(reference, error):
    bound = ErrorBound(reference, *attention(), "tf32")
    actual = bound.expected["b1/skip2"].copy()
    actual[0, 200, 17] += error
    assert bound.measure({"b1/skip2": actual})["b1/skip2"].wrong_elements == 1


def test_an_output_that_is_off_throughout_takes_two_full_draws(reference, full_draws):
    bound = ErrorBound(reference, *attention(), "tf32")
    right = bound.expected["b1/skip2"]
    assert not bound.agrees({"b1/skip2": right + 0.03 * normal(*right.shape, seed=3)})
    assert full_draws == [0, 1]


def test_two_wrong_runs_are_held_against_each_other_with_no_more_draws(reference, full_draws):
    bound = ErrorBound(reference, *attention(), "tf32")
    right, names = bound.expected["b1/skip2"], ["b1/skip2"]
    wrong, near, far = (
        {"b1/skip2": right + normal(*right.shape, seed=3) + size * normal(*right.shape, seed=4)}
        for size in (0, 0.001, 0.1)
    )
    assert not bound.agrees(wrong)
    assert bound.close_to(wrong, near, names) and not bound.close_to(wrong, far, names)
    assert full_draws == [0, 1]


def test_a_row_that_one_light_draw_moves_too_little_takes_no_full_draw(reference, full_draws):
    """Each sensitive row hangs on one number, which a draw may happen to leave where it was."""
    model = parse(
        """(float[4096, 512] x, float[4096, 1] k) => (float[4096, 512] y) {
        s = MatMul(x, w) t = Mul(s, k) u = Sin(t) p = MatMul(x, v) y = Add(p, u) }""",
        w=normal(512, 1) / 23,
        v=normal(512, 512, seed=1) / 23,
    )
    inputs = {
        "x": normal(4096, 512, seed=2),
        "k": np.float32(np.arange(4096) % 128 == 0)[:, None] * 30,
    }
    bound = ErrorBound(reference, model, inputs, "tf32")
    assert bound.agrees(targets.tf32(edit.copy(model), inputs, None))
    assert full_draws == [] and bound._estimates["y"].draws > 1


def test_a_shape_that_the_noise_changes_is_left_to_the_full_draws(reference):
    model = parse(
        """(float[16384, 128] x) => (float[16384, 128] s, float y) {
        s = MatMul(x, w) m = Greater(s, zero) i = NonZero(m) t = Transpose(i) g = GatherND(s, t)
        e = Tanh(g) y = ReduceMean<keepdims=0>(e) }""",
        w=normal(128, 128),
        zero=np.float32(0),
    )
    inputs = {"x": normal(16384, 128, seed=1)}
    bound = ErrorBound(reference, model, inputs, "tf32")
    assert bound.agrees(targets.tf32(edit.copy(model), inputs, None))


WITH_A_WEIGHT = {
    "y = MatMul(x, w)": ((3, 40, 96), (96, 64)),
    "v = Transpose(w) y = MatMul(x, v)": ((40, 96), (64, 96)),
    "y = Gemm<transB=1>(x, w)": ((40, 96), (64, 96)),
    "y = Gemm<transA=1>(x, w)": ((96, 40), (96, 64)),
    "y = Conv<group=2>(x, w)": ((2, 64, 7, 7), (32, 32, 3, 3)),
    "y = ConvTranspose(x, w)": ((2, 64, 7), (64, 32, 3)),
}


def with_a_weight(nodes, size=1.0):
    shape, weight = WITH_A_WEIGHT[nodes]
    graph = f"(float{list(shape)} x) => (float[{', '.join('?' * len(shape))}] y) {{ {nodes} }}"
    return parse(graph, w=normal(*weight) * np.float32(size)), {"x": normal(*shape, seed=1)}


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("nodes", WITH_A_WEIGHT)
def test_a_large_weight_gets_no_noise_and_the_same_bound(reference, monkeypatch, nodes, precision):
    model, inputs = with_a_weight(nodes)
    before = ErrorBound(reference, model, inputs, precision).allowance("y")
    monkeypatch.setattr(weights, "LARGE", 2**12)
    graph = NoisyModel(model, inputs, precision).graph
    assert all(graph.op(index) in nodes for index in graph.consumers["w"])
    bound = ErrorBound(reference, model, inputs, precision)
    assert bound.agrees(getattr(targets, precision)(edit.copy(model), inputs, None))
    assert np.median(bound.allowance("y") / before) == pytest.approx(1, abs=0.15)


def test_a_large_weight_of_subnormal_numbers_may_still_round(reference, monkeypatch):
    monkeypatch.setattr(weights, "LARGE", 2**12)
    model, inputs = with_a_weight("y = MatMul(x, w)", size=1e-6)
    inputs["x"] *= 1000
    actual = targets.fp16(edit.copy(model), inputs, None)
    (found,) = ErrorBound(reference, model, inputs, "fp16").measure(actual).values()
    assert found.relative_error > 0.01 and not found.is_wrong


def passes(reference, model, inputs, precision, target=None):
    actual = (target or getattr(targets, precision))(edit.copy(model), inputs, None)
    return ErrorBound(reference, model, inputs, precision).agrees(actual)


@pytest.mark.parametrize("precision", ["tf32", "fp16"])
@pytest.mark.parametrize("last", ["Softmax(s)", "LayerNormalization(s, g)"])
@pytest.mark.parametrize("alike", ["columns", "one row"])
def test_the_columns_of_a_large_weight_round_apart(reference, alike, last, precision):
    """The last node takes away what all columns have in common, and leaves their own errors."""
    weight, x = normal(256, 4096), np.eye(16, 256, dtype=np.float32)
    if alike == "columns":
        weight, x = weight / 50 + normal(256, 1, seed=2), normal(16, 256, seed=1)
    graph = f"(float[16, 256] x) => (float[16, 4096] y) {{ s = MatMul(x, w) y = {last} }}"
    assert passes(reference, parse(graph, w=weight, g=np.ones(4096, "f")), {"x": x}, precision)


@pytest.mark.parametrize(
    "nodes", ["s = MatMul(x, w) y = Mul(s, k)", "s = Mul(x, k) y = Gemm<transB=1>(s, w)"]
)
def test_a_few_channels_of_a_large_weight_may_be_subnormal(reference, nodes):
    gains = np.where(np.arange(1024) < 20, 1e4, 1e-3).astype(np.float32)
    weight = normal(1024, 1024) * np.where(gains > 1, 1e-7, 0.1).astype(np.float32)
    model = parse(f"(float[16, 1024] x) => (float[16, 1024] y) {{ {nodes} }}", w=weight, k=gains)
    assert passes(reference, model, {"x": normal(16, 1024, seed=1)}, "fp16")


def test_a_large_weight_that_underflows_is_no_rounding(reference, monkeypatch):
    monkeypatch.setattr(weights, "LARGE", 2**12)
    model, inputs = with_a_weight("y = MatMul(x, w)", size=1e-9)
    assert not passes(reference, model, {"x": inputs["x"] * 1000}, "fp16")


@pytest.mark.parametrize(
    "nodes",
    [
        "g = Gather(h, i) y = Cast<to=1>(g)",
        "f = Cast<to=1>(h) y = Tanh(f)",
        "f = Cast<to=1>(h) y = MatMul(x, f)",
        "y = Cast<to=1>(h)",
    ],
)
def test_a_large_weight_keeps_the_rounding_of_a_cast(reference, nodes):
    graph = f"(int64[5] i, float[5, 1024] x) => (float[?, ?] y) {{ h = Cast<to=10>(w) {nodes} }}"
    model, inputs = parse(graph, w=normal(1024, 1024)), {"i": np.arange(5), "x": normal(5, 1024)}
    assert passes(reference, model, inputs, "fp32", targets.strict_fp16)


def test_only_the_gathered_rows_of_a_table_are_widened_and_rounded(reference):
    table = normal(40000, 128, dtype=np.float16)
    graph = "(int64[5] i) => (float16[5, 128] y) { g = Gather(table, i) y = Tanh(g) }"
    inputs = {"i": np.arange(5) * 999}
    with spilled(parse(graph, table=table)) as model:
        assert [node.op_type for node in edit.widen(model).graph.node] == ["Gather", "Cast", "Tanh"]
        bound = ErrorBound(reference, model, inputs, "tf32")
        assert bound.agrees({"y": np.tanh(table[inputs["i"]])})
        assert not bound.agrees({"y": np.tanh(table[inputs["i"] + 1])})
