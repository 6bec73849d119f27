"""The demo on the real TensorRT-RTX, and saved folders, with no Unix shell."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import trt_bisect as tb
from tests.models import ROOT, chain, locate, normal
from tests.targets import Planted
from trt_bisect.report.files import new_file, require_writable
from trt_bisect.report.privacy import Scrubber

HOSTILE = '" & echo>hacked & %OS% !OS! ^ $(ni hacked); \\" x\\'


def python(*arguments):
    command = [sys.executable, *arguments]
    return subprocess.run(command, capture_output=True, text=True, errors="replace")


def test_the_demo_finds_the_fault_and_its_folder_replays(temporary, tmp_path):
    done = python(ROOT / "examples/first_bisection.py", folder := temporary / "saved")
    in_readme = (ROOT / "README.md").read_text("utf-8").partition("```text\n")[2]
    assert done.stdout.splitlines()[:2] == in_readme.splitlines()[:2], done.stderr
    assert "TensorRT-RTX 1." in done.stdout and "ONNX Runtime 1." in done.stdout
    assert b"\r" not in (folder / "target.log").read_bytes()
    done = python(folder / "reproduce.py")
    assert (done.returncode, "FAULT: the build step fails" in done.stdout) == (1, True)
    folder = folder.rename(tmp_path / "in ASCII")  # Polygraphy opens its model by the full path.
    done = python(folder / "run_with.py", "polygraphy")
    assert (done.returncode, "insert_point is not in bb" in done.stdout + done.stderr) == (1, True)


def test_names_stay_text(tmp_path):
    model = chain(1, "n, 8")
    model.graph.node[0].input[0] = model.graph.input[0].name = HOSTILE
    profile = {HOSTILE: ((1, 8), (2, 8), (4, 8))}
    report = locate(model, normal(3, 8), profile=profile, target=Planted("T0"))
    folder = report.reproducer.save(tmp_path / "saved")
    commands = json.loads((folder / "commands.json").read_text())
    # A stand-in for the tool prints what it is handed.
    commands["trtexec"]["arguments"][:1] = ["python", "-c", "import sys; print(sys.argv[1:])"]
    (folder / "commands.json").write_text(json.dumps(commands))
    assert repr(f"--shapes={HOSTILE}:3x8") in python(folder / "run_with.py", "trtexec").stdout
    assert not (folder / "hacked").exists()

    commands["trtexec"]["arguments"].append("--shapes=\N{FULLWIDTH QUOTATION MARK}")
    (folder / "commands.json").write_text(json.dumps(commands))
    done = python(folder / "run_with.py", "trtexec")
    assert (done.returncode, done.stdout, "ASCII" in done.stderr) == (3, "", True)


@pytest.mark.parametrize("name", ["why?.html", "a|b.html"])
def test_a_name_that_windows_forbids_is_refused(temporary, name):
    with pytest.raises(tb.BisectError, match="Cannot write"), new_file(temporary / name) as draft:
        draft.touch()
    assert list(temporary.iterdir()) == []


def test_a_drive_that_is_not_there_is_refused():
    drive = next(f"{x}:\\" for x in "QRSTUVW" if not Path(f"{x}:\\").exists())
    with pytest.raises(tb.BisectError, match="Cannot write"):
        require_writable(Path(drive, "saved"))


def test_local_paths_are_taken_out_however_they_are_written(tmp_path):
    path = tmp_path / "secret" / "a.dll"
    for form in (str(path), path.as_posix(), str(path).replace("\\", "\\\\")):
        assert Scrubber([]).text(f"loading {form} now") == "loading a.dll now"
    for kept in (r"C:\_src\optimizer\a.cpp", "https://localhost/a/b/c"):
        assert Scrubber([]).text(kept) == kept
