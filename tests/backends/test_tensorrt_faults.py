"""Real faults of real TensorRT releases. Each is checked only where it is known to be."""

import pytest

import trt_bisect as tb
from tests.models import bisect_case, node_names, parse, text

RTX_1_4, TRT_8_5 = "TensorRT-RTX 1.4", "TensorRT 8.5"
SAM_ATTENTION = "/inner/vision_encoder/layers.0/attn"


@pytest.fixture
def rtx_1_4(tensorrt):
    if not tensorrt.startswith(RTX_1_4):
        pytest.skip(f"needs {RTX_1_4}")


@pytest.mark.parametrize(
    ("case", "stage", "culprit", "nodes", "message"),
    [
        ("if_transpose_resize", "build", "resize", ["branch", "resize"], "insert_point"),
        ("axes_need_folding", "parse", "reduce", ["axes", "reduce"], "Axis input"),
        ("resize_antialias", "parse", "resize", ["resize"], "Antialiasing"),
        ("topk_4000", "build", "topk", ["topk"], "3840"),
    ],
)
def test_parser_and_builder_failures(rtx, case, stage, culprit, nodes, message):
    if not rtx.startswith((RTX_1_4, "TensorRT-RTX 1.7")):
        pytest.skip(f"not known to fail on {rtx}")
    report = bisect_case(case)
    assert (report.verdict, report.stage, report.culprit.name) == ("fails", stage, culprit)
    assert node_names(report) == nodes
    assert message in text(report)
    assert message in report.log
    assert message in report.reproducer.log
    assert ("needs a dynamic shape" in text(report)) == (case == "if_transpose_resize")


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("release", "case", "verdict", "culprits"),
    [
        (RTX_1_4, "if_transpose_resize_linear", "wrong", {"swap"}),
        (RTX_1_4, "generated_1349", "wrong", {"softmax3", "reducemin6"}),
        (RTX_1_4, "generated_1323", "wrong", {"softmax11", "reducemax12"}),
        (RTX_1_4, "generated_487", "wrong", {"slice11"}),
        (RTX_1_4, "generated_980", "wrong", {"softmax5", "reducemin6"}),
        (RTX_1_4, "attention_then_transpose", "wrong", {f"{SAM_ATTENTION}/proj/MatMul"}),
        (RTX_1_4, "fp16_layernorm_overflow", "overflow", {"square"}),
        (RTX_1_4, "rope_angle_bf16", "rounding", None),
        (RTX_1_4, "topk_ties", "match", None),
        (TRT_8_5, "dynamic_hw_attention", "wrong", {"image"}),
        (TRT_8_5, "gather_heads_dot", "wrong", {"product", "dot"}),
        (TRT_8_5, "gridsample_5d", "fails", {"sample"}),
    ],
)
def test_engines(tensorrt, release, case, verdict, culprits):
    if not tensorrt.startswith(release):
        pytest.skip(f"needs {release}")
    options = {"tf32": False, "tactic_sources": ["CUBLAS", "CUBLAS_LT"]}
    report = bisect_case(case, target=tb.TensorRT(**(options if release == TRT_8_5 else {})))
    if (case, report.stage) == ("if_transpose_resize_linear", "run"):  # Its stray write may fault.
        found = [(each.verdict, each.culprit.name) for each in report.findings]
        assert found == [("fails", "branch"), ("wrong", "swap")], report
        return
    assert report.verdict == verdict, report
    if culprits:
        assert report.culprit.name in culprits.intersection(node_names(report))
        assert report.findings[0].is_minimal
    if case in ("generated_487", "fp16_layernorm_overflow", "gather_heads_dot"):
        assert report.workaround, report
    if verdict == "wrong":
        assert report.culprit.name in report.kernels[0].nodes, report.reproducer.log[-2000:]
        assert report.kernels[0].name in text(report)


@pytest.mark.gpu
def test_a_fault_that_needs_earlier_calls_at_other_shapes(rtx_1_4):
    report = bisect_case("mask_longer_than_tokens")
    assert (report.verdict, report.culprit.name) == ("wrong", "masked")
    assert "only after a call at the profile's min" in text(report)
    assert "specialize=False" in report.workaround.description


@pytest.mark.gpu
def test_an_error_that_begins_before_the_culprit(rtx_1_4):
    report = bisect_case("generated_1039", workaround=False, shrink_tensors=False)
    assert (report.verdict, report.culprit.name) == ("wrong", "add10")
    assert "is wrong already" in text(report), report


@pytest.mark.gpu
def test_a_reader_that_any_other_could_replace_is_not_blamed(rtx_1_4):
    report = bisect_case("generated_1751", workaround=False, shrink_tensors=False)
    assert (report.verdict, report.culprit.name) == ("wrong", "slice9")


def test_an_op_that_the_parser_lacks(rtx, tmp_path):
    model = parse("(float[6] x) => (float[n] y) { y = Unique<sorted=1>(x) }")
    report = tb.bisect(model)
    assert (report.stage, report.culprit.name) == ("parse", "Y")
    assert "UNSUPPORTED_NODE, from checkUnique. Replace this op" in text(report)
    assert "optimization_level" not in text(report)  # The parser sees no builder setting.
    bug_report = report.reproducer.save(tmp_path / "r") / "bug_report.md"
    assert "y = Unique(x, sorted=1)" in bug_report.read_text()
    assert ">sorted=1</text>" in report._repr_html_()


def test_an_op_that_tensorrt_lacks_is_named_in_the_next_step(rtx):
    model = parse("(float[2, 2] x) => (float y) { y = com.microsoft.QuickGelu(x) }")
    model.opset_import.add(domain="com.microsoft", version=1)
    report = tb.bisect(model, workaround=False)
    assert "Replace the op com.microsoft::QuickGelu, which TensorRT lacks" in text(report), report
