"""The model in parts, where no change avoids a fault."""

import json
import subprocess
import sys

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import CASES, SAVED, chain, normal, parse, text, with_near_ties
from tests.report.test_saved import WITHOUT_US
from tests.search.workarounds.test_rewrites import on_axis_1
from tests.search.workarounds.test_workaround import QUICK
from tests.targets import AtEach, Planted, is_op
from trt_bisect.cli import main
from trt_bisect.report.scripts import run_parts

SELECTING = """(float[n, 4] x) => (float[?] y, float[n, 4] e) {
    e = Exp(x) m = Greater(e, two) i = NonZero(m) t = Transpose(i) g = GatherND(x, t)
    y = Sin(g) }"""
PROFILE = {"x": ((1, 4), (3, 4), (9, 4))}


def selecting():
    model, target = parse(SELECTING, two=np.float32(2)), AtEach(is_op("NonZero"), targets.refuse)
    return model, tb.bisect(model, normal(3, 4), profile=PROFILE, target=target, **QUICK)


def names(fallback):
    return [(x.is_on_target, [node.name for node in x.model.graph.node]) for x in fallback.parts]


def run_script(folder, inputs, tmp_path, *flags):
    np.savez(tmp_path / "in.npz", **inputs)
    files = [folder / "run.py", tmp_path / "in.npz", tmp_path / "out.npz"]
    command = [sys.executable, "-c", WITHOUT_US, *files, *flags]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.stderr if done.returncode else dict(np.load(tmp_path / "out.npz"))


def assert_equal(actual, expected):
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_allclose(actual[name], array, 1e-6, strict=True)


def test_only_the_bad_node_leaves_the_target_and_any_count_runs(tmp_path):
    model, report = selecting()
    fallback = report.fallback
    assert report.workaround is None
    assert names(fallback) == [(True, ["E", "M"]), (False, ["I"]), (True, ["T", "G", "Y"])]
    assert "Run 'I' on ONNX Runtime and the rest on the target, in 3 parts" in text(report)
    assert "Use the fallback below" in text(report)
    assert json.loads(report.to_json())["fallback"]["nodes"] == ["I"]
    assert ">ONNX Runtime<" in report._repr_html_()
    for x in (np.full((9, 4), 3, "f4"), np.zeros((1, 4), "f4")):
        assert_equal(fallback.run(x), targets.healthy(model, {"x": x}, PROFILE))
    with pytest.raises(tb.BisectError, match="no input named 'z'"):
        fallback.run({"z": x})

    folder, x = fallback.save(tmp_path / "parts"), normal(5, 4, seed=1)
    assert json.loads((folder / "fallback.json").read_text())["format_version"] == 1
    for file in folder.glob("*.onnx"):
        onnx.checker.check_model(file, full_check=True)
    assert "no array for ['x']" in run_script(folder, {"z": x}, tmp_path)
    assert_equal(run_script(folder, {"x": x}, tmp_path), targets.healthy(model, {"x": x}, PROFILE))
    assert "exists already" in run_script(folder, {"x": x}, tmp_path)
    with pytest.raises(tb.BisectError, match="will not be overwritten"):
        fallback.save(folder)


def test_a_fault_that_has_a_workaround_stays_on_the_target():
    graph = """(float[2, 3, 4] x) => (float[2, 3, 4] y) {
        a = Asinh(x) s = Softmax <axis = 1> (a) y = Add(s, x) }"""
    target = AtEach(is_op("Asinh"), targets.refuse, base=AtEach(on_axis_1))
    report = tb.bisect(model := parse(graph), x := normal(2, 3, 4), target=target, **QUICK)
    assert [part.is_on_target for part in report.fallback.parts] == [False, True]
    assert "In the parts for the target, move the axis of 'S'" in text(report)
    assert_equal(report.fallback.run(x), targets.healthy(model, {"x": x}, None))


def test_a_fault_that_shows_only_in_the_parts_is_moved_too():
    target = Planted("T1", effect=targets.refuse, base=Planted("T3"))
    report = tb.bisect(chain(5), target=target, **QUICK)
    assert [nodes for on_target, nodes in names(report.fallback) if not on_target] == [
        ["T1"],
        ["T3"],
    ]


def test_there_is_none_without_need_or_with_nothing_left_for_the_target():
    assert tb.bisect(chain(), target=targets.healthy).fallback is None
    assert tb.bisect(chain(), target=targets.fused("T1", "T2"), **QUICK).fallback is None
    assert tb.bisect(chain(), target=Planted("T1"), workaround=False, **QUICK).fallback is None
    assert tb.bisect(chain(1), target=Planted("T0"), **QUICK).fallback is None


def test_an_op_that_only_onnx_runtime_has(rtx, tmp_path, capfd):
    case, folder = CASES / "int4_qmoe", tmp_path / "parts"
    words = [f"{case}/model.onnx", "--inputs", f"{case}/inputs.npz", "--no-shrink-tensors"]
    assert main([*words, "--save-workaround", str(folder)]) == 1
    assert "Saved the model in parts" in capfd.readouterr().err
    parts = json.loads((folder / "fallback.json").read_text())["parts"]
    assert [part["runtime"] for part in parts] == ["target", "onnxruntime", "target"]
    assert parts[1]["outputs"] == {"moe_out": "float16"}
    inputs = dict(np.load(case / "inputs.npz"))
    if "no GPU" in rtx:
        assert "add --only-onnxruntime" in run_script(folder, inputs, tmp_path)
    expected = targets.healthy(onnx.load(case / "model.onnx"), inputs, None)
    actual = run_script(folder, inputs, tmp_path, "--only-onnxruntime")
    np.testing.assert_allclose(actual["skip_out"], expected["skip_out"], atol=0.02)


