"""`bisect`, `compare`, `sweep` and `rerun` give one verdict on one model."""

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from tests import targets
from tests.models import CASES, chain, parse
from trt_bisect.graph.index import Graph
from trt_bisect.loading.generate import generate

PROFILE = {"x": ((1, 1), (1, 4), (1, 8))}


def model_of(nodes, **weights):
    return parse(f"(float[1, n] x) => (float[1, n] y) {{ {nodes} }}", **weights)


@pytest.mark.parametrize(
    ("model", "target", "verdict"),
    [
        (onnx.load(CASES / "all_nan/model.onnx"), targets.healthy, "unchecked"),
        (chain(2, "1, n"), targets.healthy, "match"),
        (model_of("a = Add(x, w) y = Sub(a, w)", w=np.float32(3000)), targets.fp16, "rounding"),
        (chain(2, "1, n"), targets.Planted("T1"), "wrong"),
        (model_of("r = RandomNormalLike(x) y = Add(x, r)"), targets.Planted("R"), "undefined"),
        (model_of("a = Exp(x) y = Mul(a, w)", w=np.float32(1e6)), targets.fp16, "overflow"),
    ],
    ids=["all NaN", "healthy", "ruined", "wrong", "random", "overflow"],
)
def test_one_verdict(model, target, verdict, tmp_path):
    inputs = generate(Graph(model), PROFILE)
    outputs = target(onnx.ModelProto.FromString(model.SerializeToString()), inputs, PROFILE)
    outputs = {name: outputs[name] for name in targets.outputs(model)}
    backend = tb.Custom(target, "fp16")
    saved = tb.bisect(
        chain(1, "1, n"),
        inputs,
        profile=PROFILE,
        target=targets.Planted("T0"),
        shrink_tensors=False,
    ).reproducer
    folder = saved.save(tmp_path / "saved")
    onnx.save(model, folder / "model.onnx")
    assert {
        "bisect": tb.bisect(model, inputs, profile=PROFILE, target=backend).verdict,
        "compare": tb.compare(model, inputs, outputs=outputs, precision="fp16").verdict,
        "sweep": tb.sweep(model, PROFILE, target=backend).verdict,
        "rerun": tb.rerun(folder, target=backend).verdict,
    } == dict.fromkeys(("bisect", "compare", "sweep", "rerun"), verdict)


@pytest.mark.parametrize("order", [(1, -1), (-1, 1)])
def test_a_sample_that_proves_nothing_counts_wherever_it_stands(order):
    model, samples = model_of("y = Sqrt(x)"), [np.full((1, 4), x, np.float32) for x in order]
    outputs = [targets.healthy(model, {"x": x}, PROFILE) for x in samples]
    assert tb.compare(model, samples, outputs=outputs).verdict == "unchecked"
    assert tb.bisect(model, samples, target=targets.healthy).verdict == "unchecked"
