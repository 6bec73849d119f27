"""Weights go to a temporary file, and inner tensors to batches, without changing any answer."""

import json
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from benchmarks.scaling import residual_model
from tests import targets
from tests.models import locate, normal, parse
from tests.targets import Planted
from trt_bisect.graph import edit, external
from trt_bisect.judge.memory import MemoryLimit, on_disk
from trt_bisect.judge.reference import Reference
from trt_bisect.loading.spill import spilled
from trt_bisect.tensors import BFLOAT16, identical


@pytest.fixture
def temporary(tmp_path, monkeypatch):
    (folder := tmp_path / "temporary").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    return folder


def heavy(seed=0, dtype=np.float32):
    kind = "float" if dtype == np.float32 else "float16"
    return parse(
        f"""({kind}[2, 2048] x) => ({kind}[2, 2048] y)
        {{ a = MatMul(x, w) b = Tanh(a) c = MatMul(b, v) y = Neg(c) }}""",
        w=(normal(2048, 1024, seed=seed) / 45).astype(dtype),
        v=(normal(1024, 2048, seed=1) / 32).astype(dtype),
    )


@dataclass
class InsistsOnWeights:
    base: object

    def __call__(self, model, inputs, profile):
        assert all(each.raw_data and not each.external_data for each in model.graph.initializer)
        return self.base(model, inputs, profile)


def test_nothing_that_the_user_gets_needs_the_file(temporary, tmp_path):
    model = heavy()
    before = model.SerializeToString()
    target = InsistsOnWeights(targets.fused("B", "C"))
    report = tb.bisect(model, target=target, shrink_tensors=False)
    assert (report.culprit.name, list(temporary.iterdir())) == ("C", [])
    assert list(report.reproducer.model.graph.initializer) == [model.graph.initializer[1]]
    assert report.workaround.model.graph.initializer == model.graph.initializer
    onnx.checker.check_model(report.reproducer.save(tmp_path / "saved") / "model.onnx")
    assert model.SerializeToString() == before


def test_sweep_and_compare_send_no_weights_to_the_reference(temporary, monkeypatch):
    sizes, run = [], Reference.run_wide

    def measuring(self, model, samples):
        sizes.append(model.ByteSize())
        return run(self, model, samples)

    monkeypatch.setattr(Reference, "run_wide", measuring)
    model, inputs = heavy(), {"x": normal(2, 2048)}
    assert tb.sweep(model, target=InsistsOnWeights(Planted("B"))).verdict == "wrong"
    report = tb.compare(model, inputs, outputs=targets.tf32(heavy(), inputs, None))
    assert (report.verdict, list(temporary.iterdir())) == ("match", [])
    assert report.values("y")[0].shape == (2, 2048) and "match" in report._repr_html_()
    assert sizes and max(sizes) < model.ByteSize() / 4


def test_narrow_weights_in_the_file_are_widened():
    assert tb.bisect(heavy(dtype=np.float16), target=targets.healthy).verdict == "match"


def test_the_cache_knows_the_file_by_its_content(tmp_path):
    builds = [tb.bisect(heavy(s), target=targets.healthy, cache=tmp_path).builds for s in (0, 0, 2)]
    assert builds == [2, 0, 2]


def test_only_files_that_no_call_holds_are_swept_up(temporary):
    (orphan := temporary / "trt-bisect-weights-killed").mkdir()
    (orphan / "weights").write_bytes(b"left behind")
    with spilled(heavy()) as first, spilled(heavy(2)):
        assert not orphan.exists()
        assert all(map(external.is_spilled, first.graph.initializer))
        assert external.without_spill(first) == heavy()


def test_a_target_gets_the_model_as_it_was_given():
    given = heavy()
    given.graph.initializer.insert(1, onnx.numpy_helper.from_array(np.float32([1, 2]), "small"))
    with spilled(edit.copy(given)) as model:
        plain, folder = external.detached(model)
        data = external.serialised_with_weights(plain, Path(folder))
    assert onnx.ModelProto.FromString(data) == given


def test_with_no_temporary_folder_the_weights_stay_in_memory(temporary):
    temporary.rmdir()
    with spilled(heavy()) as model:
        assert model == heavy()


@dataclass
class NotesOutputs:
    file: Path
    base: object

    def __call__(self, model, inputs, profile):
        with self.file.open("a") as file:
            print(len(model.graph.output), file=file)
        return self.base(model, inputs, profile)


@pytest.mark.parametrize("culprit", [None, "matmul0", "tanh5", "matmul5", "add9"])
def test_batches_of_marks_see_each_nodes_own_error(tmp_path, culprit):
    faulty = Planted(culprit, scale=1.02, shift=0.0, base=targets.tf32)
    target, model = NotesOutputs(tmp_path / "outputs", faulty), residual_model(40)
    report = locate(model, target=target, max_marked_bytes=10 * 128)
    assert (report.culprit and report.culprit.name) == culprit
    assert max(map(int, target.file.read_text().split())) <= 10 + 4
    if culprit is None:
        whole = locate(model, target=target)
        assert json.loads(report.to_json()) == json.loads(whole.to_json()) | {"builds": 5}


def test_batches_inside_a_reproducer_find_the_inner_culprit():
    model = parse(
        "(float[2, 8] x) => (float[2, 8] y) { a = Tanh(x) m = Neg(x) b = Add(a, m) y = Asinh(b) }"
    )
    target = Planted("A", lambda model, _: targets.find(model, "M") and targets.find(model, "B"))
    assert locate(model, target=target, max_marked_bytes=64).culprit.name == "A"


def test_batches_keep_the_order_and_the_budget():
    assert MemoryLimit(10).batches({"a": 4, "b": 6, "c": 1, "d": 30, "e": 1}) == [
        ["a", "b"],
        ["c"],
        ["d"],
        ["e"],
    ]


def test_values_on_disk_are_the_same():
    tensors = {
        "odd": normal(3, 100_001).T,
        "scalar": np.array(True),
        "empty": np.zeros((0, 2)),
        "narrow": normal(7, dtype=BFLOAT16),
        "text": np.array(["a"], object),
    }
    mapped = on_disk(tensors)
    assert identical(mapped, tensors)
    assert [x.dtype for x in mapped.values()] == [x.dtype for x in tensors.values()]
    assert not mapped["odd"].flags.writeable
