"""The saved folder."""

import getpass
import json
import os
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import ml_dtypes
import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import SAVED, bisect_case, chain, locate, normal, parse, text
from tests.targets import Planted
from trt_bisect.graph import labels
from trt_bisect.report.commands import Tolerance
from trt_bisect.report.scripts import reproduce

HOSTILE = '$(touch hacked)`touch hacked`" ``` <b>:0/../x'
PROFILE = {HOSTILE: ((1, 8), (2, 8), (4, 8))}
# Hides the library, as on a machine that has only TensorRT.
WITHOUT_US = """import runpy, sys
sys.modules.update(trt_bisect=None, onnx=None)
runpy.run_path(sys.argv.pop(1), run_name="__main__")
"""


def chatty(model, inputs, profile):
    print(f"loading {Path.home()}/secret_project/lib.so for {getpass.getuser()} in {Path.cwd()}/a")
    print("at /_src/optimizer/codeGenerator.cpp:2012")
    return Planted(HOSTILE)(model, inputs, profile)


@pytest.fixture(scope="module")
def report():
    model = chain(1, "n, 8")
    node = model.graph.node[0]
    node.name = node.input[0] = model.graph.input[0].name = HOSTILE
    node.doc_string = f"{Path.home()}/secret_project/train.py(12): forward"
    return locate(model, normal(3, 8), profile=PROFILE, target=chatty)


@pytest.fixture(scope="module")
def folder(report, tmp_path_factory):
    return report.reproducer.save(tmp_path_factory.mktemp("saved") / "a/b")


def shell(script, *arguments, path=None, by="sh"):
    folders = [path or Path(sys.executable).parent, os.environ["PATH"]]
    env = os.environ | {"PATH": os.pathsep.join(map(str, folders))}
    return subprocess.run([by, script, *arguments], env=env, capture_output=True, text=True)


def run_with(folder, tool, path=None):
    return shell(folder / "run_with.py", tool, path=path, by=sys.executable)


def markdown_as_html(folder):
    markdown = pytest.importorskip("markdown_it").MarkdownIt()
    return markdown.render((folder / "bug_report.md").read_text())


def replay(folder):
    command = [sys.executable, "-c", WITHOUT_US, folder / "reproduce.py"]
    return subprocess.run(command, capture_output=True, text=True)


def test_it_loads_whole(folder, tmp_path):
    loaded = tb.Reproducer.load(folder)
    onnx.checker.check_model(loaded.model, full_check=True)
    assert loaded.profile == PROFILE
    np.testing.assert_array_equal(loaded.expected["t0"], -normal(3, 8))
    np.testing.assert_allclose(loaded.actual["t0"], 0.75 - normal(3, 8), rtol=1e-6)
    copy = loaded.save(tmp_path)
    for file in folder.iterdir():
        assert file.suffix == ".npz" or file.read_bytes() == (copy / file.name).read_bytes(), file


def test_a_rerun_says_what_became_of_the_saved_fault(report, folder):
    same = tb.rerun(folder, target=chatty)
    assert same.culprit == report.culprit and "minimal" not in text(same)
    assert "Next: The saved fault is still there." in text(same)
    gone = tb.rerun(folder, target=targets.healthy)
    assert gone.verdict == "match" and "The saved fault is gone" in text(gone)
    other = tb.rerun(folder, target=targets.Planted(report.culprit.name, effect=targets.refuse))
    assert other.verdict == "fails" and "not the fault that was saved" in text(other)


def test_a_stopped_search_asks_for_no_bug_report_and_its_fault_is_known_again(tmp_path):
    stopped = tb.bisect(chain(), target=targets.Planted("T1"), max_builds=4)
    assert stopped.culprit is None and "Next: Run the search again" in text(stopped)
    again = tb.rerun(stopped.reproducer.save(tmp_path), target=targets.Planted("T1"))
    assert again.culprit.name == "T1" and "The saved fault is still there" in text(again)


def places_in(data):
    for key, each in data.items() if isinstance(data, dict) else enumerate(data):
        yield data, key
        yield from places_in(each) if isinstance(each, dict | list) else ()


def test_a_value_of_the_wrong_kind_is_refused_on_loading(folder, tmp_path):
    copy = tb.Reproducer.load(folder).save(tmp_path / "copy")
    manifest = json.loads((copy / "reproducer.json").read_text())
    for holder, key in places_in(manifest):
        right = holder[key]
        for holder[key] in ([[1.5]], {"a": [None]}, 7 if isinstance(right, str) else "7"):
            (copy / "reproducer.json").write_text(json.dumps(manifest))
            with pytest.raises(tb.BisectError, match="damaged"):
                tb.Reproducer.load(copy)
        holder[key] = right
    stranger = {"nobody": {"min": [1], "opt": [1], "max": [1]}}
    edits = {"active_profile": 3, "extents": {}, "profiles": [stranger], "timeout": np.nan}
    for key, value in edits.items():
        (copy / "reproducer.json").write_text(json.dumps(manifest | {key: value}))
        with pytest.raises(tb.BisectError, match=f"'{key}' is missing or of the wrong kind"):
            tb.rerun(copy)


