"""Calibration caches, layouts and per-layer settings, as far as they need no TensorRT."""

import shlex

import numpy as np
import pytest

import trt_bisect as tb
from tests.models import chain
from trt_bisect.backends import trt_settings
from trt_bisect.backends.trt import from_settings
from trt_bisect.backends.trt_fitting import fitted
from trt_bisect.command import building, parsers
from trt_bisect.loading.case import load_case
from trt_bisect.portable import layouts as trt_layouts
from trt_bisect.portable.network import matching
from trt_bisect.report import settings
from trt_bisect.report.manifest import DEFAULT_SETTINGS

CACHE = "TRT-8501-EntropyCalibration2\nx: 3c000000\nt0: 3f000000\nt1: 3f800000\n"
SCALES = {"x": 2**-7, "t0": 0.5, "t1": 1.0}


def fit(calibrate=None, **options):
    return fitted(tb.TensorRT(**options), load_case(chain(2)), calibrate)


@pytest.mark.parametrize(
    "content",
    [
        CACHE,
        "\ufeff" + CACHE.replace("\n", " \r\n") + "\r\n",
        CACHE.strip().replace("3f", "3F"),
        CACHE + "(Unnamed Layer* 3) [Shuffle]_output: 3c000000\n",
    ],
)
def test_a_cache_as_people_save_it(content, tmp_path):
    (path := tmp_path / "cache").write_bytes(content.encode())
    assert fit(int8=True, calibration_cache=path)._scales.scales == SCALES


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "no calibration cache"),
        (bytes(range(256)), "no calibration cache"),
        (CACHE.encode() + b"t2: 0.5", "damaged at 't2: 0.5'"),
        (CACHE[:-4].encode(), "damaged at 't1: 3f800'"),
        (CACHE.replace("3f0", "bf0").encode(), "negative scale"),
        (CACHE.replace("t0", "a_output").replace("t1", "b_output").encode(), "not for this model"),
        (CACHE.replace("\nt", "\nconv").encode(), "not for this model.*'conv0'"),
    ],
)
def test_a_bad_cache_is_refused_before_tensorrt_starts(content, message, tmp_path):
    (path := tmp_path / "cache").write_bytes(content)
    with pytest.raises(tb.BisectError, match=message):
        tb.bisect(chain(2), target=tb.TensorRT(int8=True, calibration_cache=path))
    assert path.read_bytes() == content


def test_a_cache_is_made_once_from_samples(tmp_path):
    counts = []

    def calibrate(_, data):
        counts.append(len(data.samples))
        return {"cache": np.frombuffer(CACHE.encode(), np.uint8)}

    samples = [{"x": np.ones((2, 8), np.float32)}] * 3
    given = {"int8": True, "calibration_cache": tmp_path / "new", "calibration_data": samples}
    assert fit(calibrate, **given)._scales == fit(calibrate, **given)._scales
    assert (counts, (tmp_path / "new").read_text()) == ([3], CACHE)
    assert fit(int8=True)._scales == "dummy"
    with pytest.raises(tb.BisectError, match="sample 0 has NaN in 'x'"):
        fit(calibrate, int8=True, calibration_data={"x": samples[0]["x"] * np.nan})


def test_a_misspelt_node_gets_a_note_and_default_formats_are_dropped():
    case = load_case(chain(2))
    target = fitted(tb.TensorRT(fp16=True, fp32_nodes="t", input_formats="fp32:chw"), case, None)
    assert target.input_formats is None and "No node is named 't'" in case.notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"calibration_cache": "c"}, "Give int8 too"),
        ({"layer_precisions": {"a": "fp32"}}, "without precision constraints"),
        ({"precision_constraints": "obey", "layer_precisions": {"a": "fp16"}}, "give fp16 too"),
        ({"input_formats": "fp16:nhwc"}, "format 'nhwc' is not supported"),
        ({"input_formats": "fp16:chw,fp16:chw"}, "2 input formats"),
        ({"input_formats": "int32:chw"}, "'x' cannot be int32"),
        ({"input_formats": "int8:chw"}, "has no scale"),
    ],
)
def test_settings_that_cannot_build(options, message):
    with pytest.raises(tb.BisectError, match=message):
        fit(**options)


@pytest.mark.parametrize("layout", [*trt_layouts.LAYOUTS, *trt_layouts.PLAIN_LAYOUTS])
def test_unpacking_undoes_packing(layout):
    random = np.random.default_rng(0)
    for rank in range(1, 6):
        x = random.standard_normal(random.integers(1, 7, rank)).astype(np.float16)
        stored = trt_layouts.packed(x, layout)
        assert stored.shape == trt_layouts.packed_shape(x.shape, x.dtype, layout)
        np.testing.assert_array_equal(trt_layouts.unpacked(stored, x.shape, layout), x)


def test_channels_lie_in_padded_vectors():
    x = np.arange(1, 7).reshape(1, 3, 1, 2)
    assert trt_layouts.packed(x, "CHW2").ravel().tolist() == [1, 3, 2, 4, 5, 0, 6, 0]
    assert trt_layouts.packed(x, "HWC8").ravel().tolist()[:10] == [1, 3, 5, 0, 0, 0, 0, 0, 2, 4]


def test_a_name_goes_before_a_wildcard():
    patterns = {"*": "fp16", "norm/*": "fp32", "norm/[a]": "int8"}
    found = [matching(patterns, name) for name in ("conv", "norm/b", "norm/[a]")]
    assert found == ["fp16", "fp32", "int8"]


def from_flags(words):
    return building.target(parsers.run_parser().read(["m", *words]))


def test_the_flags_carry_over_to_a_reproducer_and_back(tmp_path):
    (path := tmp_path / "cache").write_text(CACHE)
    line = (
        "--fp16 --int8 --precisionConstraints=prefer --layerPrecisions=*:fp16,T0:fp32 "
        "--layerOutputTypes=T0:fp32 --inputIOFormats=fp16:chw16 --outputIOFormats=fp32:chw "
        "--sparsity=enable --useDLACore=1 --allowGPUFallback"
    )
    target = fitted(from_flags([*line.split(), f"--calib={path}"]), load_case(chain(2)), None)
    whole = {**DEFAULT_SETTINGS, "fp16": True, "int8": True, **trt_settings.only_if_given(target)}
    flags = set(settings.trtexec_flags(settings.only_for(chain(2), whole), chain(2)))
    assert flags == {*line.split(), "--calib=calibration.cache"}
    cut = settings.only_for(chain(1), whole)
    assert (list(cut["scales"]), list(cut["io_formats"])) == (["x", "t0"], ["x"])
    assert trt_settings.only_if_given(from_settings(cut)).items() <= cut.items()


def test_polygraphys_forms_mean_the_same():
    theirs = (
        "--int8 --calibration-cache c --precision-constraints prefer --sparse-weights --use-dla "
        "--layer-precisions a:float32 b:int8 --allow-gpu-fallback"
    )
    trtexec = (
        "--int8 --calib=c --precisionConstraints=prefer --sparsity=enable --useDLACore=0 "
        "--layerPrecisions=a:fp32,b:int8 --allowGPUFallback"
    )
    assert from_flags(shlex.split(theirs)) == from_flags(shlex.split(trtexec))
    assert from_flags(["--best"]) == tb.TensorRT(fp16=True, bf16="auto", int8=True)
