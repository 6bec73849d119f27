"""Make a confirmed test case smaller by editing it, and fit to be saved."""

from trt_bisect.search.reduce.edits import finish, reduce_by_edits