@pytest.mark.parametrize(("fp16", "status"), [(False, 0), (True, 3)])
def test_the_script_cannot_clear_a_fault_without_its_flag(rtx, tmp_path, fp16, status):
    target = targets.Compiled(targets.Planted("T0", effect=targets.refuse))
    saved = tb.bisect(chain(1), target=target).reproducer.save(tmp_path)
    manifest = json.loads((saved / "reproducer.json").read_text())
    manifest["settings"]["fp16"] = fp16
    (saved / "reproducer.json").write_text(json.dumps(manifest))
    assert replay(saved).returncode == status


def test_the_saved_model_has_the_opsets_of_the_one_that_failed(tmp_path):
    model = chain(1)
    model.opset_import.add(domain="ai.onnx.ml", version=3)
    found = tb.bisect(model, target=targets.Planted("T0")).reproducer
    saved = onnx.load(found.save(tmp_path) / "model.onnx")
    assert list(saved.opset_import) == list(found.model.opset_import) == list(model.opset_import)


def test_a_functions_bug_report_claims_nothing_of_tensorrt(folder):
    words = (folder / "bug_report.md").read_text()
    assert "**TensorRT Version**: _to be filled in_" in words
    assert "The fault was found with the function chatty" in words


def test_no_file_holds_a_local_path_or_the_user_name(folder):
    for file in folder.iterdir():
        for secret in ("secret_project", str(Path.cwd()), f"for {getpass.getuser()}"):
            assert secret.encode() not in file.read_bytes(), file
    assert "lib.so for USER" in (folder / "target.log").read_text()
    assert "/_src/optimizer/codeGenerator.cpp" in (folder / "target.log").read_text()


def test_names_stay_text(folder, tmp_path):
    """Stand-ins for the two tools print what the shell hands them."""
    for tool in ("polygraphy", "trtexec"):
        (tmp_path / tool).write_text('#!/bin/sh\nprintf "%s\\0" "$@"\n')
        (tmp_path / tool).chmod(0o755)
    assert f"{HOSTILE}:[4,8]" in shell(folder / "polygraphy.sh", path=tmp_path).stdout.split("\0")
    given = shell(folder / "trtexec.sh", path=tmp_path).stdout.split("\0")
    assert {f"--shapes={HOSTILE}:3x8", f"--loadInputs={HOSTILE}:input_0.bin"} <= set(given)
    assert run_with(folder, "trtexec", path=tmp_path).stdout.split("\0") == given
    assert (folder / "input_0.bin").read_bytes() == normal(3, 8).tobytes()
    assert not (folder / "hacked").exists()
    page = markdown_as_html(folder)
    assert "<b>" not in page
    assert page.count("<h2>") == 4


@pytest.mark.parametrize("name", ["x\n```\n<b>\nimport os", "--trt-config-script=x'"])
def test_a_name_that_a_tool_would_misread_is_not_passed_to_it(report, tmp_path, name):
    model = labels.renamed(report.reproducer.model, {HOSTILE: name})
    record = replace(report.reproducer._record, extents={name: (3, 8)}, summary=name)
    changes = {"inputs": {name: normal(3, 8)}, "profile": {name: PROFILE[HOSTILE]}}
    folder = replace(report.reproducer, model=model, _record=record, **changes).save(tmp_path)
    for done in (shell(folder / "polygraphy.sh"), run_with(folder, "polygraphy")):
        assert (done.returncode, done.stdout, "Use reproduce.py" in done.stderr) == (3, "", True)
    assert "<b>" not in markdown_as_html(folder)


def test_polygraphy_reads_the_files_and_the_tolerance(folder, tmp_path):
    """With ONNX Runtime in TensorRT's place, the right model passes and a wrong one fails."""
    pytest.importorskip("polygraphy")
    loaded = tb.Reproducer.load(folder)
    copy = loaded.save(tmp_path / "copy")
    script = copy / "polygraphy.sh"
    script.write_text(script.read_text().replace("--trt ", "--onnxrt "))
    assert "PASSED" in (done := shell(script)).stdout, done.stderr
    assert done.returncode == 0
    targets.corrupt(loaded.model, HOSTILE, shift=1e-3)
    onnx.save(loaded.model, copy / "model.onnx")
    assert shell(script).returncode == 1


