import numpy as np
import pytest

import trt_bisect as tb
from tests.models import parse, text
from tests.targets import healthy
from trt_bisect.backends.trt_settings import as_options
from trt_bisect.loading.deepstream import load_config

PIXELS = np.random.default_rng(0).integers(3, 250, (1, 3, 16, 16))
MEAN = np.array([0.485, 0.456, 0.406]).reshape(3, 1, 1)
STD = np.array([0.229, 0.224, 0.225]).reshape(3, 1, 1)
IMAGENET = (PIXELS / 255 - MEAN) / STD
CAFFE = PIXELS - np.array([103.939, 116.779, 123.68]).reshape(3, 1, 1)
CIFAR = ((PIXELS.T - np.array([[125.3], [123], [113.9]])) / np.array([[63], [62.1], [66.7]])).T
TO_ONE = "net-scale-factor=0.0039215697906911373"
STANDARD = ["net-scale-factor=0.0173520736", "offsets=123.675;116.28;103.53"]


@pytest.fixture
def config(tmp_path):
    model = parse("(float[n, 3, h, w] x) => (float[n, 3, h, w] y) { y = Tanh(x) }")
    (tmp_path / "net.onnx").write_bytes(model.SerializeToString())

    def write(*lines, suffix=".txt", encoding="utf-8"):
        lines = ["onnx-file=net.onnx", *lines]
        if suffix == ".yml":
            lines = ["property:", *("  " + x.replace("=", ": ", 1) for x in lines)]
        else:
            lines = ["# Für 100%", "[property]", *lines, "[class-attrs-all]", "topk=20"]
        (file := tmp_path / f"config{suffix}").write_bytes("\r\n".join(lines).encode(encoding))
        return file

    return write


@pytest.mark.parametrize("suffix", [".txt", ".yml"])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "latin-1"])
def test_the_model_precision_and_batch_are_read(config, tmp_path, suffix, encoding):
    lines = ["network-mode=1 # INT8", "int8-calib-file=c.bin", "batch-size=4", "infer-dims=3;16;8"]
    found = load_config(config(*lines, "offsets=1;2;3;", suffix=suffix, encoding=encoding))
    assert found.model == tmp_path / "net.onnx"
    assert (found.settings["int8"], found.settings["fp16"]) == (True, False)
    assert found.settings["calibration_cache"] == tmp_path / "c.bin"
    assert found.profile == {"x": ((1, 3, 16, 8), (4, 3, 16, 8), (4, 3, 16, 8))}
    assert found.preprocessing.offsets == (1, 2, 3)


@pytest.mark.parametrize("suffix", [".txt", ".yml"])
def test_utf16_is_refused_with_the_remedy(config, suffix):
    with pytest.raises(tb.BisectError, match="save it as UTF-8"):
        load_config(config(suffix=suffix, encoding="utf-16"))


@pytest.mark.parametrize(("mode", "fp16"), [(0, False), (1, True), (2, True)])
def test_int8_with_no_cache_is_fp16(config, mode, fp16):
    settings = load_config(config(f"  network-mode = {mode}")).settings
    assert (settings["fp16"], settings["int8"]) == (fp16, False)


@pytest.mark.parametrize("mode", [1, 3])
def test_q_dq_nodes_do_not_stand_in_for_a_cache(config, tmp_path, mode):
    graph = (
        "(float[1, 3] x) => (float[1, 3] y) { q = QuantizeLinear(x, s) y = DequantizeLinear(q, s) }"
    )
    (tmp_path / "net.onnx").write_bytes(parse(graph, s=np.float32(0.1)).SerializeToString())
    settings = load_config(config(f"network-mode={mode}")).settings
    assert (settings["fp16"], settings["int8"]) == (True, False)


def test_the_workspace_size_is_not_applied_and_a_note_says_so(config):
    found = load_config(config("workspace-size=64", "infer-dims=3;8;8"))
    assert tb.TensorRT(**found.settings).workspace is None
    assert ["ignores workspace-size" in note for note in found.notes] == [True]


@pytest.mark.parametrize("line", ["network-mode=0", "strongly-typed=1"])
def test_dla_gets_only_the_full_batch_and_no_fp32(config, line):
    found = load_config(config(line, "enable-dla=1", "batch-size=4", "infer-dims=3;8;8"))
    assert found.profile == {"x": ((4, 3, 8, 8),) * 3}
    options = as_options(tb.TensorRT(**found.settings))
    assert options["given"] == {"dla_core": 0, "gpu_fallback": True}
    assert options["fp16"] == (line == "network-mode=0" and "auto")


@pytest.mark.parametrize(
    ("lines", "height"),
    [
        (["input-dims=3;16;8;0"], 16),
        (["uff-input-dims=3;16;8;1;"], 16),
        (["infer-dims=3;4;8", "input-dims=3;16;8;0"], 4),
        (["uff-input-dims=3;16;8;0", "input-dims=3;32;8;0"], 32),
    ],
)
def test_the_older_keys_for_the_sizes_are_read(config, lines, height):
    assert load_config(config(*lines)).profile == {"x": ((1, 3, height, 8),) * 3}


def test_yaml_has_no_older_keys_and_open_sizes_get_a_note(config):
    found = load_config(config("input-dims=3;16;8;0", suffix=".yml"))
    assert found.profile == {} and "no infer-dims that give the open sizes of 'x'" in found.notes[0]


