"""Check a model and trace all its faults. It may be a body, a patched model or a part."""

from trt_bisect.search.find.around_gaps import Remainder, remainder_of
from trt_bisect.search.find.faults import checked, find_faults, trace_faults
from trt_bisect.search.find.in_bodies import find_postponed, search_bodies
