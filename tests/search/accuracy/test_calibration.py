"""INT8 by calibration gets a verdict, and a poor scale is named."""

import json

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import locate, normal, parse, text
from trt_bisect.graph import Graph
from trt_bisect.loading.calibration import as_cache, read_cache
from trt_bisect.loading.case import Case
from trt_bisect.report.workaround import workaround_for
from trt_bisect.search.remedy import Change, Fix

X = normal(16, 32)
WEIGHTS = {f"w{n}": normal(32, 32, seed=n + 1) / 6 for n in range(3)}


def layers():
    return parse(
        """(float[16, 32] x) => (float[16, 32] y) {
        a = MatMul(x, w0) r = Tanh(a) b = MatMul(r, w1) s = Tanh(b) y = MatMul(s, w2) }""",
        **WEIGHTS,
    )


def scales(**spoilt):
    a = X @ WEIGHTS["w0"]
    b = np.tanh(a) @ WEIGHTS["w1"]
    values = {"x": X, "a": a, "r": np.tanh(a), "b": b, "s": np.tanh(b)}
    values["y"] = values["s"] @ WEIGHTS["w2"]
    return {n: float(abs(x).max() / 127 * spoilt.get(n, 1)) for n, x in values.items()}


def target(scales, **options):
    return targets.WithScales(tuple(scales.items()), **options)


def test_fitting_scales_match():
    report = tb.bisect(layers(), X, target=target(scales()))
    assert report.verdict == "match", report
    assert json.loads(report.to_json())["scales"] == {"poor": [], "lacking": []}


@pytest.mark.parametrize(("factor", "words"), [(0.05, "clips it"), (100, "is too coarse")])
def test_a_spoilt_scale_is_named_and_corrected_with_no_layer_wide(factor, words):
    report = tb.bisect(layers(), X, target=target(scales(r=factor)))
    data = json.loads(report.to_json())
    assert (report.verdict, [x["tensor"] for x in data["scales"]["poor"]]) == ("rounding", ["r"])
    assert words in text(report) and "Correct the scale of 'r'" in text(report)
    assert (report.workaround.nodes, report.workaround.target.fp32_nodes) == ([], ())
    repair = data["workaround"]["repair"]
    assert repair["after"]["error"] < 0.03 < 0.2 < repair["before"]["error"]
    assert tb.bisect(layers(), X, target=report.workaround.target).verdict == "match"


@pytest.mark.parametrize(("factor", "corrected"), [(10, "r"), (100, "rs")])
def test_no_more_scales_are_corrected_than_the_tolerance_needs(factor, corrected):
    """One that is coarse for these samples may be right for larger ones."""
    given = scales(r=0.05, s=factor)
    report = tb.bisect(layers(), X, target=target(given))
    said = report.workaround.description
    assert "".join(name for name in given if f"'{name}' to" in said) == corrected


def test_a_corrected_cache_keeps_every_other_entry(tmp_path):
    data = as_cache("TRT-8501-EntropyCalibration2", {"x": 1.0, "r": 2.0, "(Unnamed Layer* 1)": 3.0})
    given = tb.TensorRT(int8=True, _scales=read_cache(data, "it", Graph(layers())))
    fix = Fix([Change()], None, [], [], given._with_scales({"r": 0.5}), [])
    workaround_for(fix, Case(Graph(layers()), [], [], []), given).save(tmp_path / "model.onnx")
    assert (tmp_path / "model.onnx.cache").read_bytes() == data.replace(b"40000000", b"3f000000")


def test_a_fault_is_told_from_quantisation():
    fault = targets.Planted("B", scale=1.5, shift=0)
    report = locate(layers(), X, target=target(scales(), base=fault))
    assert (report.verdict, report.culprit.name) == ("wrong", "B"), report


@pytest.mark.parametrize(("spoilt", "scale"), [("b", -1), ("b", 2), ("r", 1.5)])
def test_a_fault_behind_a_poor_scale_is_neither_rounding_nor_another_nodes(spoilt, scale):
    fault = targets.Planted("B", scale=scale, shift=0)
    report = tb.bisect(layers(), X, target=target(scales(**{spoilt: 0.05}), base=fault))
    assert (report.verdict, report.culprit) == ("inconclusive", None), report
    assert f"Poor scales: '{spoilt}'" in text(report)


@pytest.mark.parametrize(("factor", "verdict"), [(1, "wrong"), (0.05, "inconclusive")])
def test_every_entry_point_allows_for_a_poor_scale(factor, verdict):
    backend = target(scales(r=factor), base=targets.Planted("Y", shift=30))
    assert tb.probe(layers(), X, target=backend).verdict == verdict
    assert tb.sweep(layers(), target=backend).verdict == verdict


def test_a_tensor_with_no_scale_is_pointed_out():
    some = {name: scale for name, scale in scales().items() if name != "s"}
    report = tb.bisect(layers(), X, target=target(some))
    assert (report.verdict, json.loads(report.to_json())["scales"]["lacking"]) == ("match", ["s"])


def test_dummy_scales_give_no_verdict_on_values():
    report = tb.bisect(layers(), X, target=target({}))
    assert report.verdict == "unchecked" and "its accuracy means nothing" in text(report)
