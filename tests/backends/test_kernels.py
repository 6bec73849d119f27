"""Read the engine inspector's JSON, in the forms that TensorRT-RTX 1.4 and TensorRT 8.5 give it."""

import json

import numpy as np
import pytest

from tests.models import normal, parse
from trt_bisect.backends import kernels
from trt_bisect.graph import Graph
from trt_bisect.portable import engine

MODEL = parse(
    """(float[2, 2] x) => (float[2, 2] y, float[2, 2] side) {
        a = MatMul(x, w) b = Relu(a) side = Neg(x) c = Abs(b) y = Transpose(c) }""",
    w=normal(2, 2),
)


def read(*layers, model=MODEL):
    lines = kernels.log_lines(json.dumps({"Layers": layers}), Graph(model))
    return [kernel for kernel, _ in kernels.in_log("\n".join(["[I] other", *lines]))]


def test_metadata_gives_the_nodes_in_graph_order_with_the_writer_of_an_output():
    layer = {
        "Name": "__myl_ReluAbsMove_myl0_1",
        "TacticName": "__myl_ReluAbsMove_0x1f",
        "Outputs": [{"Name": "y"}, {"Name": "__myln_k_arg__bb1_4_myl0"}],
        "Metadata": "[ONNX Layer: C]\x1f[ONNX Layer: B]\x1e[ONNX Layer: helper_0]",
    }
    assert read(layer) == [kernels.Kernel(layer["Name"], layer["TacticName"], ["B", "C", "Y"])]


def test_a_name_may_hold_brackets_and_line_breaks():
    model = parse("(float[2] x) => (float[2] y) { a = Neg(x) y = Abs(a) }")
    model.graph.node[0].name = name = 'layers[0]\n"a" + b\u2028'
    (kernel,) = read({"Name": "k", "Metadata": f"[ONNX Layer: {name}]"}, model=model)
    assert kernel.nodes == [name]


@pytest.mark.parametrize(
    ("name", "nodes"),
    [
        ("B", ["B"]),
        ("w + (Unnamed Layer* 1) [Shuffle] + A + B", ["A", "B"]),
        ("PWN(PWN(B), C)", ["B", "C"]),
        ("A || SIDE", ["A", "SIDE"]),
        ("{ForeignNode[A...C + Y]}", ["A", "B", "C", "Y"]),
        ("{ForeignNode[w + (Unnamed Layer* 3) [Shuffle]...C]}", ["A", "B", "C"]),
        ("Reformatting CopyNode for Input Tensor 0 to A + B", []),
        ("AB_out copy", []),
    ],
)
def test_without_metadata_the_name_gives_them(name, nodes):
    assert read({"Name": name, "TacticValue": "0x03"}) == [kernels.Kernel(name, "0x03", nodes)]


def test_what_cannot_be_read_gives_no_kernel():
    assert read("only a name") == []
    for odd in ('{"Layers": [{"Alpha": inf}]}', '{"Layers": null}', '{"Layers": [{}]}', "[]"):
        assert list(kernels.log_lines(odd, Graph(MODEL))) == []
    assert kernels.around("A", '[kernel] {"name": "cut sh\n[kernel] 3') == []


def test_the_debug_listener_copies_what_is_on_the_host_once_its_kernel_is_done(monkeypatch):
    trt = pytest.importorskip("tensorrt_rtx")
    listener, given, memory = engine._listener(trt), normal(2, 3), np.zeros((2, 3), np.float32)
    monkeypatch.setattr(engine, "wait_for_stream", lambda _: np.copyto(memory, given))
    listener.seen = seen = {}
    host, shape = trt.TensorLocation.HOST, trt.Dims(given.shape)
    listener.process_debug_tensor(memory.ctypes.data, host, trt.float32, shape, "host", 0)
    np.testing.assert_array_equal(seen["host"], given, strict=True)
