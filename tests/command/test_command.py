"""The `trt-bisect` command."""

import json
import os
import subprocess
import sys
import sysconfig
from pathlib import Path

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests.models import CASES, SAVED, chain, normal, parse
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
    assert onnx.load(tmp_path / "w.onnx").graph.input == onnx.load(case / "model.onnx").graph.input
    assert printed["workaround"]["patches_model"]
    assert printed["workaround"]["profiles"][0]["x"]["max"] == [4, 1, 64, 64]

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


def test_a_pasted_trtexec_line(rtx, tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(2, "n, 8"), "m.onnx")
    normal(3, 8).tofile("x.bin")
    line = "/usr/src/tensorrt/bin/trtexec --onnx=m.onnx --saveEngine=m.trt --explicitBatch "
    line += "--workspace=4096 --verbose --json "
    line += "--minShapes=x:1x8 --optShapes=x:2x8 --maxShapes=x:4x8 --shapes=x:3x8 --html p.html "
    assert main([*line.split(), "--loadInputs=x:x.bin"]) == (3 if "no GPU" in rtx else 0)
    out, err = capfd.readouterr()
    assert "x 3x8" in json.loads(out)["text"]
    assert "no effect here: --saveEngine, --explicitBatch" in err
    assert sorted(each.name for each in tmp_path.iterdir()) == ["m.onnx", "p.html", "x.bin"]


def test_bisect_may_be_named(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["bisect", "absent.onnx"]) == 2
    named = capfd.readouterr().err
    assert (main(["absent.onnx"]), capfd.readouterr().err) == (2, named)


def test_a_misspelt_command(tmp_path, capfd, monkeypatch):
    monkeypatch.chdir(tmp_path)
    assert main(["docter"]) == 2
    assert "Did you mean 'doctor'?" in capfd.readouterr().err
    (tmp_path / "docter").touch()
    assert main(["docter"]) == 2
    assert "empty" in capfd.readouterr().err


def command(*words, before="", **options):
    code = f"{before}\nimport sys, trt_bisect.cli; sys.exit(trt_bisect.cli.main())"
    options = {"stdout": subprocess.PIPE} | options
    run = [sys.executable, "-c", code, *map(str, words)]
    return subprocess.run(run, stderr=subprocess.PIPE, text=True, **options)


@pytest.fixture
def comparing(tmp_path):
    onnx.save(chain(1), tmp_path / "m.onnx")
    np.save(x := tmp_path / "x.npy", np.zeros((2, 8)))
    return "compare", tmp_path / "m.onnx", "--inputs", x, "--outputs", x


@pytest.mark.skipif(sys.platform != "linux", reason="needs /dev/full and a limit on file sizes")
def test_a_full_disk(comparing, tmp_path):
    limit = "import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))"
    with open("/dev/full", "w") as full:  # noqa: PTH123
        runs = [command(*comparing, stdout=full)]
    runs.append(command(*comparing, "--html", tmp_path / "p.html", before=limit))
    for done in runs:
        assert (done.returncode, done.stderr.count("\n")) == (2, 1)
        assert "free space" in done.stderr
    assert sorted(each.name for each in tmp_path.iterdir()) == ["m.onnx", "x.npy"]


def test_a_closed_pipe_keeps_the_exit_status(comparing):
    reading, writing = os.pipe()
    os.close(reading)
    done = command(*comparing, stdout=writing)
    os.close(writing)
    assert (done.returncode, done.stderr) == (0, "")


def test_doctor_finds_both_onnx_runtimes(rtx, tmp_path, monkeypatch, capfd):
    (tmp_path / "onnxruntime_gpu-1.0.dist-info").mkdir()
    metadata = "Name: onnxruntime_gpu\nVersion: 1.0\n"
    (tmp_path / "onnxruntime_gpu-1.0.dist-info/METADATA").write_text(metadata)
    monkeypatch.syspath_prepend(tmp_path)
    assert main(["doctor", "--json"]) == 1
    data = json.loads(capfd.readouterr().out)
    old = json.loads((SAVED / "doctor-v1.json").read_text())
    assert old.keys() <= data.keys() and old["found"].keys() <= data["found"].keys()
    assert rtx.startswith(data["found"]["tensorrt"])
    assert (data["found"]["gpu"] is None) == ("no GPU" in rtx)
    assert "pip uninstall onnxruntime onnxruntime-gpu" in data["problems"][0]


def test_without_tensorrt(tmp_path):
    """Python is given every installed package but TensorRT's."""
    (site := tmp_path / "site").mkdir()
    for entry in Path(sysconfig.get_path("purelib")).iterdir():
        if "tensorrt" not in entry.name:
            (site / entry.name).symlink_to(entry)
    hide = (
        f"import sys; sys.path[:] = [x for x in sys.path if 'site-packages' not in x] + ['{site}']"
    )
    onnx.save(chain(1), tmp_path / "m.onnx")
    done = command(tmp_path / "m.onnx", before=hide)
    assert (done.returncode, done.stdout, done.stderr.count("\n")) == (2, "", 1)
    assert "pip install tensorrt" in done.stderr
    assert "Problem: TensorRT is not installed" in command("doctor", before=hide).stdout
