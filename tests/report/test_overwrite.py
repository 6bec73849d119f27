"""A save replaces an earlier one on request, and never anything of the user's."""

import json
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import SAVED, chain, locate, node_names, normal
from tests.search.workarounds.test_fallback import selecting
from trt_bisect import api
from trt_bisect.cli import main
from trt_bisect.graph import external
from trt_bisect.report.workaround import Workaround


@pytest.fixture(scope="module")
def report():
    return locate(chain(), target=targets.fused("T1", "T2"))


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(folder="."):
    return {str(x): x.is_file() and x.read_bytes() for x in Path(folder).rglob("*")}


def test_each_page_is_replaced_only_on_request(report):
    swept = tb.sweep(chain(1), target=targets.healthy)
    for result in (report, swept, tb.versions(chain(1), targets=[targets.healthy])):
        Path("page.html").write_text("old")
        with pytest.raises(tb.BisectError, match="overwrite=True or --overwrite"):
            result.save_html("page.html")
        assert Path("page.html").read_text() == "old"
        assert "<html" in result.save_html("page.html", overwrite=True).read_text()
        assert list(contents()) == ["page.html"]


def test_a_folder_loses_its_stale_files_and_keeps_the_users(report):
    Path("r/plots").mkdir(parents=True)
    mine = {"r/calibration.cache": b"mine", "r/input_7.bin": b"mine", "r/plots/a.png": b"mine"}
    for name, data in mine.items():
        Path(name).write_bytes(data)
    report.reproducer.save("r", overwrite=True)
    assert Path("r/polygraphy_outputs.json").exists()
    failing = locate(chain(), target=targets.Planted("T3", effect=targets.refuse))
    replace(failing.reproducer, allowance={}).save("r", overwrite=True)
    assert [node.name for node in tb.Reproducer.load("r").model.graph.node] == ["T3"]
    assert not Path("r/polygraphy_outputs.json").exists()
    assert mine.items() <= contents().items()


def test_a_fallback_with_fewer_parts_leaves_none_behind():
    fallback = selecting()[1].fallback
    fallback.save("parts")
    replace(fallback, parts=fallback.parts[:1]).save("parts", overwrite=True)
    assert sorted(contents()) == [
        "parts",
        "parts/fallback.json",
        "parts/part-1.onnx",
        "parts/run.py",
    ]


def test_a_folder_of_an_earlier_release_is_replaced(report):
    shutil.copytree(SAVED / "v1", "r")
    saved = tb.Reproducer.load(report.reproducer.save("r", overwrite=True))
    assert [node.name for node in saved.model.graph.node] == node_names(report)


@pytest.mark.parametrize("name", ["model.onnx", "inputs.npz", "reproducer.json"])
def test_a_file_that_no_save_wrote_is_never_replaced(report, name):
    Path(name).write_text("{}")
    with pytest.raises(tb.BisectError, match=f"{name} is not from an earlier save"):
        report.reproducer.save(".", overwrite=True)
    with pytest.raises(tb.BisectError, match="is not a folder"):
        report.reproducer.save(name, overwrite=True)
    with pytest.raises(tb.BisectError, match="is not a file"):
        report.save_html(".", overwrite=True)
    assert contents() == {name: b"{}"}


@pytest.mark.parametrize("moves", [0, 5, 20])
def test_a_save_that_is_cut_short_leaves_the_earlier_one(report, moves, monkeypatch):
    report.reproducer.save("r")
    before, rename, count = contents(), Path.rename, iter(range(99))

    def interrupted(source, destination):
        if next(count) == moves:
            raise KeyboardInterrupt
        return rename(source, destination)

    monkeypatch.setattr(Path, "rename", interrupted)
    with pytest.raises(KeyboardInterrupt):
        replace(report.reproducer, log="newer").save("r", overwrite=True)
    assert contents() == before


def test_a_model_is_replaced_together_with_its_weights(tmp_path):
    def workaround(value):
        model = chain(1)
        np.full(4, value, "f4").tofile("weights")
        weight = model.graph.initializer.add(name="w", dims=[4], data_type=onnx.TensorProto.FLOAT)
        external.point_at(weight, tmp_path / "weights", 0)
        return Workaround("", model, None, tb.OnnxRuntime())

    for value in (1, 2):
        saved = onnx.load(workaround(value).save("w.onnx", overwrite=True))
        assert onnx.numpy_helper.to_array(saved.graph.initializer[0]).tolist() == [value] * 4
    Path("w.onnx").unlink()
    with pytest.raises(tb.BisectError, match=r"w\.onnx\.data is not from an earlier save"):
        workaround(3).save("w.onnx", overwrite=True)


def test_the_command_replaces_each_place_and_drops_stale_findings(report, monkeypatch, capfd):
    two = locate(chain(), target=targets.Planted("T0", base=targets.Planted("T3")))
    results, words = iter([two, report]), ["m.onnx", "-o", "r", "--html", "r/page.html"]
    monkeypatch.setattr(api, "bisect", lambda *_, **__: next(results))
    assert main(words) == 1 and Path("r/finding-2/model.onnx").exists()
    assert main(words) == 2 and "--overwrite" in capfd.readouterr().err
    assert main([*words, "--overwrite"]) == 1
    assert json.loads(Path("r/report.json").read_text())["culprit"]["name"] == "T2"
    assert not Path("r/finding-2").exists()


@pytest.mark.parametrize(
    "words", ["--save-workaround ./m.onnx", "--html x.npy", "--html link", "-o m.onnx"]
)
def test_the_command_never_overwrites_what_it_was_given(words, monkeypatch, capfd):
    onnx.save(chain(), "m.onnx")
    np.save("x.npy", normal(2, 8))
    Path("link").symlink_to("m.onnx")
    monkeypatch.setattr(api, "bisect", lambda *_, **__: pytest.fail("The search began."))
    assert main(["m.onnx", "--inputs", "x.npy", "--overwrite", *words.split()]) == 2
    assert "so it is never overwritten" in capfd.readouterr().err
