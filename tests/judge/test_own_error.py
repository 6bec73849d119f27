"""The cheap bound saves draws, and passes nothing that they would fail."""

from functools import partial

import numpy as np
import pytest

from tests.models import locate, normal, parse, text
from tests.targets import strict_fp16, summed_in_fp16
from trt_bisect import OnnxRuntime
from trt_bisect.judge import ErrorBound, OwnErrors, Reference
from trt_bisect.judge.error_bound.draws import Draws
from trt_bisect.tensors import cast
from trt_bisect.trials.runner import Runner

NODES = [
    "MatMul(x, w)",
    "Gemm<alpha=0.5, transB=1>(x, w)",
    "Softmax(x)",
    "Softmax<axis=0>(x)",
    "Sub(x, w)",
    "Div(x, w)",
    "Exp(x)",
    "Erf(x)",
    "Sin(x)",
    "Relu(x)",
    "Transpose(x)",
]
TYPES = {"float16": np.float16, "float": np.float32}


@pytest.fixture(scope="module")
def reference():
    with Runner(OnnxRuntime()) as runner:
        yield Reference(runner)


def one_node(reference, node, element):
    dtype, shape = TYPES[element], f"{element}[64, 64]"
    model = parse(f"({shape} x) => ({shape} y) {{ y = {node} }}", w=normal(64, 64, dtype=dtype))
    inputs = {"x": 2 * normal(64, 64, seed=1, dtype=dtype)}
    bound = ErrorBound(reference, model, inputs, "tf32")
    return bound, OwnErrors(reference, model, inputs, "tf32", forgive_overflow=False), dtype


@pytest.mark.parametrize("element", TYPES)
@pytest.mark.parametrize("node", NODES)
def test_it_fails_what_the_draws_fail(reference, node, element):
    bound, own, dtype = one_node(reference, node, element)
    exact, allowance = bound.expected["y"], bound.allowances(in_full=True)["y"]
    rng, failed = np.random.default_rng(0), 0
    for at in rng.integers(0, 64, (2, 2)):
        one_off = exact.copy()
        one_off[tuple(at)] += 1.5 * allowance[tuple(at)] + 1e-7
        actual = {"y": one_off.astype(dtype)}
        if not bound.agrees(actual):
            failed += 1
            assert own.measure(actual)["y"].is_wrong
    assert own.measure({"y": (exact * 1.02).astype(dtype)})["y"].is_wrong
    assert failed or element == "float16"  # There, sums in FP16 may excuse one element.


@pytest.mark.parametrize("node", NODES)
def test_a_rounded_result_takes_no_draw(reference, node, monkeypatch):
    bound, own, dtype = one_node(reference, node, "float16")
    actual = {"y": bound.expected["y"].astype(dtype)}
    full = bound.measure(actual)["y"]
    monkeypatch.delattr(Draws, "_run")
    cheap = own.measure(actual)["y"]
    assert not cheap.is_wrong
    assert cheap.unequal_elements == full.unequal_elements
    assert cheap.relative_error == pytest.approx(full.relative_error, rel=1e-3)


@pytest.mark.parametrize("value", [np.nan, np.inf, -np.inf])
def test_one_value_that_is_not_finite_is_wrong(reference, value):
    bound, own, dtype = one_node(reference, "Erf(x)", "float16")
    actual = bound.expected["y"].astype(dtype)
    actual[40, 3] = value
    assert own.measure({"y": actual})["y"].is_wrong


def test_every_fp16_value_is_widened_as_numpy_does_it():
    every = np.tile(np.arange(2**16, dtype=np.uint16), 3).view(np.float16).reshape(3, -1).T
    np.testing.assert_array_equal(cast(every, np.float32), every.astype(np.float32), strict=True)


def test_subnormal_results_that_are_rounded_twice_take_no_draw(reference, monkeypatch):
    x = normal(256, 64, dtype=np.float16) / np.float16(2)
    x[:, :2] += np.float16(16)
    powers = np.exp((x - x.max(-1, keepdims=True)).astype("f")).astype(np.float16).astype("f")
    y = (powers / powers.sum(-1, keepdims=True)).astype(np.float16)
    model = parse("(float16[256, 64] x) => (float16[256, 64] y) { y = Softmax(x) }")
    assert ErrorBound(reference, model, {"x": x}, "tf32").agrees({"y": y})
    monkeypatch.delattr(Draws, "_run")
    own = OwnErrors(reference, model, {"x": x}, "tf32", forgive_overflow=False)
    assert not own.measure({"y": y})["y"].is_wrong


