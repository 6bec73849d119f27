"""Python plugins live in the process that registers them. Saved engines may hold code."""

import subprocess
import sys

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests.models import ROOT, chain, locate, parse, text
from trt_bisect.portable import messages

MODEL = parse("(float[2, 8] x) => (float[2, 8] y) { a = Neg(x) y = local.Swirl(a) }")
PLUGIN = """
import tensorrt_rtx as trt

class Creator(trt.IPluginCreatorV3One):
    def __init__(self):
        trt.IPluginCreatorV3One.__init__(self)
        self.name, self.plugin_namespace, self.plugin_version = "Swirl", "", "1"
        self.field_names = trt.PluginFieldCollection([])

    def create_plugin(self, name, fields, phase):
        print("Swirl was asked for", flush=True)

creator = Creator()
trt.get_plugin_registry().register_creator(creator, "")
"""


def test_a_plugin_that_only_this_process_has_is_refused_with_the_remedy(rtx, tmp_path):
    onnx.save(MODEL, tmp_path / "model.onnx")
    script = f"{PLUGIN}\nimport sys, trt_bisect as tb\ntb.bisect(sys.argv[1])"
    command = [sys.executable, "-c", script, tmp_path / "model.onnx"]
    error = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stderr
    assert "BisectError: The plugins ['Swirl'] are registered only in this process" in error


@pytest.mark.parametrize("as_function", [False, True])
def test_a_file_or_a_function_registers_it_in_the_worker(rtx, tmp_path, as_function):
    (file := tmp_path / "swirl.py").write_text(PLUGIN)

    def register():
        exec(PLUGIN, scope := {})
        return scope

    target = tb.TensorRT(plugins=register if as_function else [file])
    assert "Swirl was asked for" in locate(MODEL, target=target, max_builds=1).log


def test_a_python_plugin_is_cached_only_on_request(rtx, tmp_path, own_cache):
    """What the file imports may have changed."""
    (file := tmp_path / "swirl.py").write_text(PLUGIN)
    target = tb.TensorRT(plugins=[file])
    assert locate(chain(1), target=target).builds and list(own_cache.iterdir()) == []
    counts = [locate(chain(1), target=target, cache=tmp_path).builds for _ in range(2)]
    assert counts[0] > counts[1] == 0


def test_a_plugin_file_that_raises(rtx, tmp_path):
    with pytest.raises(tb.BisectError, match=r"plugin gone\.py raised FileNotFoundError"):
        tb.bisect(MODEL, target=tb.TensorRT(plugins=[tmp_path / "gone.py"]))


def test_strict_nans_is_set_and_saved(rtx, tmp_path):
    def print_flag(builder, network, config):
        import tensorrt_rtx

        print("strict:", config.get_flag(tensorrt_rtx.BuilderFlag.STRICT_NANS), flush=True)

    target = tb.TensorRT(strict_nans=True, configure=print_flag)
    assert "strict: True" in tb.bisect(chain(1), target=target).log
    folder = locate(MODEL, target=tb.TensorRT(strict_nans=True)).reproducer.save(tmp_path / "r")
    assert "strict_nans=True" in text(tb.rerun(folder))


def test_host_code_is_the_users_own_choice():
    refusal = (
        "Cannot deserialize engine with lean runtime since getEngineHostCodeAllowed() is false"
    )
    remedy = messages.remedy_for_loading([messages.Message(True, refusal)])
    assert "runs code from the file" in remedy and "engine_host_code_allowed=True" in remedy
    assert "host_code" not in messages.remedy_for_loading(
        [messages.Message(True, "Wrong version tag")]
    )
    with pytest.raises(tb.BisectError, match="Give engine too"):
        tb.TensorRT(engine_host_code_allowed=True)


def test_a_parser_flag_reaches_the_parser_and_the_saved_scripts(rtx, tmp_path):
    """With this flag, the parser asks a plugin for a standard op, and this one gives nothing."""
    (file := tmp_path / "abs.py").write_text(PLUGIN.replace("Swirl", "Abs"))
    model = parse("(float[2, 8] x) => (float[2, 8] y) { a = Neg(x) y = Abs(a) }")
    assert locate(model, target=tb.TensorRT(plugins=[file])).verdict != "fails"
    flags = ["enable_plugin_override", "-NATIVE_INSTANCENORM"]
    report = locate(model, target=tb.TensorRT(plugins=[file], parser_flags=flags))
    assert (report.verdict, report.culprit.name) == ("fails", "Y")
    folder = report.reproducer.save(tmp_path / "r")
    done = subprocess.run([sys.executable, folder / "reproduce.py", file], capture_output=True)
    assert b"Abs was asked for" in done.stdout and done.returncode not in (0, 3)
    trtexec, polygraphy = ((folder / f"{x}.sh").read_text() for x in ("trtexec", "polygraphy"))
    assert "--enablePluginOverride" in trtexec and "--pluginInstanceNorm" in trtexec
    assert "--onnx-flags ENABLE_PLUGIN_OVERRIDE" in polygraphy
    assert "--plugin-instancenorm" in polygraphy
    found = locate(MODEL, target=tb.TensorRT(parser_flags=flags)).reproducer.save(tmp_path / "s")
    assert "('ENABLE_PLUGIN_OVERRIDE', '-NATIVE_INSTANCENORM')" in text(tb.rerun(found))


def test_a_plugin_that_needs_a_driver_says_so(rtx, tmp_path):
    if "no GPU" not in rtx:
        pytest.skip("needs a machine with no GPU")
    graph = "(float[1, 1, 8, 8] x) => (float[1, 1, 1, 1] y) { y = RoiAlign(x, boxes, at) }"
    model = parse(graph, boxes=np.float32([[1, 1, 5, 5]]), at=np.int64([0]))
    report = locate(model)
    assert "may well build" in text(report) and "This is a limit" not in text(report)
    saved = report.reproducer.save(tmp_path / "r")
    assert any("Missing driver" in each.read_text() for each in saved.glob("*.md"))
    assert "may well build" not in text(locate(MODEL))
