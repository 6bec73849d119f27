"""Keep a `match` from resting on outputs that hold no values, as when nothing is detected."""

from trt_bisect.graph.shaping import SHAPED_BY_DATA
from trt_bisect.judge import Obstacle
from trt_bisect.loading.case import Case
from trt_bisect.search.findings import Findings


def require_values(case: Case, findings: Findings) -> None:
    """Record an obstacle if no sample selects anything for an output that others could fill."""
    graph, results = case.graph, findings.facts.outputs_of_all
    if findings.facts.verdict != "match" or case.is_only_as_given or not results:
        return
    selecting = (index for index in graph.in_use() if graph.op(index) in SHAPED_BY_DATA)
    after = graph.descendants(selecting)
    every = [*results, *(each.expected for each in case.made_up if each.expected)]
    for name in (name for name in graph.outputs if graph.producer.get(name) in after):
        if all(name in each and not each[name].size for each in every):
            findings.record(obstacle=Obstacle.EMPTY_OUTPUT, detail=f"'{name}'")
            return
