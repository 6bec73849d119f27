"""Windows lets nobody remove a file that is open or mapped, and has more than one root."""

from pathlib import Path

import numpy as np

from tests.models import locate, text
from tests.targets import Planted
from tests.trials.link.test_other_python import heavy
from trt_bisect.command.gate.baseline import Baseline
from trt_bisect.command.gate.models import distinct_names
from trt_bisect.graph import external
from trt_bisect.loading.spill import spilled
from trt_bisect.trials import cache
from trt_bisect.trials.outcome import Outcome

WIDTH = 1100


def test_wrong_values_are_traced_with_the_weights_in_a_file(temporary, tmp_path, caplog):
    model = heavy(2, WIDTH)
    assert model.ByteSize() > 8 * 2**20
    report = locate(model, target=Planted("T2"))
    assert (report.verdict, report.culprit.name) == ("wrong", "T2")
    assert "Reference: ONNX Runtime" in text(report) and "refused" not in text(report)
    assert (caplog.text, list(temporary.iterdir())) == ("", [])
    assert report.model.graph.initializer == model.graph.initializer
    for _ in range(2):
        assert (report.reproducer.save(tmp_path / "saved", overwrite=True) / "model.onnx").exists()


def test_weights_that_are_still_mapped_are_removed_by_a_later_call(temporary):
    with spilled(heavy(2, WIDTH)) as model:
        mapped = external.to_array(model.graph.initializer[0])
    assert mapped.any()
    del mapped
    with spilled(heavy(2, WIDTH)) as first, spilled(heavy(3, WIDTH)):
        assert len(list(temporary.iterdir())) == 2
        assert external.without_spill(first) == heavy(2, WIDTH)
    assert list(temporary.iterdir()) == []


def test_an_entry_that_is_being_read_does_not_keep_the_cache_from_shrinking(temporary, monkeypatch):
    monkeypatch.setattr(cache, "_LARGEST", 2**16)
    kept, outcome = cache.Cache.open(temporary), Outcome([{"y": np.zeros(2**14, np.uint8)}])
    kept.add("first", outcome)
    with next(temporary.iterdir()).open("rb"):
        for key in "abcdef":
            kept.add(key, outcome)
    assert sum(each.stat().st_size for each in temporary.iterdir()) <= 2**16


def test_a_gate_takes_models_from_several_drives(tmp_path):
    models = [Path(r"Q:\models\a.onnx"), Path(r"R:\models\a.onnx")]
    assert distinct_names(models) == [Path(r"Q\models\a.onnx"), Path(r"R\models\a.onnx")]
    baseline = Baseline(tmp_path / "known.json", may_be_new=True)
    assert baseline._key(models[0]) == "Q:/models/a.onnx"
    assert baseline._key(tmp_path / "models" / "a.onnx") == "models/a.onnx"
