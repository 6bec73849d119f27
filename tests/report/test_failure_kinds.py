"""Only a defect is worth a bug report."""

import json

import pytest

import trt_bisect as tb
from tests import targets
from tests.models import ONLY_LOCATE, bisect_case, chain, text
from trt_bisect.command import building, parsers
from trt_bisect.judge import failure_kinds
from trt_bisect.trials.outcome import Failure

NO_INT8 = (
    "4: [network.cpp::validate::2925] Error Code 4: Internal Error (Int8 precision has been set "
    "for a layer or layer output, but int8 is not configured in the builder)"
)
MYELIN = "Error Code 1: Myelin (MyelinCheckException: impl.cpp:9: CHECK(false) failed. {})"


def failing_with(message):
    def effect():
        raise RuntimeError(message)

    return targets.Planted("T1", effect=effect)


@pytest.mark.parametrize(
    ("stage", "message", "kind"),
    [
        ("build", MYELIN.format(""), "defect"),
        ("build", MYELIN.format("Strided & Dilated Deconv are currently not supported"), "limit"),
        ("build", MYELIN.format("sm75, because the model contains HW-specific datatypes"), "limit"),
        ("build", MYELIN.format("at /unsupported/Conv and unsupported_1"), "defect"),
        ("build", "Error Code 4: API Usage Error (must have inputs with same shape)", "limit"),
        ("build", "Error Code 4: Internal Error (a cannot be used as a shape tensor)", "limit"),
        ("build", "Error Code 4: Internal Error (kOPT values violate shape constraints)", "defect"),
        ("build", "Error Code 2: Internal Error (tensor volume exceeds the limit)", "limit"),
        ("build", "Error Code 2: Internal Error (n has no runners that implement it)", "limit"),
        ("build", "Error Code 10: Internal Error (Could not find any implementation)", "defect"),
        ("build", NO_INT8, "setting"),
        ("build", "Internal Error (SymbolAddress for cudnnCreate could not be loaded)", "setting"),
        ("build", NO_INT8.replace("nt8", "nt16").replace("int16", "fp16"), "setting"),
        ("build", "Could not find any implementation due to insufficient workspace.", "setting"),
        ("run", "Error Code 1: Cuda Runtime (an illegal memory access was encountered)", "defect"),
        ("run", "Error Code 2: OutOfMemory (no further information)", "limit"),
        (
            "parse",
            "Assertion failed: axes.is_weights(): Axis input must be an initializer",
            "limit",
        ),
        ("parse", "Invalid Node - n\nError Code 2: Internal Error (Assertion failed.)", "defect"),
        ("parse", "Invalid Node - n\n_Map_base::at", "defect"),
        ("crash", "Segmentation fault (SIGSEGV)", "defect"),
        ("timeout", "no result within 3 s", "defect"),
    ],
)
def test_the_kind_follows_the_code_and_the_wording(stage, message, kind):
    failure = Failure(stage, stage if stage in ("build", "run") else "parse", message)
    assert failure_kinds.kind_of(failure, has_culprit=False) == kind


@pytest.mark.parametrize("setting", failure_kinds._SETTINGS.values(), ids=lambda each: each.flag)
def test_each_flag_that_is_advised_gives_its_option(setting):
    ((name, value),) = setting.options.items()
    words = ["m", setting.flag, *["--fp16", "--useDLACore=0"] * (name == "gpu_fallback")]
    given = getattr(building.target(parsers.run_parser().read(words)), name)
    assert given == ("16384" if name == "workspace" else value)


def assert_told_as(kind, report, folder):
    data, is_defect = json.loads(report.to_json()), kind == "defect"
    assert (data["verdict"], data["findings"][0]["kind"]) == ("fails", kind)
    for words in (data["next_step"], report._repr_html_()):
        assert ("bug report" in words, "no defect" in words) == (is_defect, not is_defect)
    saved = tb.Reproducer.load(report.reproducer.save(folder / "first")).save(folder / "again")
    assert ("no defect" in (saved / "bug_report.md").read_text()) != is_defect


def test_a_real_defect_gets_a_bug_report(rtx, tmp_path):
    assert_told_as("defect", bisect_case("if_transpose_resize", **ONLY_LOCATE), tmp_path)


@pytest.mark.parametrize(
    "case", ["strided_dilated_deconv3d", "loop_growing_tokens", "resize_antialias"]
)
def test_a_real_limit_gets_none(rtx, case, tmp_path):
    assert_told_as("limit", bisect_case(case, **ONLY_LOCATE), tmp_path)


def assert_lacks(report, option, flag):
    data = json.loads(report.to_json())
    assert (report.verdict, report.culprit, len(report.causes)) == ("fails", None, 1)
    assert data["findings"][0]["kind"] == "setting"
    assert data["findings"][0]["setting"] == {"option": option, "flag": flag}
    assert option in text(report) and flag in text(report) and "bug report" not in text(report)
    assert report.builds <= 4  # Idle workers may have started ahead.


def test_a_missing_flag_blames_no_node():
    assert_lacks(tb.bisect(chain(), target=failing_with(NO_INT8)), "int8=True", "--int8")


def test_a_real_workspace_that_is_too_small(rtx):
    report = bisect_case("efficientnet_conv_pair", target=tb.TensorRT(workspace="1K"))
    assert_lacks(report, "workspace='16G'", "--memPoolSize=workspace:16384")


def test_a_setting_that_does_not_help_is_not_advised(rtx):
    def tiny_workspace(builder, network, config):
        import tensorrt_rtx as trt

        config.set_memory_pool_limit(trt.MemoryPoolType.WORKSPACE, 1024)

    target = tb.TensorRT(configure=tiny_workspace)
    report = bisect_case("efficientnet_conv_pair", target=target, **ONLY_LOCATE)
    assert report.culprit.op_type == "Conv" and "--memPoolSize" not in text(report)


@pytest.mark.gpu
def test_a_quantised_model_without_the_int8_flag(tensorrt):
    if not tensorrt.startswith("TensorRT 8"):
        pytest.skip("needs TensorRT 8")
    target = tb.TensorRT(tactic_sources=["-CUDNN"])
    assert_lacks(bisect_case("qdq_depthwise_bn_swish", target=target), "int8=True", "--int8")


def test_a_probe_names_the_setting(tmp_path):
    report = tb.probe(chain(), target=failing_with(NO_INT8))
    assert_told_as("setting", report, tmp_path)
    assert "int8=True" in (tmp_path / "again/bug_report.md").read_text()


def test_a_limit_is_reported_only_where_an_earlier_release_lacked_it():
    limited = failing_with("this is not supported")
    assert "no defect" in str(tb.versions(chain(2), targets=[limited]))
    assert "Report it" in str(tb.versions(chain(2), targets=[targets.healthy, limited]))
