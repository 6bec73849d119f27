"""The default tolerance holds for each part of an output that has a scale of its own."""

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.detectors import outputs_of
from tests.models import locate, normal, parse, text
from trt_bisect.judge.columns import Columns
from trt_bisect.judge.reference import Reference
from trt_bisect.judge.shipping import shortfall
from trt_bisect.trials.runner import Runner


def detections(rows=200, classes=4):
    rng = np.random.default_rng(0)
    return np.hstack([rng.uniform(0, 640, (rows, 4)), rng.uniform(0, 1, (rows, classes))])


def scaled(array, where, factor):
    result = array.copy()
    result[where] *= factor
    return result


def test_inverted_scores_beside_boxes_are_no_match():
    graph = """(float[200, 8] x) => (float[200, 8] y) { left, right = Split<axis=1>(x)
        boxes = Mul(left, pixels) a = Add(right, k) s = Sub(a, k) y = Concat<axis=1>(boxes, s) }"""
    model, x = parse(graph, pixels=np.float32(640), k=np.float32(4000)), normal(200, 8)
    y = scaled(outputs_of(model, {"x": x})["y"], np.s_[:, 4:], -1)
    report = tb.compare(model, x, outputs=y, precision="fp16")
    assert report.verdict == "rounding" and "'y'[:, 4:8] has a relative error" in text(report)


@pytest.mark.parametrize(
    ("expected", "where", "factor", "part"),
    [
        (detections(), np.s_[:, 4:], 1.15, "[:, 4:8]"),
        (detections().T[None], np.s_[:, 4:], 0.8, "[:, 4:8]"),
        (detections(classes=80), np.s_[:, 9], 1.3, "[:, 9]"),
        (detections(rows=1), np.s_[:, 4:], 0.5, "[:, 6:8]"),
        (normal(50, 40) * np.geomspace(1, 1e-4, 40), np.s_[:, -1], 2, "[:, 36:40]"),
        (detections(rows=7, classes=1), np.s_[:, 4:], 0.0, "[:, 4]"),
        (scaled(detections(classes=1), np.s_[60:, 4], 0), np.s_[:, 4:], 0.0, "[:, 4]"),
        (detections().ravel(), np.arange(1600) % 8 == 5, 0.0, ", in the small values that come"),
        (detections().T.reshape(1, -1), np.s_[:, 800:], 0.7, ", in the small values that come"),
        (normal(50, 900), np.s_[:, 7], -1, "[:, 7]"),
        (np.where(normal(9, 9) > 0, -1e9, normal(9, 9, seed=1)), None, 1.5, ", its mask aside,"),
    ],
)
def test_a_small_part_is_held_to_its_own_scale(expected, where, factor, part):
    actual = scaled(expected, expected > -1e4 if where is None else where, factor)
    assert shortfall(expected, actual).part.startswith(part)


@pytest.mark.parametrize("seed", range(20))
def test_what_is_small_by_chance_is_not(seed):
    alike = normal(1, 1000, seed=seed) + 0.01 * normal(8, 1000, seed=seed + 1)
    mostly_off = normal(1, 512, 7, 7, seed=seed) + 2 * normal(512, 1, 1, seed=seed + 1)
    for values, then in ((alike, np.positive), (alike[:1], np.positive), (mostly_off, None)):
        noisy = values + 0.03 * normal(*values.shape, seed=seed + 2)
        then = then or (lambda x: np.maximum(x, 0))
        assert shortfall(then(values), then(noisy)) is None


@pytest.mark.parametrize("shape", [(1, 1000), (8, 1000), (4, 120)])
@pytest.mark.parametrize("then", [np.exp, lambda x: x / (1 + np.exp(-1.5 * x))])
def test_nor_is_it_where_most_elements_are_small(shape, then):
    for seed in range(10):
        values = 2 * normal(*shape, seed=seed)
        assert not shortfall(then(values), then(values + 0.03 * normal(*shape, seed=seed + 50)))


def test_a_few_labels_may_flip_but_not_many():
    expected = np.hstack([detections() / 640, np.arange(200)[:, None] % 80])
    assert shortfall(expected, scaled(expected, np.s_[70:75, -1], 0)) is None
    assert shortfall(expected, scaled(expected, np.s_[30:75, -1], 0))


