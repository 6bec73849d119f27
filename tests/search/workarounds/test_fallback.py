"""The model in parts, where no change avoids a fault."""

import json
import re
import runpy
import shutil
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
from trt_bisect.graph import Graph
from trt_bisect.judge import Reference
from trt_bisect.report.scripts import run_parts
from trt_bisect.search.subgraph import Cutter
from trt_bisect.search.workarounds.splitting import Splitter
from trt_bisect.trials.runner import Runner

SELECTING = """(float[n, 4] x) => (float[?] y, float[n, 4] e) {
    e = Exp(x) m = Greater(e, two) i = NonZero(m) t = Transpose(i) g = GatherND(x, t)
    y = Sin(g) }"""
PROFILE = {"x": ((1, 4), (3, 4), (9, 4))}


# A detector of two stages: a backbone, a selection, a head on what is selected, and another.
TWO_STAGES = """(float[32, 16] x) => (float[?, 16] y) {
    f = MatMul(x, w) s = ReduceMax <axes = [1], keepdims = 0> (f) m = Greater(s, low)
    i = NonZero(m) k = Squeeze(i, first) g = Gather(f, k) h = MatMul(g, w)
    r = ReduceMax <axes = [1], keepdims = 0> (h) p = Greater(r, low)
    j = NonZero(p) l = Squeeze(j, first) y = Gather(h, l) }"""
NO_NON_ZERO = AtEach(is_op("NonZero"), targets.refuse)


def two_stages(target=NO_NON_ZERO):
    model = parse(TWO_STAGES, w=normal(16, 16), low=np.float32(7), first=[0])
    return model, tb.bisect(model, normal(32, 16, seed=1), target=targets.Compiled(target), **QUICK)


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


def test_a_light_tail_leaves_the_target_with_the_bad_node_and_any_count_runs(tmp_path):
    model, report = selecting()
    fallback = report.fallback
    assert report.workaround is None
    assert names(fallback) == [(True, ["E", "M"]), (False, ["I", "T", "G", "Y"])]
    assert "Run 'I', with 3 other nodes, on ONNX Runtime and the rest on the target" in text(report)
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
    assert "In the parts, move the axis of 'S'" in text(report)
    assert_equal(report.fallback.run(x), targets.healthy(model, {"x": x}, None))


def test_a_fault_that_shows_only_in_the_parts_is_moved_too():
    target = Planted("T1", effect=targets.refuse, base=Planted("T3"))
    report = tb.bisect(chain(5), target=target, **QUICK)
    assert [nodes for on_target, nodes in names(report.fallback) if not on_target] == [
        ["T1"],
        ["T3"],
    ]
    assert [(x.verdict, x.culprit.name) for x in report.findings] == [
        ("fails", "T1"),
        ("wrong", "T3"),
    ]
    assert [node.name for node in report.findings[1].reproducer.model.graph.node] == ["T3"]


def test_there_is_none_without_need_or_with_nothing_left_for_the_target():
    assert tb.bisect(chain(), target=targets.healthy).fallback is None
    assert tb.bisect(chain(), target=targets.fused("T1", "T2"), **QUICK).fallback is None
    assert tb.bisect(chain(), target=Planted("T1"), workaround=False, **QUICK).fallback is None
    assert tb.bisect(chain(1), target=Planted("T0"), **QUICK).fallback is None


def test_only_real_work_stays_on_the_target_and_the_share_counts_multiplications():
    model, report = two_stages()
    fallback = report.fallback
    assert [part.is_on_target for part in fallback.parts] == [True, False, True, False]
    assert fallback.share == json.loads(report.to_json())["fallback"]["share"] == 1
    assert "Part 4, on ONNX Runtime, has 0% of the work: 'J', 'L', 'Y'." in fallback.description
    assert re.search(r"A run takes \S+ ms .*, and \S+ ms on ONNX Runtime alone", text(report))
    listed = [x["node_names"] for x in json.loads(report.to_json())["fallback"]["parts"]]
    assert sorted(name for each in listed for name in each) == sorted(
        node.name for node in model.graph.node
    )

    graph = "(float[4, 8] x) => (float[4, 24] y) { a = MatMul(x, v) y = MatMul(a, w) }"
    model = parse(graph, v=normal(8, 8), w=normal(8, 24))
    assert tb.bisect(model, target=Planted("A"), **QUICK).fallback.share == pytest.approx(0.75)


def test_none_is_offered_if_hardly_any_work_is_left(rtx):
    case = CASES / "int4_qmoe"
    report = tb.bisect(case / "model.onnx", case / "inputs.npz", **QUICK)
    assert report.fallback is None and "under 5% of the work could stay" in text(report)


