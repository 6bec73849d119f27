"""`bisect` tests shapes across the profile, and blames a model that is invalid there."""

import json
import time

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import CASES, chain, locate, normal, parse, text
from trt_bisect.cli import main

MODEL, X, PROFILE = chain(3, "h, w"), normal(64, 64), {"h": (32, 64, 64), "w": (32, 64, 96)}


def wrong_where(holds, **options):
    def target(model, inputs, profile):
        shape = next(iter(inputs.values())).shape
        return targets.Planted("T1", lambda *_: holds(*shape), **options)(model, inputs, profile)

    return target


def tried(report):
    return [tuple(each["x"]) for each in json.loads(report.to_json())["other_shapes"]]


@pytest.mark.parametrize(
    "holds",
    [
        lambda h, w: (h, w) == (32, 32),
        lambda h, w: w == 96,
        lambda h, w: h > w,
        lambda h, w: h % 2 and w % 2 and h != w,
    ],
    ids=["min", "max", "a mixed corner", "odd sizes"],
)
def test_a_fault_at_other_shapes_than_the_inputs_is_traced(holds):
    report = locate(MODEL, X, profile=PROFILE, target=wrong_where(holds))
    assert (report.verdict, report.culprit.name) == ("wrong", "T1")
    assert holds(*json.loads(report.to_json())["input_shapes"]["x"])


def test_the_shapes_are_listed_and_cost_no_build():
    target = targets.Compiled(targets.healthy)
    report = tb.bisect(MODEL, X, profile=PROFILE, target=target)
    assert report.verdict == "match" and {(32, 32), (64, 96), (33, 33)} <= set(tried(report))
    assert "made from yours: (x 32x32), (x 33x33)" in text(report)
    assert report.builds == tb.bisect(MODEL, X, profile=PROFILE, shapes=[], target=target).builds


def test_shapes_chooses_them():
    target, options = wrong_where(lambda h, w: w == 40), {"profile": PROFILE}
    assert (
        locate(MODEL, X, shapes=[], target=wrong_where(lambda h, w: h != 64), **options).verdict
        == "match"
    )
    assert locate(MODEL, X, shapes=[{"x": (50, 40)}], target=target, **options).verdict == "wrong"
    assert locate(MODEL, X, shapes=[{"w": 40}], target=target, **options).verdict == "wrong"
    assert locate(MODEL, X, shapes=[{"x": (50, 40)}], target=target).verdict == "wrong"
    with pytest.raises(tb.BisectError, match="outside the profile"):
        locate(MODEL, X, shapes=[{"x": (50, 400)}], target=target, **options)
    with pytest.raises(tb.BisectError, match="not a list of dicts"):
        locate(MODEL, X, shapes={"x": (50, 40)}, target=target, **options)


def test_a_small_error_at_another_shape_shows_beside_rounding():
    model = parse("(float[n, 64] x) => (float[n, 64] T1) { T1 = MatMul(x, w) }", w=normal(64, 64))
    fault = wrong_where(lambda n, _: n > 9, scale=1.02, shift=0, base=targets.tf32)
    assert locate(model, normal(4, 64), profile={"n": (1, 4, 16)}, target=fault).verdict == "wrong"


def test_wrong_values_for_the_users_inputs_come_before_a_failure_at_another_shape():
    fails = wrong_where(lambda h, w: h == 32, effect=targets.refuse)
    report = locate(MODEL, X, profile=PROFILE, target=targets.Planted("T0", base=fails))
    assert (report.verdict, report.culprit.name, report.is_complete) == ("wrong", "T0", False)
    report = locate(MODEL, X, profile=PROFILE, target=fails)
    assert (report.verdict, report.culprit.name) == ("fails", "T1")


def test_they_leave_a_function_its_time_out_and_its_builds():
    def slow(model, inputs, profile):
        time.sleep(0.3)
        return targets.healthy(model, inputs, profile)

    assert (
        tb.bisect(MODEL, X, profile=PROFILE, target=slow, timeout=1.5, max_builds=30).verdict
        == "match"
    )
    report = tb.bisect(MODEL, X, profile=PROFILE, target=targets.Planted("T1"), max_builds=1)
    assert report.verdict == "wrong"


def test_the_command_can_choose_them(rtx, tmp_path, capsys):
    onnx.save(TABLE, tmp_path / "m.onnx")
    ranges = ["--minShapes=x:1", "--optShapes=x:8", "--maxShapes=x:16"]
    for flags, said in (
        ([], "x 16."),
        (["--also-shapes=x:13"], "x 13."),
        (["--only-given-shapes"], ""),
    ):
        main([str(tmp_path / "m.onnx"), *ranges, *flags, "--json"])
        summary = json.loads(capsys.readouterr().out)["summary"]
        assert f"of its profile, {said}" in summary if said else "invalid" not in summary


def test_the_rows_of_a_larger_batch_differ():
    def repeats_the_first_row(model, inputs, profile):
        results = targets.healthy(model, inputs, profile)
        return {name: np.broadcast_to(x[:1], x.shape) for name, x in results.items()}

    options = {"profile": {"n": (1, 1, 4)}, "target": repeats_the_first_row}
    assert locate(chain(1, "n, 8"), normal(1, 8), **options).verdict == "wrong"


