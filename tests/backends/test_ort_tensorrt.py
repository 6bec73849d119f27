"""What can be tested of ONNX Runtime's TensorRT provider without one."""

from importlib.util import find_spec
from pathlib import Path

import onnxruntime
import pytest

import trt_bisect as tb
from tests.models import chain, normal
from trt_bisect.backends import ort_tensorrt
from trt_bisect.backends.base import Job
from trt_bisect.cli import main

SHAPES = {
    "trt_profile_min_shapes": "x:1x8,x:5x8",
    "trt_profile_opt_shapes": "x:2x8,x:6x8",
    "trt_profile_max_shapes": "x:4x8,x:9x8",
}
PROFILES = [{"x": ((1, 8), (2, 8), (4, 8))}, {"x": ((5, 8), (6, 8), (9, 8))}]


def test_a_provider_that_is_not_there_is_an_error(tmp_path, capfd):
    if ort_tensorrt.PROVIDER in onnxruntime.get_available_providers():
        pytest.skip("needs an ONNX Runtime that lacks the provider")
    with pytest.raises(tb.BisectError, match="no TensorRT provider"):
        tb.bisect(chain(1), target=tb.OnnxRuntime("tensorrt", options={"trt_fp16_enable": True}))
    (model := tmp_path / "m.onnx").write_bytes(chain(1).SerializeToString())
    assert main([str(model), "--provider", "tensorrt", "--provider-option", "a=1"]) == 2
    assert "no TensorRT provider" in capfd.readouterr().err


@pytest.mark.filterwarnings("ignore:Specified provider")
def test_a_session_that_quietly_lacks_it_is_an_error():
    if ort_tensorrt.PROVIDER in onnxruntime.get_available_providers():
        pytest.skip("needs an ONNX Runtime that lacks the provider")
    with pytest.raises(tb.BisectError, match="did not load"):
        tb.OnnxRuntime("tensorrt")._build(Job(chain(1).SerializeToString(), [], []), print)


def test_nodes_on_other_providers_are_named(tmp_path):
    job = Job(chain(2).SerializeToString(), [], [])
    session = tb.OnnxRuntime()._session(job, trace=str(tmp_path / "trace"))
    session.run(None, {"x": normal(2, 8)})
    assert list(ort_tensorrt.given_to_others(Path(session.end_profiling()))) == [
        "TensorRT ran none of the model. ONNX Runtime gave 'T0' (Neg), 'T1' (Softplus) to "
        "CPUExecutionProvider."
    ]


def test_profiles_are_read_and_a_subgraph_gets_its_own():
    given = {**SHAPES, "trt_fp16_enable": True, "trt_engine_cache_enable": True}
    assert tb.OnnxRuntime("tensorrt", options=given)._profiles() == PROFILES
    assert ort_tensorrt.provider_options(given, PROFILES) == {**SHAPES, "trt_fp16_enable": True}
    unwritable = [{"onnx::Add_1": PROFILES[0]["x"]}]
    assert ort_tensorrt.provider_options(given, unwritable) == {"trt_fp16_enable": True}
    with pytest.raises(tb.BisectError, match="Give all of"):
        ort_tensorrt.profiles_in({"trt_profile_min_shapes": "x:1x8"})


def test_its_flags_set_the_rounding_that_is_allowed():
    flags = ({}, {"trt_fp16_enable": "False"}, {"trt_fp16_enable": "True"}, {"trt_bf16_enable": 1})
    assert list(map(ort_tensorrt.arithmetic, flags)) == ["tf32", "tf32", "fp16", "bf16"]
    assert (tb.OnnxRuntime("tensorrt").optimize, tb.OnnxRuntime().optimize) == (True, False)


def test_the_rtx_provider_has_its_own_names_for_options():
    shapes = {key.replace("trt_", "nv_"): x.partition(",")[0] for key, x in SHAPES.items()}
    given, name = {**shapes, "nv_runtime_cache_path": "mine"}, ort_tensorrt.RTX_PROVIDER
    target = tb.OnnxRuntime("tensorrt-rtx", options=given)
    assert (target._profiles(), target.optimize) == (PROFILES[:1], True)
    assert ort_tensorrt.provider_options(given, PROFILES[:1], name) == shapes
    assert ort_tensorrt.provider_options(given, PROFILES, name) == {}


def test_a_provider_is_chosen_by_its_device():
    options, cpu = onnxruntime.SessionOptions(), "CPUExecutionProvider"
    with pytest.raises(tb.BisectError, match="has no device 1, since it finds 1"):
        ort_tensorrt.add_by_device(options, cpu, {"device_id": 1})
    assert not options.has_providers()
    ort_tensorrt.add_by_device(options, cpu, {"device_id": "0", "an_option": True})
    assert options.has_providers()


def test_a_missing_rtx_provider_is_an_error_with_the_remedy(tmp_path, capfd):
    if find_spec("onnxruntime_ep_nv_tensorrt_rtx"):
        pytest.skip("needs a Python without the provider")
    (model := tmp_path / "m.onnx").write_bytes(chain(1).SerializeToString())
    assert main([str(model), "--provider", "tensorrt-rtx"]) == 2
    assert "pip install onnxruntime-ep-nv-tensorrt-rtx" in capfd.readouterr().err
