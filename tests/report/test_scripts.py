"""The saved scripts are made of the library's own code, and build the engine that it builds."""

import ast
import json
import subprocess
import sys
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import chain, locate, normal, parse
from tests.search.workarounds.test_fallback import run_script
from tests.search.workarounds.test_workaround import QUICK
from trt_bisect.report.record import DEFAULT_SETTINGS
from trt_bisect.report.scripts import script
from trt_bisect.report.settings import only_for
from trt_bisect.trials.runner import Runner

# As a plugin, it takes the place of the last call to TensorRT, on either side. It writes down how
# the builder is set up, and fails, so that there is a reproducer.
SPY = """
import json, sys
from pathlib import Path

OF_A_TENSOR = "dtype", "allowed_formats", "dynamic_range"

def read(owner, *names):
    return {name: str(getattr(owner, name, None)) for name in names}

def describe(layer):
    slots = range(layer.num_outputs)
    typed = filter(getattr(layer, "output_type_is_set", lambda _: False), slots)
    return {
        **read(layer, "name", "type"),
        "precision": str(layer.precision) if getattr(layer, "precision_is_set", 0) else None,
        "types": [str(layer.get_output_type(n)) for n in typed],
        "outputs": [read(layer.get_output(n), *OF_A_TENSOR) for n in slots],
    }

def spy(builder, network, config):
    trt = sys.modules.get("tensorrt") or sys.modules["tensorrt_rtx"]
    facts = {
        **read(config, "flags", "builder_optimization_level", "num_optimization_profiles"),
        "network": str(getattr(network, "flags", None)),
        "workspace": config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE),
        "sources": config.get_tactic_sources(),
        "selects": getattr(config, "algorithm_selector", None) is not None,
        "input": read(network.get_input(0), *OF_A_TENSOR),
        "layers": [describe(layer) for layer in network],
    }
    with Path(LOG).open("a") as file:
        print(json.dumps(facts), file=file)

(sys.modules.get("trt_bisect.portable.releases") or sys.modules["__main__"]).build_plan = spy
"""
# The parser makes several layers of a Gemm.
MODEL = parse(
    "(float[n, 8] x) => (float[n, 8] y) { a = Abs(x) g = Gemm<alpha=2.0>(a, w, b) y = Sin(g) }",
    opset=13,
    w=normal(8, 8),
    b=normal(8),
)


def set_up_by_both(folder, **options):
    """Give the set-up of the library's build, which the script's must equal."""
    (spy := folder / "spy.py").write_text(f"LOG = {str(folder / 'log')!r}\n{SPY}")
    target, profile = tb.TensorRT(plugins=[spy], **options), {"n": (1, 2, 4)}
    saved = tb.probe(MODEL, normal(2, 8), profile=profile, target=target).reproducer
    command = [sys.executable, saved.save(folder / "r") / "reproduce.py", spy]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "FAULT: the build step fails" in done.stdout, done
    *_, library, by_script = map(json.loads, (folder / "log").read_text().splitlines())
    assert by_script == library
    return library


def test_both_set_the_flags_alike(rtx, tmp_path):
    options = {"tf32": False, "strict_nans": True, "strongly_typed": True, "tactic_sources": []}
    found = set_up_by_both(tmp_path, workspace=64, optimization_level=1, **options)
    assert (found["workspace"], found["builder_optimization_level"]) == (2**26, "1")
    assert (found["sources"], found["num_optimization_profiles"]) == (0, "1")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"precision_constraints": "prefer", "layer_precisions": {"*": "fp16"}},
        {"int8": True, "input_formats": "fp16:chw", "refused_tactics": ["0x1"], "sparsity": True},
    ],
)
def test_both_keep_every_layer_of_a_node_in_fp32(tensorrt, tmp_path, options):
    if not tensorrt.startswith(("TensorRT 8", "TensorRT 10")):
        pytest.skip(f"needs layer precision: {tensorrt}")
    found = set_up_by_both(
        tmp_path, fp16=True, fp32_nodes=["G"], tactic_sources=["-CUDNN"], **options
    )
    wide = [each["name"] for each in found["layers"] if each["precision"] == "DataType.FLOAT"]
    assert "G" in wide and len(wide) > 1 and not {"A", "Y"} & set(wide)


