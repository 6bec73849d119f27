"""Find a change with which the whole model agrees or, failing that, run it in parts."""

from trt_bisect.search.workarounds.applying import Changed
from trt_bisect.search.workarounds.fallback import fall_back
from trt_bisect.search.workarounds.judging import Original, samples_to_prove_on
from trt_bisect.search.workarounds.rounds import work_around
from trt_bisect.search.workarounds.specialising import avoid_specialising
from trt_bisect.search.workarounds.timing import Build, time_remedy, time_side_by_side