def test_flags_and_integers_count_too():
    flags, pixels = normal(100) > 0, np.arange(256, dtype=np.uint8)
    assert shortfall(flags, ~flags) and shortfall(pixels, pixels // 2)
    assert not shortfall(flags, flags ^ (np.arange(100) < 5))
    assert not shortfall(pixels, pixels | 1)


@pytest.mark.parametrize("ending", ["y = Greater(s, half)", "y = ArgMax<axis=0>(both)"])
@pytest.mark.parametrize("against", ["reference", "original"])
def test_a_small_object_may_not_vanish_from_a_mask(ending, against):
    graph = f"""(float[1, 64, 64] x) => ({"bool" if "Greater" in ending else "int64"}[1, 64, 64] y)
        {{ a = Add(x, k) s = Sub(a, k) both = Concat<axis=0>(half, s) {ending} }}"""
    x, half = np.zeros((1, 64, 64), "f"), np.full((1, 64, 64), 0.5, "f")
    x[:, 10:17, 10:17] = 0.9
    model = parse(graph, k=np.float32(4000), half=half)
    options = {"original": model} if against == "original" else {}
    report = locate(model, x, target=tb.Custom(targets.fp16, "fp16"), **options)
    assert report.verdict == "rounding" and "49 of 4096 elements of 'y' differ" in text(report)


@pytest.mark.parametrize("ending", ["Identity(all)", "Gather(all, best)"])
@pytest.mark.parametrize("against", ["reference", "original"])
@pytest.mark.parametrize(("k", "verdict"), [(4000, "rounding"), (1, "match")])
def test_the_score_of_a_single_detection_counts(ending, against, k, verdict):
    graph = f"""(float[1, 4] box, float[1, 1] score) => (float[1, 5] y) {{ a = Add(score, k)
        s = Sub(a, k) all = Concat<axis=1>(box, s) y = {ending} }}"""
    model = parse(graph, k=np.float32(k), best=[0])
    inputs = {"box": np.float32([[40, 90, 300, 520]]), "score": np.float32([[0.7]])}
    options = {"original": model} if against == "original" else {}
    report = locate(model, inputs, target=tb.Custom(targets.fp16, "fp16"), **options)
    assert report.verdict == verdict
    assert ("'y'[:, 4] has a relative error" in text(report)) == (verdict == "rounding")


@pytest.mark.parametrize("shape", [(1, 5), (5,), (1, 5, 1)])
@pytest.mark.parametrize("against", ["reference", "original"])
@pytest.mark.parametrize(("k", "verdict"), [(4000, "rounding"), (1, "match")])
def test_so_does_one_that_no_concat_has_set_apart(shape, against, k, verdict):
    graph = f"""(float[1, 16] x) => (float{list(shape)} y) {{ l = MatMul(x, w) a = Add(l, k)
        b = Sub(a, k) s = Sigmoid(b) all = Mul(s, scales) y = Reshape(all, shape) }}"""
    weights = {"k": np.float32([0, 0, 0, 0, k]), "scales": np.float32([640] * 4 + [1])}
    model = parse(graph, w=normal(16, 5, seed=3) / 4, shape=np.int64(shape), **weights)
    options = {"original": model} if against == "original" else {}
    report = locate(model, normal(1, 16), target=tb.Custom(targets.fp16, "fp16"), **options)
    assert report.verdict == verdict
    assert ("4] has a relative error" in text(report)) == (verdict == "rounding")


@pytest.mark.parametrize(("columns", "size"), [(5, 32), (300, 224)])
def test_and_one_beside_small_boxes_or_in_a_long_row(columns, size):
    graph = f"""(float[1, 16] x) => (float[1, {columns}] y) {{ l = MatMul(x, w) a = Add(l, k)
        b = Sub(a, k) s = Sigmoid(b) y = Mul(s, scales) }}"""
    is_score = np.arange(columns) == 4
    weights = {"k": np.float32(4000 * is_score), "scales": np.float32(np.where(is_score, 1, size))}
    model = parse(graph, w=normal(16, columns, seed=3) / 4, **weights)
    report = locate(model, normal(1, 16), target=tb.Custom(targets.fp16, "fp16"))
    assert report.verdict == "rounding" and "'y'[:, 4] has a relative error" in text(report)


def test_the_smallest_of_features_of_all_sizes_has_no_scale_of_its_own():
    x, w = normal(1, 64), normal(64, 200, seed=1) * np.geomspace(1, 1e-2, 200, dtype="f4")
    model = parse("(float[1, 64] x) => (float[1, 200] y) { y = MatMul(x, w) }", w=w)
    with Runner(tb.OnnxRuntime()) as runner:
        assert not list(
            Columns(Reference(runner), model, {"x": x}, {"y": x @ w}).groups("y", x @ w)
        )


def test_a_sample_of_many_rows_shows_the_scales_for_one_of_few():
    x, w = normal(40, 16), normal(16, 5, seed=1) * np.float32([300, 300, 300, 300, 0.1])
    model = parse("(float[n, 16] x) => (float[n, 5] y) { y = MatMul(x, w) }", w=w)
    (group,) = Columns(None, model, {"x": x}, {"y": x @ w}).groups("y", x[:1] @ w)
    assert list(group.columns) == [4]


@pytest.mark.parametrize("features", [3, 64])
@pytest.mark.parametrize("seed", range(3))
def test_a_logit_that_is_near_zero_on_this_input_has_no_scale_of_its_own(features, seed):
    x, w = normal(1, features, seed=seed), normal(features, 10, seed=seed + 10)
    w[:, 4] -= (x @ w - 1e-4)[0, 4] * x[0] / (x**2).sum()
    model = parse(f"(float[1, {features}] x) => (float[1, 10] y) {{ y = MatMul(x, w) }}", w=w)
    y = scaled(outputs_of(model, {"x": x})["y"], np.s_[:, 4], 2)
    assert tb.compare(model, x, outputs=y, precision="fp16").verdict == "match"


def test_a_nan_that_rounding_could_cause_cannot_be_shipped():
    assert shortfall(np.ones(100), np.where(np.arange(100), 1, np.nan)).error == np.inf
