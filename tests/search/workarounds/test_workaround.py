"""A workaround is offered only if the whole model agreed with it."""

import numpy as np
import onnx
import pytest

import trt_bisect as tb
from benchmarks.scaling import residual_model
from tests import targets
from tests.models import CASES, bisect_case, chain, normal, parse, text
from tests.targets import Planted

QUICK = {"shrink_nodes": False, "shrink_tensors": False}
PROFILE = {"x": ((1, 8), (2, 8), (16, 8))}


def assert_works(report, inputs, verdict="match"):
    found = report.workaround
    onnx.checker.check_model(found.model, full_check=True)
    again = tb.bisect(found.model, inputs, profile=found.profile, target=found.target, **QUICK)
    assert again.verdict == verdict, again


def test_one_mark_breaks_a_fusion():
    report = tb.bisect(chain(12), normal(2, 8), target=targets.fused("T4", "T5"), **QUICK)
    assert [value.name for value in report.workaround.model.graph.output] == ["t11", "t4"]
    proof = "With this change the whole model is right, tested at (x 2x8)"
    assert f"Mark 't4' as an output. Checked: {proof}" in text(report)
    assert_works(report, normal(2, 8))


def test_every_fault_needs_its_own_change():
    target = targets.fused("T1", "T2", base=targets.fused("T8", "T9"))
    report = tb.bisect(chain(12), normal(2, 8), target=target, **QUICK)
    assert {value.name for value in report.workaround.model.graph.output} == {"t11", "t1", "t8"}


def test_a_change_that_works_only_on_the_subgraph_is_not_offered():
    def when(model, _):
        return targets.is_fused(model, "T4", "T5") or len(model.graph.node) == 12

    def target(model, inputs, profile):  # With any mark at all, the whole model fails.
        if len(model.graph.node) == 12 and len(model.graph.output) > 1:
            targets.refuse()
        return Planted("T5", when)(model, inputs, profile)

    report = tb.bisect(chain(12), target=target, **QUICK)
    assert (report.culprit.name, report.workaround) == ("T5", None)
    assert "These did not help: mark 't4' as an output" in text(report.findings[0])


def test_a_fusion_that_forms_again_around_one_mark():
    def when(model, _):
        marked = targets.outputs(model)
        return targets.is_fused(model, "T8", "T9") or (
            "t8" in marked and len(model.graph.node) == 16 and "t6" not in marked
        )

    report = tb.bisect(chain(16), normal(2, 8), target=Planted("T9", when), **QUICK)
    assert "Mark 't6', 't8' as outputs" in text(report)
    assert_works(report, normal(2, 8))


def test_in_a_large_model_marks_are_chosen_before_the_whole_is_built():
    def when(model, _):
        marked = targets.outputs(model)
        return targets.is_fused(model, "mul12", "add12") or (
            "mul12" in marked and targets.find(model, "matmul12") and "matmul12" not in marked
        )

    report = tb.bisect(residual_model(120), target=Planted("add12", when), **QUICK)
    assert "Mark 'matmul12', 'mul12' as outputs" in text(report)
    assert report._counts.sizes.count(120) == 3  # Untouched, marked, and the proof.


def test_the_fewest_nodes_go_to_fp32():
    report = bisect_case("fp16_layernorm_overflow", target=targets.strict_fp16)
    assert (report.verdict, report.culprit.name) == ("overflow", "square")
    patched, original = (
        report.workaround.model,
        onnx.load(CASES / "fp16_layernorm_overflow/model.onnx"),
    )
    assert (patched.graph.input, patched.graph.output) == (
        original.graph.input,
        original.graph.output,
    )
    assert "Keep 'eps', 'square', 'std', 'var' in FP32" in report.workaround.description
    inputs = dict(np.load(CASES / "fp16_layernorm_overflow/inputs.npz"))
    assert_works(report, inputs)


def test_a_static_profile():
    target = Planted("T1", lambda _, profile: targets.is_dynamic(profile))
    samples = [normal(3, 8), normal(5, 8)]
    report = tb.bisect(chain(4, "n, 8"), samples, profile=PROFILE, target=target, **QUICK)
    assert report.workaround.profile == [{"x": ((3, 8),) * 3}, {"x": ((5, 8),) * 3}]
    assert_works(report, samples)


def test_a_split_profile_is_checked_all_over():
    def wider_than(most):
        def when(_, profile):
            return any(high[0] - low[0] > most for low, _, high in (profile or {}).values())

        return Planted("T1", when)

    report = tb.bisect(
        chain(4, "n, 8"), normal(3, 8), profile=PROFILE, target=wider_than(8), **QUICK
    )
    assert report.workaround.profile == [
        {"x": ((1, 8), (2, 8), (8, 8))},
        {"x": ((9, 8), (9, 8), (16, 8))},
    ]
    top = Planted(
        "T1", lambda _, p: targets.is_dynamic(p) and any(b[2][0] == 16 for b in p.values())
    )
    report = tb.bisect(chain(4, "n, 8"), normal(3, 8), profile=PROFILE, target=top, **QUICK)
    assert report.workaround.profile == {"x": ((3, 8),) * 3}


def test_constants_are_folded_for_the_real_parser(rtx, tmp_path):
    report = bisect_case("axes_need_folding")
    assert "Fold 'axes_out' into initializers" in text(report)
    assert ("builds. Its values could not be checked" in text(report)) == ("no GPU" in rtx)
    assert "Abs" not in [node.op_type for node in report.workaround.model.graph.node]
    assert_works(report, None, "unchecked" if "no GPU" in rtx else "match")
    assert onnx.load(report.workaround.save(tmp_path / "m.onnx")) == report.workaround.model
    with pytest.raises(tb.BisectError, match="will not be overwritten"):
        report.workaround.save(tmp_path / "m.onnx")


def test_another_builder_setting(rtx):
    def break_unless_tf32_is_off(builder, network, config):
        import tensorrt_rtx as trt

        if config.get_flag(trt.BuilderFlag.TF32) and any(each.name == "B" for each in network):
            network.unmark_output(network.get_output(0))

    model = parse("(float[4] x) => (float[4] b) { a = Neg(x) b = Abs(a) }")
    report = tb.bisect(model, target=tb.TensorRT(configure=break_unless_tf32_is_off), **QUICK)
    assert report.workaround.target.tf32 is False, report
    assert "Build with tf32=False" in text(report)


def test_none_is_sought_for_a_match_or_when_turned_off():
    assert tb.bisect(chain(), target=targets.healthy).workaround is None
    report = tb.bisect(chain(), target=targets.fused("T1", "T2"), workaround=False, **QUICK)
    assert report.workaround is None
    assert "Workaround" not in text(report)
