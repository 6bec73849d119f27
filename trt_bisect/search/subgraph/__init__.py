"""Cut a runnable test case out of a model, with its values, types and shape ranges."""

from trt_bisect.search.subgraph.cutter import Cutter, Subgraph, TestCase
from trt_bisect.search.subgraph.gaps import lacks_op, values_around_gaps
from trt_bisect.search.subgraph.inlined import inlined
from trt_bisect.search.subgraph.past_gaps import declared_past_gaps
from trt_bisect.search.subgraph.samples import samples_at, shape_samples
