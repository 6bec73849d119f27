"""Find a subgraph that goes wrong, for each independent fault."""

from collections.abc import Iterator

from trt_bisect.search.fault import Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.locate.aim import unfused_request
from trt_bisect.search.locate.failures import Failures
from trt_bisect.search.locate.in_bodies import search_bodies
from trt_bisect.search.locate.overflow import overflows_as_a_whole
from trt_bisect.search.locate.replay import Replay
from trt_bisect.search.locate.wrong_values import WrongValues, early_requests
from trt_bisect.search.reduce import Reducer


def locate(whole: Whole, replay: Replay, findings: Findings) -> Iterator[Reducer]:
    """A Reducer for each fault. The caller confirms it before asking for the next.

    Its effect on the user's model is then recorded, and the rest is searched without it.
    """
    if whole.trial.failure:
        return Failures(whole, findings).each()
    return WrongValues(whole, replay, findings).each()
