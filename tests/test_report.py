"""What users read, and what they save."""

import json
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, normal, parse
from trt_bisect.cli import main

SAVED = Path(__file__).parent / "saved"
HOSTILE = "<script>alert(1)</script>\x1b[2J"
PROFILE = {"x": ((1, 8), (2, 8), (4, 8))}


@pytest.fixture(scope="module")
def report():
    model = chain(4, "n, 8")
    model.graph.node[1].name = HOSTILE
    return tb.bisect(
        model, normal(3, 8), profile=PROFILE, target=targets.Planted(HOSTILE, shift=np.nan)
    )


def test_names_stay_text(report):
    assert "<script>" not in report._repr_html_()
    assert "&lt;script&gt;" in report._repr_html_()
    assert "\x1b" not in str(report)


def test_json_is_strict_and_versioned(report):
    data = json.loads(report.to_json(), parse_constant=pytest.fail)
    assert (data["format_version"], data["verdict"]) == (1, "wrong")
    assert data["culprit"] == {"name": HOSTILE, "op_type": "Softplus"}
    assert data["findings"][0]["differences"][0]["worst"]["actual"] == "nan"


def test_json_keeps_every_key_of_version_1(report):
    old, new = json.loads((SAVED / "v1/report.json").read_text()), json.loads(report.to_json())
    assert old.keys() <= new.keys()
    assert old["findings"][0].keys() <= new["findings"][0].keys()


def test_a_saved_reproducer_fails_again(report, tmp_path):
    loaded = tb.Reproducer.load(report.reproducer.save(tmp_path / "a/b"))
    onnx.checker.check_model(loaded.model, full_check=True)
    assert loaded.profile == {"t0": PROFILE["x"]}
    np.testing.assert_allclose(loaded.expected["t1"], np.logaddexp(0, -normal(3, 8)), rtol=1e-5)
    assert np.isnan(loaded.actual["t1"]).all()
    again = tb.bisect(
        loaded.model, loaded.inputs, profile=loaded.profile, target=targets.Planted(HOSTILE)
    )
    assert again.culprit == report.culprit


def test_saving_never_overwrites(report, tmp_path):
    report.reproducer.save(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for place in (tmp_path, tmp_path / "model.onnx"):
        with pytest.raises(tb.BisectError, match="will not be overwritten"):
            report.reproducer.save(place)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_awkward_names_and_types_survive_saving(tmp_path):
    model = parse('(bfloat16[2] file, float "a/b:0") => (bfloat16[2] y) { y = Neg(file) }')
    inputs = {"file": np.array([1, 2.5], ml_dtypes.bfloat16), "a/b:0": np.array(3, np.float32)}
    tb.Reproducer(model, inputs, None, {}, {}, "").save(tmp_path / "r")
    loaded = tb.Reproducer.load(tmp_path / "r")
    for name, array in inputs.items():
        np.testing.assert_array_equal(loaded.inputs[name], array, strict=True)


def test_format_version_1_opens():
    loaded = tb.Reproducer.load(SAVED / "v1")
    assert [node.name for node in loaded.model.graph.node] == ["branch", "swap", "resize"]
    assert loaded.profile == {"x": ((4, 1, 8, 8), (4, 1, 32, 32), (4, 1, 64, 64))}
    assert loaded.inputs["x"].shape == (4, 1, 19, 31)
    assert loaded.expected["resize_out"].shape == (4, 1, 24, 40)
    assert "insert_point" in loaded.log


def test_the_command_saves_a_reproducer(rtx, tmp_path, capfd):
    shapes = ["--minShapes=x:4x1x8x8", "--optShapes=x:4x1x32x32", "--maxShapes='x':4x1x64x64"]
    folder = SAVED / "v1"
    words = ["run", f"--onnx={folder}/model.onnx", "--inputs", f"{folder}/inputs.npz", *shapes]
    assert main([*words, "--workspace=1G", "--noTF32", "--json", "-o", str(tmp_path / "r")]) == 1
    assert json.loads(capfd.readouterr().out) == json.loads(
        (tmp_path / "r/report.json").read_text()
    )
    assert tb.Reproducer.load(tmp_path / "r").profile == tb.Reproducer.load(folder).profile


def test_exit_statuses(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(parse("(float[4] x) => (float[4] a, float[4] b) { a = Neg(x) b = Abs(x) }"), "m.onnx")
    x = normal(4)
    np.save("x.npy", x)
    for outputs, status in (({"a": -x, "b": abs(x)}, 0), ({"a": x + 1}, 1), ({"a": -x}, 3)):
        np.savez("y.npz", **outputs)
        assert main(["compare", "m.onnx", "--inputs", "x.npy", "--outputs", "y.npz"]) == status
    capfd.readouterr()
    for words in (["missing.onnx"], ["m.onnx", "--minShapes=x:4"], ["m.onnx", "-o", "."]):
        assert main(words) == 2
        out, err = capfd.readouterr()
        assert (out, err.count("\n")) == ("", 1)