@pytest.mark.parametrize(
    ("lines", "x", "words"),
    [
        ([], PIXELS / 255, "net-scale-factor=0.00392156863 and offsets=0;0;0"),
        ([TO_ONE], PIXELS, "net-scale-factor=1 and"),
        ([TO_ONE], PIXELS / 127.5 - 1, "=0.00784313725 and offsets=127.5;127.5;127.5"),
        ([TO_ONE], IMAGENET, "offsets=123.675;116.28;103.53 and model-color-format=0"),
        (["offsets=103.939;116.779;123.68"], CAFFE, "colour order is RGB, not BGR"),
        (["model-color-format=2"], PIXELS, "model-color-format=0"),
        (["network-input-order=1"], PIXELS, "network-input-order=0"),
        ([], (PIXELS + np.sin(PIXELS)) / 255, "By that range alone"),
        (STANDARD, (PIXELS + np.sin(PIXELS)) / 255, "fit: net-scale-factor=0.00392156863"),
        ([TO_ONE], PIXELS - np.array([104, 117, 123]).reshape(3, 1, 1), "offsets=104;117;123"),
    ],
)
def test_preprocessing_that_differs_is_no_match(config, lines, x, words):
    report = tb.bisect(config(*lines), x.astype("f4"), target=healthy)
    assert report.verdict == "inconclusive" and words in report.hints[0]


@pytest.mark.parametrize("suffix", [".txt", ".yml"])
@pytest.mark.parametrize("x", [PIXELS, PIXELS / 255, PIXELS / 128 - 1, IMAGENET, CAFFE])
def test_the_lines_that_are_given_do_agree(config, suffix, x):
    wrong = config("net-scale-factor=0.5", "offsets=9;9;9", suffix=suffix)
    (hint,) = tb.bisect(wrong, x.astype("f4"), target=healthy).hints
    lines = hint.partition("would agree: ")[2].replace(": ", "=").split(" and ")
    report = tb.bisect(config(*lines, suffix=suffix), x.astype("f4"), target=healthy)
    assert report.verdict == "match" and "preprocessing agrees" in text(report)


@pytest.mark.parametrize(
    ("lines", "x"),
    [
        (STANDARD, ((PIXELS * 1.02 + np.sin(PIXELS) - 2) / 255 - MEAN) / STD),
        ([TO_ONE], PIXELS * 1.14 / 255 - 0.07 + np.sin(PIXELS) / 999),
        ([TO_ONE], (PIXELS + np.sin(PIXELS)) / 1275),
        (["net-scale-factor=0.0039"], PIXELS / 255),
        (["offsets=104;117;124", "model-color-format=1"], CAFFE),
        (["net-scale-factor=0.0156", "offsets=125.3;123;113.9"], CIFAR),
    ],
)
def test_a_right_config_is_not_called_wrong(config, lines, x):
    assert tb.bisect(config(*lines), x.astype("f4"), target=healthy).verdict == "match"


def test_a_key_that_changes_the_engine_is_no_match(config):
    report = tb.bisect(config("layer-device-precision=Y:fp16:gpu"), target=healthy)
    assert report.verdict == "unchecked" and "builds another engine" in text(report)
    assert tb.bisect(config("model-engine-file=a.engine"), target=healthy).verdict == "match"


def test_what_an_input_cannot_show_is_said(config):
    assert "cannot show whether RGB" in text(tb.bisect(config(), PIXELS * 1.0, target=healthy))
    assert "give an input that is right" in text(tb.bisect(config(), target=healthy))
    assert "not a picture" in text(tb.bisect(config(), PIXELS * 0.0, target=healthy))


def test_versions_gives_the_hint_once(config):
    found = tb.versions(config(), (PIXELS / 255).astype("f4"), targets=[healthy, healthy])
    for shown in (text(found), found._repr_html_()):
        assert shown.count("net-scale-factor=0.00392156863") == 1
    assert "Do as the hint below says" in text(found)
    assert "net-scale-factor=0.00392156863" in found.to_json()


def test_versions_blames_no_target_for_a_bad_config_or_input(config):
    with pytest.raises(tb.BisectError, match="network-mode is 'fp16'"):
        tb.versions(config("network-mode=fp16"), targets=[healthy])
    with pytest.raises(tb.BisectError, match="nothing"):
        tb.versions(config(), {"nothing": PIXELS}, targets=[healthy])


def test_the_settings_reach_tensorrt(rtx, config):
    assert "strongly_typed=True" in text(tb.bisect(config("strongly-typed=1")))
    with pytest.raises(tb.BisectError, match="FP16 flag"):
        tb.bisect(config("network-mode=2"))


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("network-mode=fp16", "network-mode is 'fp16'. Make it 0 to 3"),
        ("offsets=1,2,3", "between semicolons"),
        ("net-scale-factor=1/255", "a positive number"),
        ("input-dims=3;8;8", "sizes and an order"),
        ("infer-dims=3;-8;8", "sizes such as 3;64;64"),
        ("onnx-file=", "has no onnx-file"),
        ("onnx-file=other.onnx", "Cannot read the model"),
        ("stray words", "not an nvinfer config"),
    ],
)
def test_a_bad_config_is_refused(config, line, words):
    with pytest.raises(tb.BisectError, match=words):
        tb.bisect(config(line), target=healthy)
