"""TensorRT-RTX builds for any GPU, with none."""

import json
import subprocess
import sys

import pytest

import trt_bisect as tb
from tests.models import CASES, bisect_case
from trt_bisect.cli import main

GEMM = CASES / "dynamic_fp32_gemm"


@pytest.mark.parametrize("given", [7.5, "7.5", "75", "sm_75", "SM75", [75]])
def test_the_usual_spellings_are_one(given):
    assert tb.TensorRT(compute_capability=given).compute_capability == "7.5"


def test_a_gpu_that_it_cannot_build_for_is_refused(rtx):
    with pytest.raises(tb.BisectError, match="such as"):
        tb.TensorRT(compute_capability="Turing")
    with pytest.raises(tb.BisectError, match=r"Choose from .*'12\.0'"):
        bisect_case("dynamic_fp32_gemm", target=tb.TensorRT(compute_capability="6.1"))


def test_a_model_that_fails_for_one_gpu_gets_a_remedy_and_a_reproducer(rtx, tmp_path):
    report = bisect_case("dynamic_fp32_gemm", target=tb.TensorRT(compute_capability="7.5"))
    assert (report.stage, report.culprit.op_type) == ("build", "MatMul")
    assert report.workaround or report.fallback
    folder = report.reproducer.save(tmp_path / "saved")
    assert tb.rerun(folder).verdict == "fails"
    assert subprocess.run([sys.executable, folder / "reproduce.py"], check=False).returncode == 1


def test_versions_says_for_which_gpus_it_fails(rtx, capfd):
    words = ["versions", str(GEMM / "model.onnx"), "--dimension=batch:1,8,32", "--json"]
    assert main([*words, "--computeCapabilities=75,89"]) == 1
    results = json.loads(capfd.readouterr().out)["results"]
    assert [each["has_fault"] for each in results] == [True, False]
