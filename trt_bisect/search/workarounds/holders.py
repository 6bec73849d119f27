"""A fault inside an If or a Loop is mended at the node of the main graph that holds it."""

from dataclasses import replace

from trt_bisect.graph import walk
from trt_bisect.judge.evidence import Marking, Removal
from trt_bisect.search.fault import Fault, Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.workarounds.behind import Faults, faults_of, nodes_at_fault


def at_holders(whole: Whole, findings: Findings) -> tuple[Faults, set[str]]:
    """Give the faults, each at its holder if that alone shows it, and their culprits' ops."""
    confirmed = (each.confirmed for each in findings.reducers)
    ops = {x.cutter.graph.op(x.culprit) for x in confirmed if x.culprit is not None}
    graph, faults = whole.oracle.cutter.graph, Faults()
    for fault, places in faults_of(findings).items():
        if lifted := _lifted(fault, whole):
            faults[lifted] = [graph.position(name) for name in nodes_at_fault(fault, places)]
        else:
            faults[fault] = places
    return faults, ops


def _lifted(fault: Fault, whole: Whole) -> Fault | None:
    cutter, holder = whole.oracle.cutter, fault.users_node
    if (
        not fault.cutter.holders
        or fault.verdict != "wrong"
        or not holder
        or not any(walk.bodies(holder))
    ):
        return None
    oracle = replace(whole.oracle, tries=fault.oracle.tries)
    if not (trial := oracle.failing(cutter.runnable([cutter.graph.position(holder.name)]))):
        return None
    blamed = {"removal": Removal(holder.name, "alone"), "marking": Marking(), "stand_ins": None}
    return replace(fault, oracle=oracle, trial=trial).knowing(**blamed)