def test_the_users_measure_gets_only_the_users_samples():
    options = {
        "accept": lambda expected, actual: actual["t2"].shape == X.shape,
        "accept_all": lambda expected, actual: len(actual) == 1,
    }
    report = tb.bisect(MODEL, X, profile=PROFILE, target=targets.healthy, **options)
    assert report.verdict == "match" and tried(report)


@pytest.mark.parametrize("tolerance", [{}, {"atol": 1e3}])
def test_an_overflow_at_the_longest_length_is_repaired(tolerance):
    graph = """(float[n] x) => (float[1] y) {
        big = Mul(x, k) total = ReduceSum(big) y = Div(total, k) }"""
    model, x = parse(graph, k=np.float32(1000)), 1 + np.abs(normal(8))
    options = {"profile": {"n": (1, 8, 200)}, "target": targets.WithFp16Flag(), **tolerance}
    report = tb.bisect(model, x, **options)
    assert report.verdict == "overflow" and "TOTAL" in report.workaround.nodes


@pytest.mark.parametrize("target", [targets.healthy, targets.BuiltEngine(targets.healthy)])
def test_a_max_that_would_take_far_longer_is_said_to_be_unchecked(target):
    model, profile = chain(8, "n, 4096"), {"n": (1, 1, 2**18)}
    report = tb.bisect(model, normal(1, 4096), profile=profile, target=target)
    assert 100 < max(tried(report))[0] < 2**12
    assert "The profile's max, x 262144x4096, is unchecked" in text(report)
    assert not report.is_complete


def test_a_large_validation_set_does_not_crowd_out_the_shape_that_needs_a_repair():
    graph = """(float[n, 8] x) => (float[n, 8] y) { s = Shape<end=1>(x) f = Cast<to=1>(s)
        o = Mul(f, k) a = Add(x, o) b = Sub(a, o) t = Tanh(b) y = Neg(t) }"""
    model, samples = parse(graph, k=np.float32(16)), [normal(2, 8, seed=s) for s in range(40)]
    options = {"profile": {"n": (1, 2, 256)}, "target": targets.WithFp16Flag()}
    assert "fp32_nodes=['A', 'B']" in tb.bisect(model, samples, **options).workaround.description


def test_strings_are_taken_from_the_users_input():
    model = parse("(string[n] x) => (float[n] y) { y = Cast<to=1>(x) }")
    x = np.array(["1", "2", "3"], object)
    report = tb.bisect(model, x, profile={"n": (1, 3, 8)}, target=targets.healthy)
    assert report.verdict == "match" and (8,) in tried(report)


def test_sizes_that_a_stride_rules_out_are_no_fault():
    graph = "(float[n] x) => (float[?, 8] T1) { r = Reshape(x, rows) T1 = Tanh(r) }"
    model, options = parse(graph, rows=[-1, 8]), {"profile": {"n": (8, 16, 64)}}
    report = tb.bisect(model, normal(16), target=targets.healthy, **options)
    assert report.verdict == "match" and (48,) in tried(report)
    assert "such as x 9, so those are unchecked" in text(report)


TABLE = parse(
    """(float[n] x) => (float[n] y) { size = Size(x) at = Range(zero, size, one)
    place = Gather(table, at) y = Add(x, place) }""",
    zero=np.array(0),
    one=np.array(1),
    table=normal(12),
)


@pytest.mark.parametrize("inputs", [None, normal(8)])
@pytest.mark.parametrize(
    "target",
    [
        targets.healthy,
        targets.BuildsOnly(),
        targets.Compiled(targets.Planted("Y", effect=targets.refuse)),
    ],
)
def test_a_corner_that_the_reference_refuses_is_the_models_fault(inputs, target):
    report = tb.bisect(TABLE, inputs, profile={"n": (1, 8, 16)}, target=target)
    assert (report.verdict, report.culprit, report.workaround) == ("inconclusive", None, None)
    assert "invalid at a shape of its profile, x 16. The reference stops at 'PLACE'" in text(report)
    assert json.loads(report.to_json())["model_fault"]["shapes"] == {"x": [16]}


def test_it_leads_a_report_that_has_other_faults():
    report = locate(TABLE, normal(8), profile={"n": (1, 8, 16)}, target=targets.Planted("Y"))
    assert (report.verdict, report.culprit.name) == ("wrong", "Y")
    assert str(report).startswith("wrong: The model is invalid at a shape of its profile")
    assert "invalid at a shape" in report._repr_html_()


def test_an_invalid_model_is_said_to_be_so_though_it_builds():
    report = tb.bisect(CASES / "int4_blocks_old_opset/model.onnx", target=targets.BuildsOnly())
    assert report.verdict == "inconclusive"
    assert "stops at 'w_dq'" in text(report) and "attribute: block_size" in text(report)


def test_an_op_that_the_opset_lacks_is_the_models_fault():
    model = parse("(float[4] x) => (float[4] y) { y = Mish(x) }", opset=13)
    report = tb.bisect(model, target=targets.BuildsOnly())
    assert report.verdict == "inconclusive" and "opset, 13, does not have that op" in text(report)
