"""Small models, written in ONNX's text syntax."""

import json
from pathlib import Path

import numpy as np
import onnx
from onnx import numpy_helper

import trt_bisect as tb

TESTS = Path(__file__).parent
ROOT, CASES, SAVED = TESTS.parent, TESTS / "cases", TESTS / "saved"
ONLY_LOCATE = {"shrink_nodes": False, "shrink_tensors": False, "workaround": False}


def parse(graph, opset=17, functions="", **weights):
    """Each node is named after its first output, in upper case."""
    header = f'<ir_version: 9, opset_import: ["" : {opset}, "local" : 1]>'
    model = onnx.parser.parse_model(f"{header} graph {graph} {functions}")
    if "local." not in graph:
        del model.opset_import[1]
    for node in model.graph.node:
        node.name = node.output[0].upper()
    for name, value in weights.items():
        model.graph.initializer.append(numpy_helper.from_array(np.asarray(value), name))
    return model


def normal(*shape, seed=0, dtype=np.float32):
    return np.random.default_rng(seed).standard_normal(shape).astype(dtype)


def chain(length=4, dims="2, 8"):
    """T0 to T<length - 1>, from x, none of which hides an earlier error."""
    ops = ("Neg", "Softplus", "Asinh")
    lines = [f"t{i} = {ops[i % 3]}({f't{i - 1}' if i else 'x'})" for i in range(length)]
    return parse(f"(float[{dims}] x) => (float[{dims}] t{length - 1}) {{ {' '.join(lines)} }}")


def text(report):
    """The report on one line, however it was wrapped."""
    return " ".join(str(report).split())


def node_names(report):
    return [node.name for node in report.reproducer.model.graph.node]


def locate(*arguments, **options):
    """Find the fault, and leave the reproducer as it was cut."""
    return tb.bisect(*arguments, **ONLY_LOCATE, **options)


def bisect_case(name, **options):
    folder = CASES / name
    profile = json.loads((folder / "case.json").read_text())["profile"]
    return tb.bisect(folder / "model.onnx", folder / "inputs.npz", profile=profile, **options)


def with_near_ties(last="y = Sin(g)"):
    """Rounding decides how many scores pass, so the output cannot be compared."""
    graph = f"""(float[512, 64] x) => (float[?] y) {{ s = MatMul(x, w) m = Greater(s, zero)
        i = NonZero(m) t = Transpose(i) g = GatherND(s, t) {last} }}"""
    return parse(graph, w=normal(64, 64), zero=np.float32(0)), normal(512, 64, seed=1)
