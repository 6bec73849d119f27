"""Search a patched model, or a part, for the faults that it still has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from onnx import ModelProto

from trt_bisect.graph import Graph
from trt_bisect.judge import Tolerance
from trt_bisect.loading.case import Case
from trt_bisect.search.fault import Fault, Whole
from trt_bisect.search.find import find_faults
from trt_bisect.search.findings import Findings
from trt_bisect.search.session import Session, Steps
from trt_bisect.tensors import Profile, Tensors

# Each as it was found in the model's own graph, with all its places.
Faults: TypeAlias = dict[Fault, Sequence[int]]


def faults_of(findings: Findings) -> Faults:
    """Give the faults to mend, without further failures in a node that is mended as a whole."""
    faults = {each.best.origin or each.best: findings.places(each) for each in findings.reducers}
    return {
        x: at
        for x, at in faults.items()
        if not (x.cutter.holders and x.evidence.effect == "behind")
    }


def search_in(
    model: ModelProto,
    samples: Sequence[Tensors],
    profiles: Sequence[Profile],
    session: Session,
) -> tuple[Whole | None, Findings]:
    case = Case(Graph(model), list(samples), list(profiles), [])
    steps = Steps(shrink_nodes=False, shrink_tensors=False, workaround=False, neutral=False)
    inner = replace(session, case=case, tolerance=Tolerance(), steps=steps)
    whole = find_faults(inner, findings := Findings(inner))
    return whole, findings


def nodes_at_fault(fault: Fault, places: Sequence[int]) -> list[str]:
    """Name the nodes of the main graph that have the fault, or whose bodies or functions do."""
    cutter, culprit = fault.cutter, fault.users_node
    others = (cutter.holders.get(x.name, x) for x in map(cutter.graph.nodes.__getitem__, places))
    return list(dict.fromkeys(each.name for each in (culprit, *others) if each))