def test_an_op_that_only_onnx_runtime_has(rtx, tmp_path, capfd):
    case, folder = tmp_path, tmp_path / "parts"
    model = onnx.load(CASES / "int4_qmoe/model.onnx")
    model.graph.node[-1].output[0] = "sum"
    for name, shape, result in [("sum", (128, 512), "wide"), ("wide", (512, 128), "skip_out")]:
        weight = onnx.numpy_helper.from_array(normal(*shape, dtype="f2") / 32, f"{name}_w")
        model.graph.initializer.append(weight)
        model.graph.node.append(onnx.helper.make_node("MatMul", [name, weight.name], [result]))
    onnx.save(model, case / "model.onnx")
    shutil.copy(CASES / "int4_qmoe/inputs.npz", case)
    words = [f"{case}/model.onnx", "--inputs", f"{case}/inputs.npz", "--no-shrink-tensors"]
    assert main([*words, "--save-workaround", str(folder)]) == 1
    assert "Saved the model in parts" in capfd.readouterr().err
    parts = json.loads((folder / "fallback.json").read_text())["parts"]
    assert [part["runtime"] for part in parts] == ["onnxruntime", "target"]
    assert parts[0]["outputs"] == {"moe_out": "float16"}
    inputs = dict(np.load(case / "inputs.npz"))
    if "no GPU" in rtx:
        assert "add --only-onnxruntime" in run_script(folder, inputs, tmp_path)
    expected = targets.healthy(onnx.load(case / "model.onnx"), inputs, None)
    actual = run_script(folder, inputs, tmp_path, "--only-onnxruntime")
    np.testing.assert_allclose(actual["skip_out"], expected["skip_out"], atol=0.02)


@pytest.mark.gpu
def test_the_saved_script_builds_once_for_no_few_and_many_rows(rtx, tmp_path):
    model = parse(TWO_STAGES, w=normal(16, 16), low=np.float32(7), first=[0])
    fallback = tb.bisect(model, x := normal(32, 16, seed=1), **QUICK).fallback
    if fallback is None:
        pytest.skip(f"needs a TensorRT that refuses NonZero: {rtx}")
    saved = runpy.run_path(str(fallback.save(tmp_path / "parts") / "run.py"))["Model"]()
    engines = []
    for each in (x, 0 * x, 9 * x):
        expected = targets.healthy(model, {"x": each}, None)["y"]
        np.testing.assert_allclose(saved({"x": each})["y"], expected, 1e-2, 0.5, strict=True)
        engines.append(saved.parts[2].engine)
    assert len(set(map(id, engines))) == 1


def test_a_saved_folder_of_version_1_runs_and_a_new_one_has_its_keys(tmp_path):
    old, (model, report), x = SAVED / "fallback-v1", selecting(), normal(7, 4, seed=2)
    actual = run_script(old, {"x": x}, tmp_path, "--only-onnxruntime")
    assert_equal(actual, targets.healthy(model, {"x": x}, PROFILE))
    folders = old, report.fallback.save(tmp_path / "new")
    before, now = (json.loads((each / "fallback.json").read_text()) for each in folders)
    assert before.keys() <= now.keys() and before["parts"][0].keys() <= now["parts"][0].keys()


def test_the_script_tells_which_inputs_leave_the_profile():
    profile = {"i": {"min": [2, 4], "max": [2, 10]}, "n": {"min": [1], "max": [5]}}
    for count, n, names in [(4, 5, []), (11, 1, ["i"]), (0, 6, ["i", "n"])]:
        inputs = {"i": np.zeros((2, count)), "n": np.array([n])}
        assert run_parts.outside(profile, ["n"], inputs) == names


def test_what_reads_a_tensor_of_either_rank_is_moved_too():
    graph = """(bool c, float[2, 3] x) => (float y) { e = Exp(x)
        k = If(c) <then_branch = a () => (float[2, 3] t) { t = Neg(e) },
                   else_branch = b () => (float[6] f) { f = Reshape(e, flat) }>
        r = Reshape(k, flat) s = Abs(r) y = ReduceMax <keepdims = 0> (s) }"""
    inputs, target = {"c": np.array(True), "x": normal(2, 3)}, AtEach(is_op("If"), targets.refuse)
    fallback = tb.bisect(parse(graph, flat=[6]), inputs, target=target, **QUICK).fallback
    assert names(fallback) == [(True, ["E"]), (False, ["K", "R"]), (True, ["S", "Y"])]
    assert fallback.run(inputs | {"c": np.array(False)})["y"] == pytest.approx(
        np.exp(inputs["x"]).max()
    )


