"""Find a change with which the whole model agrees or, failing that, run it in parts."""

from trt_bisect.search.workarounds.fallback import fall_back
from trt_bisect.search.workarounds.rounds import work_around