def cancelling_product(op):
    """Its model, inputs and result, with the running sum in FP16."""
    x = (0.3 * normal(32, 1536) + 2).astype(np.float16)
    w = 0.02 * (np.linspace(-1, 1, 1536)[:, None] * normal(16, seed=1) + 0.3 * normal(1536, 16))
    y = summed_in_fp16(x, w := w.astype(np.float16), 16)
    if op == "Conv":
        x, w, y = x.reshape(32, 384, 4), w.T.reshape(16, 384, 4), y[..., None]
    shapes = [f"float16{list(each.shape)}" for each in (x, y)]
    return parse(f"({shapes[0]} x) => ({shapes[1]} y) {{ y = {op}(x, w) }}", w=w), {"x": x}, y


@pytest.mark.parametrize("op", ["MatMul", "Gemm", "Conv"])
def test_a_sum_in_fp16_takes_no_draw(reference, op, monkeypatch):
    model, inputs, y = cancelling_product(op)
    monkeypatch.delattr(Draws, "_run")
    own = OwnErrors(reference, model, inputs, "tf32", forgive_overflow=False)
    assert not own.measure({"y": y})["y"].is_wrong


@pytest.mark.parametrize("op", ["MatMul", "Conv"])
def test_with_a_sum_in_fp16_it_still_fails_what_the_draws_fail(reference, op):
    model, inputs, y = cancelling_product(op)
    bound = ErrorBound(reference, model, inputs, "tf32")
    own = OwnErrors(reference, model, inputs, "tf32", forgive_overflow=False)
    one = (np.arange(y.size) == 77).reshape(y.shape)
    spoilt = [y + one * shift for shift in (0.05, 0.1, 0.2, 0.4, 0.8)]
    spoilt += [y * np.float32(scale) for scale in (1.01, 1.03, 1.1)]
    actual = [{"y": each.astype(np.float16)} for each in spoilt]
    wrong = [each for each in actual if not bound.agrees(each)]
    assert len(wrong) > 2
    assert all(own.measure(each)["y"].is_wrong for each in wrong)


ROTATED = """(float16[64, 64] x, float16[64, 64] z) => (float16[64, 64] y) {
    a = Mul(x, w) b = Mul(z, w) s = Add(a, b) f = Identity(s) t = Transpose(f) y = MatMul(t, w) }"""


def computing_twice(model, inputs, profile, is_off=False):
    """Marked, it computes the Transpose's operand again, with no rounding on the way."""
    found = strict_fp16(model, inputs, profile)
    if {"s", "t", "y"} <= found.keys() and "x" in inputs and "z" in inputs:
        w = normal(64, 64, dtype=np.float16)
        again = (inputs["x"].astype("f") * w + inputs["z"].astype("f") * w).astype(np.float16)
        found["t"] = again.T.copy()
        if is_off:
            found["t"][3, 5] += 0.03
        found["y"] = found["t"] @ w
    return found


@pytest.mark.parametrize(("is_off", "suspects"), [(False, []), (True, [4])])
def test_a_copy_that_was_computed_anew_is_no_suspect(is_off, suspects):
    model = parse(ROTATED, w=normal(64, 64, dtype=np.float16))
    inputs = {name: normal(64, 64, seed=n + 1, dtype=np.float16) for n, name in enumerate("xz")}
    report = locate(model, inputs, target=partial(computing_twice, is_off=is_off))
    assert report._tensors._scan.suspects == suspects
    assert ("with marked outputs" in text(report)) == is_off


def test_a_node_that_does_more_than_move_values_is_judged_by_itself():
    def rounding_up(model, inputs, profile):
        for node in model.graph.node:
            node.op_type = node.op_type.replace("Floor", "Ceil")
        return strict_fp16(model, inputs, profile)

    model = parse(
        "(float16[64, 64] x) => (float16[64, 64] y) { s = Mul(x, w) y = Floor(s) }",
        w=np.float16(1900),
    )
    x = np.random.default_rng(0).random((64, 64)).astype(np.float16)
    assert locate(model, x, target=rounding_up).culprit.op_type == "Floor"


def test_a_relu_of_a_sum_that_was_computed_anew_is_no_suspect():
    w, x = (normal(64, 64, seed=seed, dtype=np.float16) for seed in (0, 1))
    graph = "(float16[64, 64] x) => (float16[64, 64] y) { p = Mul(x, w) s = Add(p, w) y = Relu(s) }"

    def fusing(model, inputs, profile):
        found = strict_fp16(model, inputs, profile)
        if "x" in inputs and "y" in found:
            found["y"] = np.maximum(inputs["x"].astype("f") * w + w, 0).astype(np.float16)
        return found

    report = locate(parse(graph, w=w), x, target=fusing)
    assert (report.verdict, report._tensors._scan.suspects) == ("match", [])
