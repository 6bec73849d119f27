"""Counting multiplications."""

import numpy as np
import pytest
from onnx import helper

from tests.models import normal, parse
from trt_bisect.backends.onnx_runtime import OnnxRuntime
from trt_bisect.graph import Graph
from trt_bisect.graph.work import work_of
from trt_bisect.judge import Reference
from trt_bisect.search.subgraph import Cutter
from trt_bisect.search.subgraph.workload import workload
from trt_bisect.trials.runner import Runner

LOOP = """Loop(three, , x) <body = b (int64 i, bool c, float[2, 4] s) => (bool d, float[2, 4] t) {
    d = Identity(c) t = MatMul(s, w) }>"""
BRANCH = """If(no) <then_branch = a () => (float[2, 4] t) { u = MatMul(x, w) t = MatMul(u, w) },
                   else_branch = b () => (float[2, 4] f) { f = MatMul(x, w) }>"""


@pytest.fixture(scope="module")
def reference():
    with Runner(OnnxRuntime()) as runner:
        yield Reference(runner)


@pytest.mark.parametrize(
    ("node", "x", "w", "count"),
    [
        ("Conv <group = 2> (x, w)", (1, 4, 5, 5), (6, 2, 3, 3), 6 * 3 * 3 * 2 * 3 * 3),
        ("ConvTranspose <strides = [2]> (x, w)", (1, 4, 5), (4, 3, 2), 4 * 5 * 3 * 2),
        ("MatMul(x, w)", (7, 2, 4), (4, 3), 7 * 2 * 4 * 3),
        ("Gemm <transA = 1> (x, w)", (4, 2), (4, 3), 2 * 4 * 3),
        ('Einsum <equation = "...ij,jk->...ik"> (x, w)', (7, 2, 4), (4, 3), 7 * 2 * 4 * 3),
        ("RNN <hidden_size = 4> (x, w, w)", (5, 2, 4), (1, 4, 4), 5 * 2 * (16 + 16)),
        (LOOP, (2, 4), (4, 4), 3 * 32),
        (BRANCH, (2, 4), (4, 4), 32),
        ("Add(x, w)", (2, 4), (4,), 0),
    ],
)
def test_multiplications(reference, node, x, w, count):
    graph = f"(float{list(x)} x) => (float[] y) {{ y = {node} }}"
    model = parse(graph, w=normal(*w), three=np.array(3), no=np.array(False))
    (work,) = workload(Cutter(Graph(model), {"x": normal(*x)}, [], reference))
    assert work.multiplications == count


@pytest.mark.parametrize(
    ("op", "shapes", "count"),
    [
        ("FusedConv", [(1, 4, 9, 9), (6, 4, 3, 3), (1, 6, 4, 4)], 6 * 4 * 4 * 4 * 3 * 3),
        ("MatMulNBits", [(5, 32), (8, 1, 16), (5, 8)], 5 * 32 * 8),
        ("EmbedLayerNormalization", [(1, 5), (1000, 8), (1, 5, 8)], 0),
        ("Unheard", [(5, 32), (32, 8), (5, 8)], 5 * 32 * 8),
    ],
)
def test_the_ops_of_onnx_runtime(op, shapes, count):
    node = helper.make_node(op, ["x", "w"], ["y"], domain="com.microsoft")
    shape = dict(zip("xwy", shapes, strict=True))
    assert work_of(node, shape.get, lambda name: name == "w").multiplications == count
