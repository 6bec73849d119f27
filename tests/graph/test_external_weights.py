"""Past protobuf's limit, weights stay in their files. Here that limit is lowered."""

import os

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from benchmarks.big_model import write_wide_model
from tests import targets
from tests.models import locate, node_names


@pytest.fixture(autouse=True)
def low_limits(monkeypatch):
    monkeypatch.setattr("trt_bisect.loading.weights._LARGEST_IN_MEMORY", 2**17)
    monkeypatch.setattr("trt_bisect.graph.external._LARGEST_TAKEN_IN", 2**16)


@pytest.fixture
def path(tmp_path):
    (tmp_path / "model").mkdir()
    return write_wide_model(tmp_path / "model", 6, 128)


def test_a_fault_is_traced_and_the_files_are_left_alone(path, tmp_path):
    before = {file: file.read_bytes() for file in path.parent.iterdir()}
    target = targets.fused("matmul3", "tanh3")
    report = tb.bisect(path, target=target)
    assert node_names(report) == ["matmul3", "tanh3"]
    onnx.checker.check_model(report.reproducer.model, full_check=True)
    patched = report.workaround.save(tmp_path / "patched.onnx")
    assert {file: file.read_bytes() for file in path.parent.iterdir()} == before
    path.with_name("weights.bin").unlink()
    assert (tmp_path / "patched.onnx.data").stat().st_size == 6 * 128 * 128 * 4
    assert tb.bisect(patched, target=target).verdict == "match"


def test_a_function_finds_the_weights_in_its_working_directory(path):
    def target(model, inputs, profile):
        weight, results = model.graph.initializer[0], targets.healthy(model, inputs, profile)
        assert [each.key for each in weight.external_data] == ["location", "offset", "length"]
        assert onnx.numpy_helper.to_array(weight, ".").shape == (128, 128)
        return results

    report = locate(path, target=target, max_builds=2)
    assert report.verdict == "match", report


def test_a_large_reproducer_is_saved_with_its_own_weights(path, tmp_path):
    target = targets.downstream("matmul1", "matmul3")
    folder = locate(path, target=target).reproducer.save(tmp_path / "r")
    assert (folder / "model.onnx.data").stat().st_size == 3 * 128 * 128 * 4
    assert all(str(path.parent).encode() not in file.read_bytes() for file in folder.iterdir())
    onnx.checker.check_model(folder / "model.onnx", full_check=True)
    assert tb.rerun(folder, target=target).culprit.name == "matmul3"


def test_fp16_is_widened_as_it_runs(tmp_path):
    path = write_wide_model(tmp_path, 4, 128, np.float16)
    assert tb.bisect(path, target=targets.healthy).verdict == "match"

    def scaled(model, inputs, profile):
        results = targets.healthy(model, inputs, profile)
        is_written = targets.find(model, "tanh3")
        return {name: y * 2 if is_written and name == "tanh3" else y for name, y in results.items()}

    assert locate(path, target=scaled).culprit.name == "tanh3"


def test_real_tensorrt_parses_them_and_the_cache_sees_a_change(rtx, path):
    first = tb.bisect(path)
    assert first.verdict == ("unchecked" if "no GPU" in rtx else "match")
    assert tb.bisect(path).builds == 0
    os.utime(path.with_name("weights.bin"), (1, 1))
    assert tb.bisect(path).builds == first.builds


@pytest.mark.parametrize(
    ("location", "words"),
    [
        ("../secret.bin", "outside"),
        ("link.bin", "outside"),
        ("short.bin", "cut off"),
        ("none.bin", "No such file"),
    ],
)
def test_bad_locations(path, location, words):
    (path.parents[1] / "secret.bin").write_bytes(bytes(2**16))
    path.with_name("link.bin").symlink_to("../secret.bin")
    path.with_name("short.bin").write_bytes(bytes(9))
    model = onnx.load(path, load_external_data=False)
    model.graph.initializer[0].external_data[0].value = location
    model.graph.initializer[0].external_data.add(key="basepath", value=str(path.parents[1]))
    onnx.save(model, path)
    with pytest.raises(tb.BisectError, match=f"external weight 'w0'.*{words}"):
        tb.bisect(path, target=targets.healthy)
