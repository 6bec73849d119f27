"""The fewest nodes kept wide, with which the tolerance holds."""

import copy
import json
import shlex
from dataclasses import dataclass

import numpy as np
import onnx
import pytest
from onnx.reference import ReferenceEvaluator
from onnx.reference.op_run import OpRun

import trt_bisect as tb
from tests import targets
from tests.models import CASES, bisect_case, locate, normal, parse, text
from tests.search.workarounds.test_workaround import QUICK
from trt_bisect.graph import Graph, edit

# Adding 1000 and taking it away again leaves FP16 one bit after the point.
CANCELLING = """({0}[n, 8] x) => ({0}[n, 8] y) {{
    p = MatMul(x, w) up = Add(p, big) down = Sub(up, big) t = Tanh(down) y = MatMul(t, w) }}"""


def cancelling(dtype=np.float16, big=1000):
    graph = CANCELLING.format("float16" if dtype == np.float16 else "float")
    return parse(graph, w=(normal(8, 8) / 4).astype(dtype), big=dtype(big))


def cast_pairs(model):
    graph = Graph(model)
    casts = {index for index in range(len(graph.nodes)) if graph.op(index) == "Cast"}
    return [index for index in casts if casts.intersection(graph.parents(index))]


def assert_repaired(report, inputs, **options):
    found = report.workaround
    onnx.checker.check_model(found.model, full_check=True)
    again = tb.bisect(found.model, inputs, profile=found.profile, target=found.target, **options)
    assert again.verdict == "match", again


def test_rounding_in_a_typed_model():
    report = bisect_case("rope_angle_bf16", target=targets.strict_fp16)
    found, original = report.workaround, onnx.load(CASES / "rope_angle_bf16/model.onnx")
    assert (report.verdict, found.nodes) == ("rounding", ["position_bf16", "angle", "sin", "cos"])
    assert "No node can be dropped" in text(report) and "Use the workaround below" in text(report)
    assert (found.model.graph.input, cast_pairs(found.model)) == (original.graph.input, [])
    repair = json.loads(report.to_json())["workaround"]["repair"]
    assert repair["after"]["error"] < 1e-3 < 0.5 < repair["before"]["error"]
    assert report._repr_html_().count('class="kept-wide"') == 4
    assert report.builds <= 16  # Nine of them look for a fault that so large an error could hide.
    assert_repaired(report, CASES / "rope_angle_bf16/inputs.npz")


def test_the_products_stay_narrow_and_the_users_tolerance_decides():
    model, x = cancelling(), normal(4, 8, dtype=np.float16)
    report = tb.bisect(model, x, target=targets.strict_fp16, atol=0.01)
    assert (report.verdict, report.workaround.nodes) == ("rounding", ["UP", "DOWN"])
    assert "2 of 2 matrix products and convolutions stay narrow" in text(report)
    assert_repaired(report, x, atol=0.01)
    assert tb.bisect(model, x, target=targets.strict_fp16, atol=9).workaround is None
    hopeless = tb.bisect(model, x, target=targets.strict_fp16, atol=1e-9)
    assert (hopeless.verdict, hopeless.workaround) == ("rounding", None)
    assert "Even with every node kept wide" in text(hopeless)


def test_under_a_builder_flag_it_is_a_setting():
    model, x = cancelling(np.float32), normal(4, 8)
    report = tb.bisect(model, x, target=targets.WithFp16Flag(), atol=0.01)
    found = report.workaround
    assert (found.target.fp32_nodes, found.model, found.slowdown > 0) == (
        ("DOWN", "UP"),
        model,
        True,
    )
    assert "--layerPrecisions=DOWN:fp32,UP:fp32" in shlex.split(found.description)
    assert_repaired(report, x, atol=0.01)


def test_the_target_chooses_where_it_does_worse_than_the_emulation():
    def sums_in_fp16(model, inputs, profile):
        class MatMul(OpRun):
            def _run(self, a, b):
                return (targets.summed_in_fp16(a, b, 8) if a.dtype == np.float16 else a @ b,)

        evaluator = ReferenceEvaluator(model, new_ops=[MatMul])
        return dict(zip(evaluator.output_names, evaluator.run(None, inputs), strict=True))

    graph = "(float16[2, 2048] x) => (float16[2, 8] y) { a = Abs(x) p = MatMul(a, w) y = Neg(p) }"
    model = parse(graph, w=np.abs(normal(2048, 8, dtype=np.float16)) / 64)
    report = tb.bisect(model, normal(2, 2048, dtype=np.float16), target=sums_in_fp16, rtol=1.2e-3)
    assert (report.verdict, report.workaround.nodes) == ("rounding", ["P"])