def test_a_real_failure_replays_by_script_and_by_polygraphy(rtx, tmp_path):
    target = tb.TensorRT(
        tf32=False, workspace=512, optimization_level=2, tactic_sources=["-JIT_CONVOLUTIONS"]
    )
    report = bisect_case("resize_antialias", target=target, workaround=False)
    folder = report.reproducer.save(tmp_path / "r")
    assert "[V]" in (folder / "target.log").read_text()
    assert (replay(folder).returncode, shell(folder / "polygraphy.sh").returncode) == (1, 1)
    trtexec = (folder / "trtexec.sh").read_text()
    for flag in ("--noTF32", "workspace:512", "OptimizationLevel=2", "-JIT_CONVOLUTIONS"):
        assert flag in trtexec
    assert rtx.split(" (")[0] in (folder / "bug_report.md").read_text().splitlines()[0]

    mended = report.reproducer.model
    next(a for a in mended.graph.node[0].attribute if a.name == "antialias").i = 0
    onnx.save(mended, folder / "model.onnx")
    done = replay(folder)  # With a GPU it goes on to the values, which that edit may change.
    assert "parse step fails" not in done.stdout
    assert done.returncode == 0 or "no GPU" not in rtx


@pytest.mark.parametrize(
    ("actual", "is_wrong"),
    [
        ([1.05, np.nan, np.inf], False),
        ([1.2, np.nan, np.inf], True),
        ([1, 0, np.inf], True),
        ([1], True),
    ],
)
def test_the_script_judges_as_the_library_does(actual, is_wrong):
    found = reproduce.mismatch(np.array([1, np.nan, np.inf]), np.array(actual), np.full(3, 0.1))
    assert (found is not None) == is_wrong


@pytest.mark.parametrize("seed", range(10))
def test_the_tolerance_for_polygraphy_passes_all_rounding(seed):
    expected = normal(200, seed=seed) * 10.0 ** np.random.default_rng(seed).integers(-3, 3, 200)
    allowance = np.abs(expected) * 10.0 ** -(seed % 3 + 2) + 1e-6
    found = Tolerance({"y": expected}, {"y": expected + 30 * allowance}, {"y": allowance})
    assert (allowance <= np.maximum(found.atol, found.rtol * np.abs(expected))).all()
    assert found.caveats == []


def test_saving_never_overwrites(report, tmp_path):
    report.reproducer.save(tmp_path)
    before = {path: path.read_bytes() for path in tmp_path.iterdir()}
    for place in (tmp_path, tmp_path / "model.onnx"):
        with pytest.raises(tb.BisectError, match="will not be overwritten"):
            report.reproducer.save(place)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_full_disk_leaves_nothing_behind(report, tmp_path, monkeypatch):
    def full(*_):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr("trt_bisect.report.reproducer.write_json", full)
    for place in (tmp_path, tmp_path / "new"):
        with pytest.raises(tb.BisectError, match="No space left"):
            report.reproducer.save(place)
        assert list(tmp_path.iterdir()) == []


def test_awkward_names_and_types_survive(report, tmp_path):
    model = parse(
        '(bfloat16[2] file, float "a/b:0", string s) => (bfloat16[2] y) { y = Neg(file) }'
    )
    inputs = {"file": np.array([1, 2.5], ml_dtypes.bfloat16), "a/b:0": np.array(3, np.float32)}
    inputs["s"] = np.array("text", object)
    replace(report.reproducer, model=model, inputs=inputs, profile=None).save(tmp_path / "r")
    loaded = tb.Reproducer.load(tmp_path / "r")
    for name, array in inputs.items():
        np.testing.assert_array_equal(loaded.inputs[name], array, strict=True)


def test_a_folder_never_loads_code(folder, tmp_path):
    copy = tb.Reproducer.load(folder).save(tmp_path / "copy")
    manifest = json.loads((copy / "reproducer.json").read_text())
    manifest["settings"]["plugins"] = ["libplugin.so"]
    (copy / "reproducer.json").write_text(json.dumps(manifest))
    with pytest.raises(tb.BisectError, match="Give the target yourself"):
        tb.rerun(copy)


def test_format_version_1_opens(tmp_path):
    loaded = tb.Reproducer.load(SAVED / "v1")
    assert [node.name for node in loaded.model.graph.node] == ["branch", "resize"]
    assert loaded.profile == {"x": ((1, 1, 1, 1), (1, 1, 1, 2), (1, 1, 1, 2))}
    assert loaded.inputs["x"].shape == (1, 1, 1, 1)
    assert loaded.expected["resize_out"].shape == loaded.allowance["resize_out"].shape
    assert "insert_point" in loaded.log
    assert "insert_point" in (loaded.save(tmp_path) / "bug_report.md").read_text()
