"""Bad input is refused before the search, and nothing is lost after it."""

import json
import subprocess
import sys
import tempfile

import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain
from trt_bisect import api
from trt_bisect.cli import main


@pytest.fixture(autouse=True)
def model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    onnx.save(chain(3, "n, 8"), "m.onnx")


def status_of(words):
    try:
        return main(words)
    except SystemExit as stop:
        return stop.code


@pytest.mark.parametrize(
    "words",
    [
        "missing.onnx",
        "m.onnx --fp61",
        "m.onnx --refit",
        "m.onnx --workers x",
        "swep m.onnx",
        "m.onnx -o a --html ./a",
    ],
)
def test_bad_input_is_json_too(words, capfd):
    assert status_of([*words.split(), "--json"]) == 2
    out, err = capfd.readouterr()
    assert json.loads(out) == {"format_version": 1, "error": err.removeprefix("trt-bisect: ")[:-1]}


@pytest.mark.parametrize("flag", ["-o", "--html", "--save-workaround"])
@pytest.mark.parametrize("place", ["m.onnx/new", "a/" + "b" * 300])
def test_a_place_that_cannot_be_written_is_refused_first(flag, place, tmp_path, capfd, monkeypatch):
    monkeypatch.setattr(api, "bisect", lambda *_, **__: pytest.fail("The search began."))
    assert main(["m.onnx", flag, place]) == 2
    assert f"Cannot write {place}" in capfd.readouterr().err
    assert [each.name for each in tmp_path.iterdir()] == ["m.onnx"]


def test_a_save_that_fails_after_the_search_loses_nothing(tmp_path, capfd, monkeypatch):
    search = api.bisect

    def bisect(*_, **__):
        (tmp_path / "out").write_text("taken meanwhile")
        return search(chain(), target=targets.fused("T1", "T2"))

    monkeypatch.setattr(api, "bisect", bisect)
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    assert main(["m.onnx", "--json", "-o", "out", "--html", "page.html"]) == 2
    out, err = capfd.readouterr()
    (spare,) = tmp_path.glob("trt-bisect-saved-*/out")
    assert json.loads(out)["culprit"]["name"] == "T2" and f"{spare} instead" in err
    assert len(tb.Reproducer.load(spare).model.graph.node) == 2
    assert (tmp_path / "page.html").exists() and (tmp_path / "out").read_text() == "taken meanwhile"


@pytest.mark.parametrize("command", ["run", "sweep"])
def test_a_huge_profile_is_refused_within_a_memory_cap(command):
    shapes = f"--minShapes=x:1x8 --optShapes=x:2x8 --maxShapes=x:{2**30}x8"
    line = f'ulimit -v 3000000; exec "$0" -m trt_bisect {command} m.onnx {shapes}'
    done = subprocess.run(["sh", "-c", line, sys.executable], capture_output=True, text=True)
    assert done.returncode == 2
    assert f"At the profile's max, 'x' has the shape {2**30}x8" in done.stderr