def test_the_repair_leaves_a_margin_and_takes_one_build():
    model, x = cancelling(big=30), normal(4, 8, dtype=np.float16)
    wide = {"x": x.astype("f")}
    plain = targets.strict_fp16(model, {"x": x}, None)["y"]
    error = np.abs(
        plain - targets.healthy(edit.widen(model), wide, {"x": [x.shape] * 3})["y"]
    ).max()
    options = {"target": targets.strict_fp16, "atol": 0.9 * float(error)}
    report = tb.bisect(model, x, **options)
    assert report.builds == tb.bisect(model, x, workaround=False, **options).builds + 1
    assert json.loads(report.to_json())["workaround"]["repair"]["has_margin"]
    for seed in range(1, 4):
        assert_repaired(report, normal(4, 8, seed=seed, dtype=np.float16), atol=options["atol"])


def test_every_overflow_is_repaired_at_once():
    lines = " ".join(
        f"s{n} = Mul(r{n}, r{n}) m{n} = Sqrt(s{n}) r{n + 1} = Neg(m{n})" for n in range(4)
    )
    model = parse(f"(float16[4] r0) => (float16[4] r4) {{ {lines} }}")
    x = np.array([300, 1, 2, 3], np.float16)
    report = tb.bisect(model, x, target=targets.strict_fp16, **QUICK)
    assert report.verdict == "overflow"
    assert report.workaround.nodes == [f"{op}{n}" for n in range(4) for op in "SM"]
    assert_repaired(report, x)


@pytest.mark.parametrize("most", [3, 4])
def test_a_spent_budget_keeps_the_verdict(most):
    x = normal(4, 8, dtype=np.float16)
    report = tb.bisect(cancelling(), x, target=targets.strict_fp16, atol=0.01, max_builds=most - 1)
    assert (report.verdict, report.workaround is not None) == ("rounding", most == 4)


@dataclass(frozen=True)
class NarrowIfLarge(targets.WithFp16Flag):
    """As a builder that times its kernels, it keeps small graphs and some nodes in FP32."""

    fault: object = targets.healthy

    def _build(self, job, enter):
        model = onnx.ModelProto.FromString(job.as_given())
        if len(model.graph.node) < 10:
            return lambda sample, timed: self.fault(model, sample, None)
        wide = (*self.fp32_nodes, "S0", "M0")
        if self.fault is not targets.healthy:
            self.fault.plant(model, None)
        return lambda sample, timed: targets.fp16(copy.deepcopy(model), sample, None, wide)


def squares():
    lines = (f"s{n} = Mul(r{n}, r{n}) m{n} = Sqrt(s{n}) r{n + 1} = Neg(m{n})" for n in range(4))
    return parse(f"(float[4] r0) => (float[4] r4) {{ {' '.join(lines)} }}")


def test_an_overflow_that_no_small_subgraph_shows_is_repaired_without_bisecting(tmp_path):
    report = tb.bisect(squares(), np.float32([300, 1, 2, 3]), target=NarrowIfLarge())
    assert (report.verdict, report.culprit.name) == ("overflow", "S0"), report
    # This builder gives the first two FP32 by itself, but the next build need not.
    assert report.workaround.nodes == [f"{op}{n}" for n in range(4) for op in "SM"]
    assert report.causes[0].nodes == ["S0", "S1", "S2", "S3"]
    assert "may also need" not in text(report)
    assert "No small subgraph" in text(report) and report.builds <= 9
    report.reproducer.save(tmp_path / "saved")
    assert "S1" in report._repr_html_() and json.loads(report.to_json())["verdict"] == "overflow"


def test_a_defect_is_not_taken_for_an_overflow_that_does_not_happen():
    target = NarrowIfLarge(("S1", "M1", "S2", "M2", "S3", "M3"), targets.Planted("R2"))
    report = locate(squares(), np.float32([300, 1, 2, 3]), target=target)
    assert (report.verdict, report.culprit.name) == ("wrong", "R2"), report


def test_a_defect_at_a_harmless_mask_is_not_taken_for_another_nodes_overflow():
    @dataclass(frozen=True)
    class Target(targets.WithFp16Flag):
        def _build(self, job, enter):
            fault = targets.Planted("Z" if "Z" not in self.fp32_nodes else "")
            model = job.as_given()
            return lambda x, timed: fault(onnx.ModelProto.FromString(model), x, None)

    model = parse(
        """(float[4] x) => (float[4] y) {
        s = Mul(x, x) r = Sqrt(s) z = Add(r, mask) y = Relu(z) }""",
        mask=np.float32([0, 0, 0, -1e9]),
    )
    report = locate(model, np.float32([300, 1, 2, 3]), target=Target())
    assert (report.verdict, report.culprit.name) == ("wrong", "Z"), report
