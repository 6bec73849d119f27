"""Run the untouched model on both sides. `compare` and `sweep` consist of this step alone."""

from trt_bisect.search.check.empty_outputs import require_values
from trt_bisect.search.check.given_outputs import check_outputs
from trt_bisect.search.check.model import (
    FirstRun,
    add_samples,
    check,
    check_values,
    first_run,
    prepare,
)
from trt_bisect.search.check.other_branches import in_other_branches
from trt_bisect.search.check.probe import probe_subgraph
from trt_bisect.search.check.samples import choose
from trt_bisect.search.check.sweep import Swept, sweep_shapes
