"""The `trt-bisect` command."""

import json

import numpy as np
import onnx

import trt_bisect as tb
from tests.models import CASES, chain, normal, parse
from trt_bisect.cli import main


def test_it_saves_a_reproducer_and_a_workaround_and_reruns(rtx, tmp_path, capfd):
    shapes = ["--minShapes=x:4x1x8x8", "--optShapes=x:4x1x32x32", "--maxShapes='x':4x1x64x64"]
    case, saved = CASES / "if_transpose_resize", tmp_path / "r"
    words = ["run", f"--onnx={case}/model.onnx", "--inputs", f"{case}/inputs.npz", *shapes]
    words += ["--workspace=1G", "--noTF32", "--no-shrink-tensors", "--json", "-o", str(saved)]
    assert main([*words, "--save-workaround", str(tmp_path / "w.onnx")]) == 1
    printed = json.loads(capfd.readouterr().out)
    assert printed == json.loads((saved / "report.json").read_text())
    assert tb.Reproducer.load(saved).profile["x"] == ((4, 1, 8, 8), (4, 1, 32, 32), (4, 1, 64, 64))
    assert len(onnx.load(tmp_path / "w.onnx").graph.node) == 3

    assert main(["rerun", str(saved), "--json"]) == 1
    again = json.loads(capfd.readouterr().out)
    assert again["culprit"] == printed["culprit"] == {"name": "resize", "op_type": "Resize"}
    assert "tf32=False, workspace='1073741824B'" in again["target"]


def test_sweep(rtx, tmp_path, capfd):
    onnx.save(chain(2, "n, 8"), tmp_path / "m.onnx")
    shapes = ["--minShapes=x:1x8", "--optShapes=x:2x8", "--maxShapes=x:3x8"]
    status = main(["sweep", str(tmp_path / "m.onnx"), *shapes, "--json"])
    data = json.loads(capfd.readouterr().out)
    assert (status, data["verdict"]) == ((3, "unchecked") if "no GPU" in rtx else (0, "match"))
    assert sorted(point["shapes"]["x"][0] for point in data["points"]) == [1, 2, 3]
    assert data["builds"] == 1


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