@pytest.mark.gpu
def test_the_saved_script_builds_again_when_a_count_outgrows_its_profile(rtx, tmp_path):
    model = parse(SELECTING, two=np.float32(2))
    fallback = tb.bisect(model, normal(3, 4), profile=PROFILE, **QUICK).fallback
    if fallback is None:
        pytest.skip(f"needs a TensorRT that refuses NonZero: {rtx}")
    inputs = {"x": np.full((9, 4), 3, "f4")}
    expected = targets.healthy(model, inputs, PROFILE)
    by_script = run_script(fallback.save(tmp_path / "parts"), inputs, tmp_path)
    for actual in (fallback.run(inputs), by_script):
        np.testing.assert_allclose(actual["y"], expected["y"], 1e-4, strict=True)


def test_a_saved_folder_of_version_1_runs_and_a_new_one_has_its_keys(tmp_path):
    old, (model, report), x = SAVED / "fallback-v1", selecting(), normal(7, 4, seed=2)
    actual = run_script(old, {"x": x}, tmp_path, "--only-onnxruntime")
    assert_equal(actual, targets.healthy(model, {"x": x}, PROFILE))
    folders = old, report.fallback.save(tmp_path / "new")
    before, now = (json.loads((each / "fallback.json").read_text()) for each in folders)
    assert before.keys() <= now.keys() and before["parts"][0].keys() <= now["parts"][0].keys()


def test_the_script_widens_only_the_bounds_that_were_passed():
    part = object.__new__(run_parts.OnTensorRT)  # Starting one needs a GPU.
    part.profile, part.by_value = {"i": {"min": [2, 4], "opt": [2, 6], "max": [2, 10]}}, []
    for count, room, low, high in [(7, 2, 4, 10), (11, 2, 4, 22), (11, 1, 4, 11), (0, 2, 0, 10)]:
        widened = part.widened({"i": np.zeros((2, count))}, room)
        assert widened == {"i": {"min": [2, low], "opt": [2, 6], "max": [2, high]}}


def test_a_rewrite_in_a_part_does_not_fix_a_count():
    graph = """(float[6] x) => (float y) {
        u, i, j, c = Unique(x) f = Cast <to = 1> (c) p = Mul(u, f)
        y = ReduceMean <keepdims = 0> (p) }"""
    target = AtEach(is_op("Unique"), targets.refuse, base=AtEach(is_op("ReduceMean")))
    x = np.array([1, 1, 2, 2, 3, 4], "f4")
    fallback = tb.bisect(parse(graph), x, target=targets.Compiled(target), **QUICK).fallback
    assert fallback.run(np.full(6, 2, "f4"))["y"] == 12


def test_what_reads_a_tensor_of_either_rank_is_moved_too():
    graph = """(bool c, float[2, 3] x) => (float y) { e = Exp(x)
        k = If(c) <then_branch = a () => (float[2, 3] t) { t = Neg(e) },
                   else_branch = b () => (float[6] f) { f = Reshape(e, flat) }>
        r = Reshape(k, flat) y = ReduceMax <keepdims = 0> (r) }"""
    inputs, target = {"c": np.array(True), "x": normal(2, 3)}, AtEach(is_op("If"), targets.refuse)
    fallback = tb.bisect(parse(graph, flat=[6]), inputs, target=target, **QUICK).fallback
    assert names(fallback) == [(True, ["E"]), (False, ["K", "R"]), (True, ["Y"])]
    assert fallback.run(inputs | {"c": np.array(False)})["y"] == pytest.approx(
        np.exp(inputs["x"]).max()
    )


def test_a_part_keeps_the_range_of_an_input_that_sets_a_shape(tmp_path):
    graph = "(float[1] x, int64[1] n) => (float[?] file) { a = Asinh(x) file = Expand(a, n) }"
    inputs, profile = {"x": normal(1), "n": np.array([4])}, {"n": ((1,), (4,), (64,))}
    report = tb.bisect(parse(graph), inputs, profile=profile, target=Planted("A"), **QUICK)
    assert report.fallback.parts[1].profile == profile
    assert run_script(report.fallback.save(tmp_path / "p"), inputs, tmp_path)["file"].shape == (4,)


def test_parts_are_judged_one_by_one_if_the_outputs_cannot_be_compared():
    rounding = AtEach(is_op("NonZero"), targets.refuse, base=targets.tf32)
    fallback = tb.bisect(*with_near_ties(), target=rounding, **QUICK).fallback
    assert "Run 'I' on" in fallback.description
    assert "on what it was fed. Each is right, tested at (x 512x64)" in fallback.description

    broken = AtEach(is_op("Asinh"), base=rounding)
    fallback = tb.bisect(*with_near_ties("y = Asinh(g)"), target=broken, **QUICK).fallback
    assert "Run 'I', 'Y' on" in fallback.description


def test_a_workaround_is_not_called_right_where_nothing_was_compared():
    target = AtEach(is_op("Mean"), targets.refuse, base=targets.tf32)
    report = tb.bisect(*with_near_ties("y = Mean(g, g, g)"), target=target, **QUICK)
    description = report.workaround.description
    assert "At (x 512x64) it runs, but its values could not be compared" in description
    assert "is right" not in description
