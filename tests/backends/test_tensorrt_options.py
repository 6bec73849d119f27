"""Options reach the real builder, or are refused by name. None of this needs a GPU."""

import json
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest

import trt_bisect as tb
from tests.conftest import tensorrt_found
from tests.models import chain, locate, normal, parse, text
from tests.targets import Planted
from trt_bisect.backends.trt_settings import workspace_bytes


def test_a_model_that_only_builds_is_unchecked(rtx):
    if tensorrt_found()[1]:
        pytest.skip("needs a machine with no usable GPU")
    report = tb.bisect(chain())
    assert (report.verdict, report.builds, report.reproducer) == ("unchecked", 1, None)
    assert "no values were compared" in text(report)


def test_options_reach_the_builder(rtx, tmp_path):
    def record(builder, network, config):
        import tensorrt_rtx as trt

        seen = {
            "tf32": config.get_flag(trt.BuilderFlag.TF32),
            "workspace": config.get_memory_pool_limit(trt.MemoryPoolType.WORKSPACE),
            "level": config.builder_optimization_level,
            "tactics": config.get_tactic_sources() == 1 << int(trt.TacticSource.JIT_CONVOLUTIONS),
            "profiles": config.num_optimization_profiles,
        }
        (tmp_path / "seen").write_text(json.dumps(seen))

    target = tb.TensorRT(
        tf32=False,
        workspace="1G",
        optimization_level=2,
        tactic_sources=["jit_convolutions"],
        configure=record,
    )
    profiles = [{"x": ((n, 8), (n, 8), (2 * n, 8))} for n in (1, 3)]
    tb.bisect(chain(2, "n, 8"), profile=profiles, target=target)
    expected = {"tf32": False, "workspace": 2**30, "level": 2, "tactics": True, "profiles": 2}
    assert json.loads((tmp_path / "seen").read_text()) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"fp16": True}, "FP16 flag. Convert the model"),
        ({"bf16": True}, "BF16 flag. Convert the model"),
        ({"int8": True}, "INT8 flag. Quantise"),
        ({"strongly_typed": False}, "weak typing"),
        ({"tactic_sources": ["NOPE"]}, "Choose from"),
        ({"parser_flags": ["-NOPE"]}, "parser flag 'NOPE'. Choose from .*NATIVE_INSTANCENORM"),
        ({"dla_core": 0}, "no DLA core 0"),
        ({"plugins": ["no_such_plugin.so"]}, "Cannot load the plugin library"),
        ({"configure": lambda builder, network, config: config.nope}, "configure hook raised"),
    ],
)
def test_an_option_is_never_dropped(rtx, options, message):
    with pytest.raises(tb.BisectError, match=message):
        tb.bisect(chain(), target=tb.TensorRT(**options))


@pytest.mark.parametrize(
    "options",
    [
        {"workspace": "lots"},
        {"optimization_level": 9},
        {"device": -1},
        {"parser_flags": {"NATIVE_INSTANCENORM": False}},
        {"parser_flags": [1]},
        {"fp16": True, "strongly_typed": True},
    ],
)
def test_bad_options_fail_at_once(options):
    with pytest.raises(tb.BisectError):
        tb.TensorRT(**options)


def test_workspace_units():
    assert [workspace_bytes(x) for x in (4096, "20G", "1.5GiB", "64k", "100B")] == [
        2**32,
        20 * 2**30,
        3 * 2**29,
        2**16,
        100,
    ]


@pytest.mark.parametrize("is_legacy", [False, True])
def test_trtexec_10_gets_a_shape_tensor_by_value(tmp_path, is_legacy):
    model = parse("(float[n] x, int64[2] to) => (float[a, b] y) { y = Reshape(x, to) }")
    inputs = {"x": normal(6), "to": np.array([2, 3])}
    profile = {"x": ((4,), (6,), (8,)), "to": ((2, 2), (2, 3), (2, 4))}
    found = locate(model, inputs, profile=profile, target=Planted("Y")).reproducer
    settings = {**found._record.settings, "narrows_int64": is_legacy}
    folder = replace(found, _record=replace(found._record, settings=settings)).save(tmp_path)
    flags = dict(x.split("=") for x in (folder / "trtexec.sh").read_text().split() if "=" in x)
    assert "to:2x3" in flags["--shapes"]
    assert "x:input_" in flags["--loadInputs"]
    assert ("to:input_" in flags["--loadInputs"]) == is_legacy


def test_import_loads_no_runtime():
    runtimes = {"tensorrt", "tensorrt_rtx", "cuda", "onnxruntime"}
    code = f"import sys, trt_bisect; print({runtimes} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"


def test_onnxruntime_as_the_target():
    model = chain()
    model.ir_version = 99
    assert tb.bisect(model, target=tb.OnnxRuntime(optimize=True)).verdict == "match"


def test_cuda_provider_never_falls_back():
    import onnxruntime

    if "CUDAExecutionProvider" in onnxruntime.get_available_providers():
        pytest.skip("needs an ONNX Runtime without CUDA")
    with pytest.raises(tb.BisectError, match="no CUDA provider"):
        tb.bisect(chain(), target=tb.OnnxRuntime(), reference=tb.OnnxRuntime("cuda"))


def test_a_workspace_that_was_meant_as_bytes_gets_a_warning(caplog):
    tb.TensorRT(workspace=4096)
    assert not caplog.text
    tb.TensorRT(workspace=1 << 30)
    assert "A bare number is MiB" in caplog.text


def test_a_missing_engine_is_named_before_a_missing_gpu():
    with pytest.raises(tb.BisectError, match="Cannot read the engine absent"):
        tb.bisect(chain(1), target=tb.TensorRT(engine="absent"))
