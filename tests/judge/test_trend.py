"""An error of one sign is a fault however wide the bound is, unless rounding can have that sign."""

import json

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import locate, normal, parse, text
from trt_bisect.graph import edit
from trt_bisect.judge import ErrorBound, Reference
from trt_bisect.judge.error_bound.borrowed import BorrowedBound
from trt_bisect.trials.runner import Runner


@pytest.fixture(scope="module")
def reference():
    with Runner(tb.OnnxRuntime()) as runner:
        yield Reference(runner)


def long_product(rows=8):
    weight = (normal(3072, 64) / 55).astype(np.float16)
    graph = f"(float16[{rows}, 3072] x) => (float16[{rows}, 64] y) {{ y = MatMul(x, w) }}"
    return parse(graph, w=weight), {"x": normal(rows, 3072, seed=1, dtype=np.float16)}


def behind_cancellation(element, shift, size=1000):
    graph = f"({element}[{size}] x) => ({element}[{size}] y) {{ a = Add(x, k) y = Sub(a, k) }}"
    return parse(graph, k=shift)


def scattered(values, seed):
    """Move each value by 0.6% of 1, up or down."""
    return values + 0.006 * np.sign(normal(*values.shape, seed=seed))


def one_percent_off(model, inputs, profile):
    results = targets.healthy(model, inputs, profile)
    has_product = targets.find(model, "Y") is not None
    return {name: x * np.float16(1.01 if has_product else 1) for name, x in results.items()}


@pytest.mark.parametrize("factor", [1.09, 0.97])
def test_a_factor_behind_cancellation_is_wrong(factor):
    model, inputs = behind_cancellation("float", np.float32(1e5)), {"x": normal(1000)}
    right = targets.healthy(model, inputs, None)["y"]
    assert tb.compare(model, inputs, outputs={"y": right}).verdict == "match"
    assert tb.compare(model, inputs, outputs={"y": right * np.float32(factor)}).verdict == "wrong"


def test_the_report_and_the_saved_allowance_show_the_factor():
    model, inputs = long_product()
    report = locate(model, inputs, target=tb.Custom(one_percent_off, "fp16"))
    assert (report.verdict, report.culprit.name) == ("wrong", "Y")
    assert "the values are about 1.01 * reference" in text(report)
    (difference,) = json.loads(report.to_json())["findings"][0]["differences"]
    assert difference["trend"] == pytest.approx([1.01, 0], abs=5e-4)
    saved = report.reproducer
    right, allowance = saved.expected["y"], saved.allowance["y"]
    assert (abs(saved.actual["y"] - right) > allowance).any()
    assert (abs(right.astype(np.float16) - right) <= allowance).all()


@pytest.mark.parametrize("rows", [8, 2048])  # The larger one has a light draw.
@pytest.mark.parametrize(("factor", "offset"), [(1.01, 0), (0.99, 0), (1, 0.01), (1, -0.01)])
def test_a_small_factor_or_offset_in_a_long_product_is_wrong(reference, rows, factor, offset):
    bound = ErrorBound(reference, *long_product(rows), "tf32")
    right = bound.expected["y"]
    assert not bound.agrees({"y": (right * factor + offset).astype(np.float16)})
    assert bound.agrees({"y": right.astype(np.float16)})
    assert bound.agrees({"y": scattered(right, 2)})


def test_a_pass_by_the_light_draw_excuses_no_later_factor(reference):
    """One bound judges each build of a model, and each workaround for it."""
    model, inputs = behind_cancellation("float", np.float32(1e5), 2**21), {"x": normal(2**21)}
    bound = ErrorBound(reference, model, inputs, "tf32")
    right = bound.expected["y"]
    assert bound.agrees({"y": scattered(right, 2)})
    assert not bound.agrees({"y": right * np.float32(1.05)})
    assert bound.agrees({"y": scattered(right, 3)})


def test_another_sample_borrows_no_pass_for_a_factor(reference):
    bound = ErrorBound(reference, *long_product(), "tf32")
    right = bound.expected["y"]
    borrowed = BorrowedBound(bound, bound.measure({"y": scattered(right, 2)}))
    assert borrowed.passes({"y": right}, {"y": scattered(right, 3)})
    assert not borrowed.passes({"y": right}, {"y": right * 1.01})