def test_parts_are_judged_one_by_one_if_the_outputs_cannot_be_compared():
    rounding = AtEach(is_op("NonZero"), targets.refuse, base=targets.tf32)
    fallback = tb.bisect(*with_near_ties(), target=rounding, **QUICK).fallback
    assert [part.is_on_target for part in fallback.parts] == [True, False]
    assert "on what it was fed. Each is right, tested at (x 512x64)" in fallback.description

    model, x = with_near_ties("u = Unsqueeze(g, last) a = Asinh(u) y = MatMul(a, v)")
    model.graph.output[0].type.tensor_type.shape.dim.add()
    for name, value in {"last": np.array([1]), "v": normal(1, 16)}.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(value, name))
    report = tb.bisect(model, x, target=AtEach(is_op("Asinh"), base=rounding), **QUICK)
    assert names(report.fallback)[-1] == (True, ["Y"])
    assert [cause.nodes for cause in report.causes] == [["I"], ["A"]]


def test_a_workaround_is_not_called_right_where_nothing_was_compared():
    target = AtEach(is_op("Mean"), targets.refuse, base=targets.tf32)
    report = tb.bisect(*with_near_ties("y = Mean(g, g, g)"), target=target, **QUICK)
    description = report.workaround.description
    assert "At (x 512x64) it runs, but its values could not be compared" in description
    assert "is right" not in description


@pytest.mark.parametrize(
    ("operand", "expected"),
    [
        ("a", [["A"], ["H"], ["S", "MORE", "ALL"], ["Y"]]),
        ("first", [["A", "S", "FIRST", "H", "MORE", "ALL"], ["Y"]]),
    ],
    ids=["beside", "between"],
)
def test_a_sequence_never_passes_between_parts(operand, expected):
    graph = f"""(float[4, 8] x) => (float[?, 8] y) {{ a = Asinh(x) s = SequenceConstruct(a)
        first = SequenceAt(s, zero) h = MatMul({operand}, w) more = SequenceInsert(s, h)
        all = ConcatFromSequence <axis = 0> (more) y = MatMul(all, w) }}"""
    model = parse(graph, zero=np.int64(0), w=normal(8, 8))
    with Runner(tb.OnnxRuntime()) as runner:
        cutter = Cutter(Graph(model), {"x": normal(4, 8)}, [], Reference(runner))
        split = Splitter(cutter).split(["A", "S"])
    assert split.nodes == expected and split.parts[-1].is_on_target


def classifier():
    """As scikit-learn's exporter writes it: a label as text, and a map of the scores."""
    model = parse(
        """(float[3, 8] x) => (string[3] label) { h = MatMul(x, w) p = Softmax(h)
        best = ArgMax <axis = 1, keepdims = 0> (h) label = Gather(classes, best)
        scores = ai.onnx.ml.ZipMap <classlabels_strings = ["cat", "dog"]> (p) }""",
        w=normal(8, 2) / 4,
        classes=np.array(["cat", "dog"], object),
    )
    model.opset_import.add(domain="ai.onnx.ml", version=1)
    score = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    by_class = onnx.helper.make_map_type_proto(onnx.TensorProto.STRING, score)
    model.graph.output.add(name="scores", type=onnx.helper.make_sequence_type_proto(by_class))
    return model


def test_outputs_that_are_text_or_no_tensors_come_out_of_the_script(tmp_path):
    target = targets.Compiled(AtEach(is_op("ZipMap", "Gather"), targets.refuse))
    fallback = tb.bisect(classifier(), normal(3, 8), target=target, **QUICK).fallback
    inputs, folder = {"x": normal(3, 8, seed=1)}, fallback.save(tmp_path / "parts")
    expected, saved = (
        targets.healthy(classifier(), inputs, None),
        run_script(folder, inputs, tmp_path),
    )
    assert list(saved["label"]) == list(fallback.run(inputs)["label"]) == list(expected["label"])
    assert json.loads(saved["scores"].item()) == expected["scores"]
    assert runpy.run_path(str(folder / "run.py"))["Model"]()(inputs)["scores"] == expected["scores"]


def test_an_error_that_only_a_map_would_show_is_not_left_on_the_target():
    target = AtEach(is_op("ZipMap", "Gather"), targets.refuse, base=Planted("P"))
    report = tb.bisect(classifier(), normal(3, 8), target=targets.Compiled(target), **QUICK)
    assert "P" in names(report.fallback)[-1][1] and not report.fallback.parts[-1].is_on_target
