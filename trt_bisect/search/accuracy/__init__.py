"""Measure what a narrow type costs the outputs, and keep the fewest nodes wide that win it back."""

from trt_bisect.search.accuracy.converting import (
    beside_fp32,
    compiling_fp32,
    described,
    with_wide_nodes,
)
from trt_bisect.search.accuracy.goal import Goal
from trt_bisect.search.accuracy.measure import measure_accuracy
from trt_bisect.search.accuracy.repair import repair
