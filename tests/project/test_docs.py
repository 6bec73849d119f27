"""The examples in the README and the docs run as they stand, on real TensorRT-RTX."""

import contextlib
import io
import json
import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import ROOT, normal, parse
from trt_bisect.cli import main

markdown_it = pytest.importorskip("markdown_it")

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))]
PROFILE = {"x": ((1, 2, 32, 32), (1, 2, 64, 64), (1, 2, 64, 64))}
# These need what only the reader has.
NOT_RUN = ("model.engine", "tcp://scheduler", "/opt/", "ssh jetson")


def blocks(page, language):
    tokens = markdown_it.MarkdownIt().parse(page.read_text())
    return [each.content for each in tokens if each.type == "fence" and each.info == language]


def commands(page):
    lines = "".join(blocks(page, "sh")).replace("\\\n", "").splitlines()
    lines = [line for line in lines if not any(x in line for x in NOT_RUN)]
    return [shlex.split(line)[1:] for line in lines if line.startswith("trt-bisect ")]


def code(page):
    return [each for each in blocks(page, "python") if not any(x in each for x in NOT_RUN)]


def pages_with(examples):
    pages = list(filter(examples, PAGES))
    return pytest.mark.parametrize("page", pages, ids=lambda page: page.name)


@pytest.fixture
def names(rtx, tmp_path, monkeypatch):
    """What the examples assume. TensorRT cannot parse this model, and there is a workaround."""
    monkeypatch.chdir(tmp_path)
    model = parse(
        "(float[1, 2, h, w] x) => (float[1, 2, 1, 1] y) { a = Abs(axes) y = ReduceMax(x, a) }",
        opset=18,
        axes=np.array([-2, -3]),
    )
    x = normal(1, 2, 64, 64)
    y = targets.healthy(model, {"x": x}, PROFILE)["y"]
    Path("model.onnx").write_bytes(model.SerializeToString())
    Path("inputs.json").write_text(json.dumps({"x": x.tolist()}))
    Path("outputs.json").write_text(json.dumps({"y": y.tolist()}))
    np.savez("inputs.npz", x=x)
    x.tofile("x.bin")
    Path("model.cache").touch()
    Path("models").mkdir()
    shutil.copy("model.onnx", "models/encoder.onnx")
    given = {"x": x, "inputs": {"x": x}, "profile": PROFILE, "what_my_code_got": y}
    return {"tb": tb, "numpy": np, **given}


@pages_with(code)
def test_python_examples(page, names):
    printed = io.StringIO()
    with contextlib.redirect_stdout(printed):
        for block in code(page):
            exec(compile(block, page.name, "exec"), names)
    if "report" in names:
        assert names["report"].verdict == ("match" if page.stem == "own-code" else "fails")
    assert bool(printed.getvalue()) == ("print(" in "".join(code(page)))
    for name, function in names.items():
        if name.startswith("test_"):
            with pytest.raises(AssertionError, match="cannot parse"):
                function()


@pages_with(commands)
def test_commands(page, names, capfd):
    for words in commands(page):
        status, printed = main(words), capfd.readouterr().out
        if words == ["doctor"]:
            assert "TensorRT-RTX" in printed
        elif words[0] == "convert":  # It takes the workaround in, so the model builds.
            assert status in (0, 3) and Path(words[-1]).exists()
        elif "models/" in words:
            expected = (0, "known") if "--baseline" in words else (1, "failed")
            assert (status, printed.split()[0]) == expected, words
        else:
            expected = (0, "match") if words[0] == "compare" else (1, "fails")
            assert (status, printed.partition(":")[0]) == expected, words


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]*)#?([^)]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", x).replace(" ", "-") for x in headings]
