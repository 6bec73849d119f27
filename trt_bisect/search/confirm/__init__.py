"""Run the experiments that may back a culprit. Each gives its own piece of evidence."""

from trt_bisect.search.confirm.confirm import PASSES_WITHOUT_CULPRIT, CutAgain, confirm
from trt_bisect.search.confirm.controls import passes_when_static, passing_float_type
