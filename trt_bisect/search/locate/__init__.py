"""Find and trace a subgraph that goes wrong, for each independent fault."""

from trt_bisect.search.fault import Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.locate.failures import Failures
from trt_bisect.search.locate.head_start import HeadStart, for_wrong_outputs
from trt_bisect.search.locate.overflow import overflows_as_a_whole
from trt_bisect.search.locate.seams import first_reaching_seam
from trt_bisect.search.locate.wrong_values import WrongValues


def locate(whole: Whole, findings: Findings, head_start: HeadStart) -> None:
    """Add each fault to the findings, confirmed and with its effect on the user's model."""
    if whole.trial.failure:
        Failures(whole, findings).search()
    else:
        WrongValues(whole, findings).search(head_start)
