"""INT8 by calibration, layer precisions and I/O formats, on a weakly typed TensorRT."""

import json
import subprocess
import sys
from functools import partial

import pytest

import trt_bisect as tb
from tests.models import locate, normal, parse, text
from trt_bisect.graph import Graph
from trt_bisect.loading.calibration import as_cache, read_cache

pytestmark = pytest.mark.gpu
SAMPLES = [{"x": normal(8, 32, 32, 32, seed=seed)} for seed in range(4)]
INT8 = {"precision_constraints": "prefer", "layer_precisions": {"A": "int8", "Y": "int8"}}


@pytest.fixture
def target(tensorrt):
    if not tensorrt.startswith(("TensorRT 8", "TensorRT 10")):
        pytest.skip(f"needs the FP16 and INT8 flags: {tensorrt}")
    return partial(tb.TensorRT, tactic_sources=["-CUDNN"])


def convolutions():
    return parse(
        """(float[8, 32, 32, 32] x) => (float[8, 32, 32, 32] y) {
        a = Conv<pads=[1, 1, 1, 1]>(x, w) r = Relu(a) y = Conv<pads=[1, 1, 1, 1]>(r, v) }""",
        w=normal(32, 32, 3, 3, seed=8) / 17,
        v=normal(32, 32, 3, 3, seed=9) / 12,
    )


def test_calibration_gives_a_verdict_and_a_spoilt_scale_is_named(target, tmp_path):
    model, path = convolutions(), tmp_path / "cache"
    calibrated = target(int8=True, calibration_cache=path, calibration_data=SAMPLES, **INT8)
    report = locate(model, SAMPLES[0], target=calibrated)
    assert report.verdict == "match", report
    found = read_cache(path.read_bytes(), "", Graph(model))
    path.write_bytes(as_cache(found.header, {**found.scales, "r": found.scales["r"] / 30}))
    report = locate(model, SAMPLES[0], target=target(int8=True, calibration_cache=path, **INT8))
    assert report.verdict == "rounding", report
    assert [x["tensor"] for x in json.loads(report.to_json())["scales"]["poor"]] == ["r"]


def test_int8_with_no_calibration_builds(target):
    report = tb.bisect(convolutions(), SAMPLES[0], target=target(int8=True))
    assert report.verdict == "unchecked" and "its accuracy means nothing" in text(report), report


@pytest.mark.parametrize("formats", ["fp16:chw", "fp16:chw2", "fp16:hwc8", "fp32:hwc"])
def test_io_formats(target, formats):
    model = parse("(float[2, 3, 4, 5] x) => (float[2, 3, 4, 5] y) { y = Softmax<axis=1>(x) }")
    formatted = target(fp16=True, input_formats=formats, output_formats=formats)
    report = locate(model, normal(2, 3, 4, 5), target=formatted)
    assert report.verdict == "match", report


def test_layer_precisions_reach_the_reproducers_script(target, tmp_path):
    model = parse(
        "(float[64, 64] x) => (float[64, 64] y) { a = Abs(x) big = MatMul(a, w) y = Neg(big) }",
        w=abs(normal(64, 64)) * 3000,
    )
    layers = {"layer_precisions": {"*": "fp16"}, "layer_output_types": {"*": "fp16"}}
    narrow = target(fp16=True, precision_constraints="obey", input_formats="fp16:chw", **layers)
    report = locate(model, normal(64, 64), target=narrow)
    assert (report.verdict, report.culprit.name) == ("overflow", "BIG"), report
    report.reproducer.save(tmp_path / "saved")
    script = [sys.executable, tmp_path / "saved/reproduce.py"]
    done = subprocess.run(script, capture_output=True, text=True, check=False)
    assert (done.returncode, "Traceback" in done.stderr) == (1, False), done
