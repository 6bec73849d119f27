"""No save replaces a file that its result was read from."""

from pathlib import Path

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, locate, normal, parse
from tests.search.workarounds.test_workaround import QUICK

NEVER = "so it is never overwritten"


@pytest.fixture(autouse=True)
def in_own_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_the_model_its_weights_and_its_inputs_stay():
    graph = "(float[2, 8] x) => (float[2, 8] y) { a = Add(x, w) b = Neg(a) y = Sin(b) }"
    model = parse(graph, w=normal(8))
    onnx.save(model, "m.onnx", save_as_external_data=True, location="w.bin", size_threshold=0)
    np.save("x.npy", normal(2, 8))
    before = {path: path.read_bytes() for path in Path().iterdir()}
    report = tb.bisect("m.onnx", "x.npy", target=targets.fused("A", "B"), **QUICK)
    for file in before:
        for save in (report.workaround.save, report.save_html):
            with pytest.raises(tb.BisectError, match=NEVER):
                save(file, overwrite=True)
    swept = tb.sweep("m.onnx", target=targets.healthy)
    for result in (swept, tb.versions("m.onnx", targets=[targets.healthy])):
        with pytest.raises(tb.BisectError, match=NEVER):
            result.save_html("m.onnx", overwrite=True)
    assert {path: path.read_bytes() for path in Path().iterdir()} == before


def test_a_folder_is_safe_only_from_the_result_that_was_read_from_it():
    target = targets.Planted("T1")
    report = locate(chain(), target=target)
    again = tb.rerun(report.reproducer.save("r"), target=target)
    with pytest.raises(tb.BisectError, match=NEVER):
        again.reproducer.save("r", overwrite=True)
    assert report.reproducer.save("r", overwrite=True) == Path("r")