def test_a_far_smaller_sample_borrows_a_smaller_bound(reference):
    bound = ErrorBound(reference, *long_product(), "tf32")
    small = bound.expected["y"] / 100
    borrowed = BorrowedBound(bound, bound.measure({"y": scattered(bound.expected["y"], 2)}))
    assert borrowed.passes({"y": small}, {"y": scattered(bound.expected["y"], 3) / 100})
    one_off = small.copy()
    one_off[3, 5] += 0.002
    assert not borrowed.passes({"y": small}, {"y": one_off})


@pytest.mark.parametrize("rows", [2, 64])
def test_truncation_may_add_up_to_a_factor(reference, rows):
    products = " ".join(f"t{n + 1} = MatMul(t{n}, w)" for n in range(30))
    weight = np.linalg.qr(normal(64, 64))[0]
    model = parse(f"(float[{rows}, 64] t0) => (float[{rows}, 64] t30) {{ {products} }}", w=weight)
    bound = ErrorBound(reference, model, inputs := {"t0": normal(rows, 64, seed=1)}, "tf32")
    (found,) = bound.measure(targets.tf32(edit.copy(model), inputs, None)).values()
    assert found.trend[0] < 0.985 and not found.is_wrong
    assert not bound.agrees({"t30": bound.expected["t30"] * 0.9})


def deep_model(tail="y = Identity(n)", **scalars):
    """Give a model whose draws scatter by 10%, and tilt the output by over 1% as they do."""
    steps, weights = [], {"g": np.ones(64, np.float16)}
    for n in range(16):
        weights[f"w{n}"] = np.float16(normal(64, 64, seed=n) / 2)
        steps += f"a{n} = MatMul(t{n}, w{n}) b{n} = Erf(a{n})", f"t{n + 1} = Add(t{n}, b{n})"
    steps.append(f"n = LayerNormalization(t16, g) {tail}")
    graph = f"(float16[64, 64] t0) => (float16[64, 64] y) {{ {' '.join(steps)} }}"
    return parse(graph, **weights, **scalars), {"t0": normal(64, 64, seed=99, dtype=np.float16)}


def test_the_tilt_that_comes_with_scatter_excuses_no_clean_factor(reference):
    model, inputs = deep_model()
    bound = ErrorBound(reference, model, inputs, "tf32")
    assert bound.agrees(targets.strict_fp16(model, inputs, None))
    for factor in (0.98, 0.99, 1.01, 1.02):
        assert not bound.agrees({"y": np.float16(bound.expected["y"] * factor)})


def test_a_magnified_scalar_is_rounding_behind_a_deep_model_too(reference):
    tail = "square = Mul(a, a) d = Sub(square, b) y = Mul(n, d)"
    a, b = np.float16(1.1), np.float16(1.191)
    bound = ErrorBound(reference, *deep_model(tail, a=a, b=b), "tf32")
    factor = float(a * a - b) / (float(a) ** 2 - float(b))
    (found,) = bound.measure({"y": np.float16(bound.expected["y"] * factor)}).values()
    assert abs(found.trend[0] - 1) > 0.005 and not found.is_wrong


def test_a_rounded_scalar_may_be_magnified_to_a_factor(reference):
    graph = "(float[256] x) => (float[256] y) { d = Sub(a, b) y = Mul(x, d) }"
    model, inputs = parse(graph, a=np.float32(3.0), b=np.float32(2.9814)), {"x": normal(256)}
    actual = targets.fp16(edit.copy(model), inputs, None)
    (found,) = ErrorBound(reference, model, inputs, "fp16").measure(actual).values()
    assert abs(found.trend[0] - 1) > 0.02 and not found.is_wrong


@pytest.mark.parametrize("spread", [0, 0.1, 0.3, 1, 10])
@pytest.mark.parametrize("centre", [0, 0.3])
def test_coarse_steps_are_rounding_and_no_trend(reference, centre, spread):
    model = behind_cancellation("float16", np.float16(1500))
    inputs = {"x": (centre + spread * normal(1000)).astype(np.float16)}
    bound = ErrorBound(reference, model, inputs, "tf32")
    assert bound.agrees(targets.strict_fp16(model, inputs, None))


def test_an_approximation_may_keep_its_sign(reference):
    model = parse("(float16[4096] x) => (float16[4096] y) { y = Sigmoid(x) }")
    bound = ErrorBound(reference, model, {"x": normal(4096, dtype=np.float16) - 5}, "tf32")
    (found,) = bound.measure({"y": bound.expected["y"] + np.float32(2**-11)}).values()
    assert found.trend and not found.is_wrong
