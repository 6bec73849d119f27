"""Gather the evidence that tells a defect from overflow, rounding or a wrong reference."""

from trt_bisect.search.classify.faults import classify, has_unknown_scales
from trt_bisect.search.classify.onset import with_onset
from trt_bisect.search.classify.outputs import (
    agreeing,
    classify_outputs,
    in_detail,
    with_second_opinion,
)
from trt_bisect.search.classify.scales import check_scales
