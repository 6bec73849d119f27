"""Cut a failing test case down to a subgraph. A pass is a function that offers sets of nodes."""

from trt_bisect.search.cut.passes import reduce_by_cuts
from trt_bisect.search.cut.reducer import Reducer
