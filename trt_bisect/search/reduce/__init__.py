"""Make a failing test case smaller. A pass is a function that offers candidates."""

from trt_bisect.search.reduce.controls import passes_when_static, run_control
from trt_bisect.search.reduce.cuts import reduce_by_cuts, small_windows
from trt_bisect.search.reduce.edits import finish, reduce_by_edits
from trt_bisect.search.reduce.reducer import Reducer
from trt_bisect.search.reduce.runs import in_runs
