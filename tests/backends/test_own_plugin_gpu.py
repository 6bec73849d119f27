"""A plugin library is compiled, loaded by TensorRT, and held against a NumPy function.

TENSORRT_HEADERS names the folder with NvInfer.h, which pip does not install.
"""

import importlib.util
import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

import trt_bisect as tb
from tests.models import normal, parse

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def library(tmp_path_factory):
    package = importlib.util.find_spec("tensorrt")
    if not (package and "TENSORRT_HEADERS" in os.environ):
        pytest.skip("needs TensorRT 8 to 10, and TENSORRT_HEADERS")
    (nvinfer,) = Path(package.origin).parents[1].glob("tensorrt*/libnvinfer.so.*")
    cuda = Path(os.environ.get("CUDA_HOME", "/usr/local/cuda"))
    file = tmp_path_factory.mktemp("plugin") / "libsoft_clip.so"
    source = Path(__file__).with_name("soft_clip.cpp")
    headers = [f"-I{os.environ['TENSORRT_HEADERS']}", f"-I{cuda}/include"]
    linked = [nvinfer, f"-L{cuda}/lib64/stubs", "-lcuda"]
    command = ["g++", "-shared", "-fPIC", "-w", *headers, source, *linked, "-o", file]
    subprocess.run(command, check=True)
    return file


def soft_clip(x, limit):
    return limit * np.tanh(x / limit)


def check(library, rows):
    model = parse(
        f"""(float[{rows}, 5] x) => (float[{rows}, 5] y) {{
            t0 = Exp(x)
            t1 = local.SoftClip<limit = 1.5>(t0)
            y = Neg(t1)
        }}"""
    )
    target = tb.TensorRT(plugins=[library], tactic_sources=["-CUDNN"])
    reference = tb.OnnxRuntime(custom_ops={"SoftClip": soft_clip})
    return tb.bisect(model, normal(rows, 5), target=target, reference=reference)


def test_it_matches_where_it_is_right(library):
    assert check(library, rows=4).verdict == "match"


def test_its_fault_is_named(library):
    report = check(library, rows=3)
    assert (report.verdict, report.culprit.name) == ("wrong", "T1")
    assert [node.op_type for node in report.reproducer.model.graph.node] == ["SoftClip"]
