"""A failure is reported by its cause, not by the noise around it."""

import pytest

from tests.models import ONLY_LOCATE, bisect_case, text
from trt_bisect.portable.cuda import why_no_driver
from trt_bisect.portable.messages import first_cause

SKIPPED = "Error Code: 9: Skipping tactic 0x01 due to exception"
CAUSE = "Error Code 10: Internal Error (Could not find any implementation)"


@pytest.mark.parametrize(
    ("errors", "cause"),
    [([SKIPPED, SKIPPED, CAUSE, "it failed"], CAUSE), ([SKIPPED], SKIPPED), ([], None)],
)
def test_a_skipped_tactic_is_the_cause_only_for_lack_of_another(errors, cause):
    assert first_cause(errors) == cause


def test_a_parse_error_says_nothing_of_a_missing_gpu(rtx):
    report = bisect_case("uint8_transpose_before_cast", **ONLY_LOCATE)
    assert (report.stage, report.culprit.name) == ("parse", "to_nchw")
    assert "has type UInt8" in text(report) and "cudaError" not in text(report)


def test_an_old_driver_is_not_called_a_missing_one():
    assert why_no_driver(None, "13.0.1") == "no NVIDIA driver was found"
    assert "pip install 'cuda-bindings==12.*'" in why_no_driver(12, "13.0.1")
    assert "too old" not in why_no_driver(13, "12.9.0")