@pytest.mark.gpu
def test_the_parts_run_on_tensorrt_also_outside_their_profile(tensorrt, tmp_path):
    model, refusing = chain(4, "n, 8"), targets.AtEach(targets.is_op("Asinh"), targets.refuse)
    found = tb.bisect(model, normal(2, 8), profile={"n": (1, 2, 4)}, target=refusing, **QUICK)
    options = {"tactic_sources": ["-CUDNN"]} if tensorrt.startswith("TensorRT 8") else {}
    with Runner(tb.TensorRT(**options)) as runner:
        folder = replace(found.fallback, _settings=runner.capabilities.settings).save(
            tmp_path / "p"
        )
    inputs = {"x": normal(9, 8)}
    expected = targets.healthy(model, inputs, {"x": [(9, 8)] * 3})
    actual = run_script(folder, inputs, tmp_path)
    assert isinstance(actual, dict), actual
    np.testing.assert_allclose(actual["t3"], expected["t3"], rtol=1e-4)


@pytest.mark.gpu
def test_the_script_clears_a_fault_that_tensorrt_lacks(rtx, tmp_path):
    graph = """(bfloat16[n, 8] x, float s) => (bfloat16[n, 8] y)
        { w = Cast<to=1>(x) m = Mul(w, s) y = Cast<to=16>(m) }"""
    inputs = {"x": np.ones((2, 8), "f4"), "s": np.float32(2)}
    saved = locate(chain(1), target=targets.Planted("T0")).reproducer
    arrays = {"expected": {"y": 2 * inputs["x"]}, "allowance": {"y": 0 * inputs["x"]}, "actual": {}}
    folder = replace(saved, model=parse(graph), inputs=inputs, **arrays).save(tmp_path)
    done = subprocess.run([sys.executable, folder / "reproduce.py"], capture_output=True, text=True)
    assert (done.returncode, "1 of 1 outputs" in done.stdout) == (0, True), done


def test_a_script_is_told_the_tensors_of_the_nodes_to_keep_wide(tmp_path):
    saved = locate(chain(), target=targets.fused("T1", "T2")).reproducer
    settings = {**DEFAULT_SETTINGS, "fp16": True, "fp32_nodes": ["T2"]}
    replace(saved, _record=replace(saved._record, settings=settings)).save(tmp_path)
    manifest = json.loads((tmp_path / "reproducer.json").read_text())
    assert manifest["fp32_tensors"] == {"written": ["t2"], "operands": ["t1"]}


def test_a_node_inside_a_body_keeps_its_precision():
    model = parse(
        """(bool c, float[2] x) => (float[2] y) { y = If(c) <
        then_branch = a () => (float[2] t) { t = Neg(x) },
        else_branch = b () => (float[2] e) { e = Abs(x) }> }"""
    )
    model.graph.node[0].attribute[0].g.node[0].name = "inner"
    settings = only_for(model, {**DEFAULT_SETTINGS, "fp32_nodes": ["inner", "gone"]})
    assert settings["fp32_nodes"] == ["inner"]


EXPANDING = parse("(float[1] x, int64[1] n) => (float[?] y) { y = Expand(x, n) }")
EXPANDED = {"x": normal(1), "n": np.array([4])}


def test_a_value_that_no_profile_can_hold_is_no_failure(rtx):
    with Runner(tb.TensorRT()) as runner, pytest.raises(tb.BisectError, match="'n' set a shape"):
        runner.run(EXPANDING, [EXPANDED], [{"n": ((1,), (4,), (2**70,))}])


@pytest.mark.parametrize(("release", "refuses"), [("10.8.0.43", True), ("10.13.3.9", False)])
def test_a_trtexec_that_would_narrow_a_shape_tensor_is_not_run(release, refuses, tmp_path):
    profile = {"n": ((1,), (4,), (8,))}
    saved = locate(EXPANDING, EXPANDED, profile=profile, target=targets.Planted("Y")).reproducer
    record = replace(saved._record, environment={"tensorrt": f"TensorRT {release}"})
    command = (replace(saved, _record=record).save(tmp_path) / "trtexec.sh").read_text()
    assert ("exit 3" in command, "--shapes=n:4" in command) == (refuses, not refuses)


@pytest.mark.parametrize("name", ["reproduce", "run_parts"])
def test_a_script_defines_each_name_that_it_uses_once(name, tmp_path):
    """Much of it runs only on a GPU, so a linter has to look."""
    pytest.importorskip("ruff")
    (file := tmp_path / "script.py").write_bytes(script(name))
    command = [
        sys.executable,
        "-m",
        "ruff",
        "check",
        "--isolated",
        "--no-cache",
        "--select=F",
        file,
    ]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout
    body = ast.parse(script(name)).body
    names = Counter(getattr(x, "name", None) or ast.unparse(x).partition(" =")[0] for x in body)
    assert [each for each, count in names.items() if count > 1] == []
    assert "Calibrator" not in file.read_text()  # What it does not use is left out.
