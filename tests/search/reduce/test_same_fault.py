"""A reduced test case keeps its kind of error, its one cause, and a profile that is valid."""

import json

import numpy as np
import pytest
from onnx import TensorProto

import trt_bisect as tb
from tests import targets
from tests.models import chain, node_names, normal, parse, text
from tests.search.reduce.test_reduce import reduce, shapes
from tests.targets import Compiled, Planted
from trt_bisect.graph import narrowing


def test_wrong_values_do_not_become_a_wrong_shape():
    def drops_the_mask(model, inputs, profile):
        if targets.is_fused(model, "A", "Y"):
            targets.find(model, "Y").input[0] = "s"
        return targets.healthy(model, inputs, profile)

    graph = """(float[2, 4, 8] s, float[2, 1, 8] m) => (float[2, 4, 8] y)
        { a = Add(s, m) y = Softmax(a) }"""
    small = reduce(parse(graph), target=drops_the_mask).reproducer
    assert small.actual["y"].shape == small.expected["y"].shape == (1, 1, 2)


def test_wrong_values_do_not_become_nans():
    def target(model, inputs, profile):
        results = targets.healthy(model, inputs, profile)
        if not targets.find(model, "T0"):
            return results
        return {name: y + np.float32(1 if y.size > 2 else np.nan) for name, y in results.items()}

    small = reduce(chain(1, "16"), target=target).reproducer
    assert small.actual["t0"].shape == (3,) and np.isfinite(small.actual["t0"]).all()


def bad_in(element, effect=None):
    """It goes wrong in one float type, and for another reason in any type at a width under 4."""

    def target(model, inputs, profile):
        results = targets.healthy(model, inputs, profile)
        is_that_type = model.graph.input[0].type.tensor_type.elem_type == element
        if not targets.find(model, "T0") or not (is_that_type or inputs["x"].shape[-1] < 4):
            return results
        if effect:
            effect()
        return {name: y + 1 for name, y in results.items()}

    return Compiled(target)


@pytest.mark.parametrize("effect", [None, targets.refuse])
@pytest.mark.parametrize(
    ("kind", "element", "other"),
    [("float", TensorProto.FLOAT, "FP16"), ("float16", TensorProto.FLOAT16, "FP32")],
)
def test_it_keeps_passing_in_the_other_float_type(tmp_path, kind, element, other, effect):
    model = parse(f"({kind}[8, 16] x) => ({kind}[8, 16] t0) {{ t0 = Neg(x) }}")
    report = reduce(model, target=bad_in(element, effect), workers=1)
    assert shapes(report) == {"x": (1, 4)}
    assert f"Trigger: It depends on the float type, and goes away in {other}." in text(report)
    assert json.loads(report.to_json())["findings"][0]["passes_in"] == other
    assert (
        f"goes away in {other}" in (report.reproducer.save(tmp_path) / "bug_report.md").read_text()
    )


@pytest.mark.parametrize("error", [1, 1e-4])
def test_a_fault_that_fp16_has_too_or_would_only_hide_names_no_type(error):
    def target(model, inputs, profile):
        results = targets.healthy(model, inputs, profile)
        return {n: y * (1 + error * bool(targets.find(model, "T0"))) for n, y in results.items()}

    report = reduce(chain(1), target=Compiled(target), workers=1)
    assert report.culprit.name == "T0" and "float type" not in text(report)
    assert json.loads(report.to_json())["findings"][0]["passes_in"] is None


def test_operands_that_must_be_fp32_stay_so():
    graph = """(float[1, 1, 4] x) => (float[1, 1, 8] y) { k = Constant <value_float = -1e9> ()
        a = Max(x, k) y = Resize(a, , by) }"""
    half = narrowing.in_fp16(parse(graph, by=np.float32([1, 1, 2])))
    y = targets.healthy(half, {"x": np.float16([[[1, 2, 3, 4]]])}, None)["y"]
    assert (y.dtype, y.ravel().tolist()) == (np.float16, [1, 1, 2, 2, 3, 3, 4, 4])


def test_an_edit_may_not_tie_two_free_dimensions_together():
    """With the sum bypassed it runs at min, opt and max, where n and m happen to be equal."""
    graph = """(float[n] x, float[m] z) => (float[n] y)
        { a = Neg(z) s = ReduceSum(a) y = Add(x, s) }"""
    profile = {"n": (2, 4, 6), "m": (2, 4, 6)}

    def when(model, profile):
        is_wide = len(profile or ()) == 2 and all(x[0] < x[2] for x in profile.values())
        return is_wide and targets.feeds(model, "A", "Y")

    inputs = {"x": normal(4), "z": normal(4)}
    report = reduce(
        parse(graph), inputs, profile=profile, target=Planted("Y", when), shrink_tensors=False
    )
    assert node_names(report) == ["A", "S", "Y"]


FOLDED = """(float[n, 2] x) => (float[n, 2] y) { a = Neg(x) flat = Reshape(a, all) s = Sin(flat)
    size = Shape(a) y = Reshape(s, size) }"""


def test_a_cut_whose_inputs_depend_on_each_other_takes_in_earlier_nodes():
    def when(_, profile):
        return any(high[0] - low[0] > 4 for low, _, high in (profile or {}).values())

    options = {"profile": {"n": (2, 4, 9)}, "target": Planted("Y", when)}
    model = parse(FOLDED, all=[-1])
    report = reduce(model, normal(4, 2), **options)
    small = report.reproducer
    points = tb.sweep(small.model, small.profile, target=targets.healthy).points
    assert report.culprit.name == "Y" and {each.verdict for each in points} == {"match"}
    assert "not at every shape" not in text(report)
    uncut = reduce(model, normal(4, 2), shrink_nodes=False, shrink_tensors=False, **options)
    assert "not at every shape of its profile" in text(uncut)
