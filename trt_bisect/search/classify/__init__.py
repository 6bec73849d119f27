"""Gather the evidence that tells a defect from overflow, rounding or a wrong reference."""

from trt_bisect.search.classify.assess import Assessor
from trt_bisect.search.classify.faults import classify
from trt_bisect.search.classify.onset import with_onset
from trt_bisect.search.classify.outputs import classify_outputs, in_detail
from trt_bisect.search.classify.scales import check_scales
