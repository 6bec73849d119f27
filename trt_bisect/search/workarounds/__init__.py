"""Find a change with which the whole model agrees."""

from trt_bisect.search.workarounds.proof import work_around
