"""Search a patched model, or a part, for the faults that it still has."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

from onnx import ModelProto, NodeProto

from trt_bisect.graph import Graph
from trt_bisect.judge import Tolerance
from trt_bisect.judge.failures import got_further
from trt_bisect.loading.case import Case
from trt_bisect.search.fault import Fault, Whole
from trt_bisect.search.find import find_faults
from trt_bisect.search.findings import Findings
from trt_bisect.search.locate.rest import blames_an_input
from trt_bisect.search.session import Session
from trt_bisect.tensors import Profile, Tensors

# Each as it was found in the model's own graph, with all its places.
Faults: TypeAlias = dict[Fault, Sequence[int]]


def faults_of(findings: Findings) -> Faults:
    """Give the faults to mend, without further failures in a node that is mended as a whole."""
    faults = {each.confirmed: findings.places(each) for each in findings.reducers}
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
    steps = replace(session.steps, workaround=False)
    inner = replace(session, case=case, tolerance=Tolerance(), steps=steps)
    whole = find_faults(inner, findings := Findings(inner))
    return whole, findings


def list_faults(inner: Findings, findings: Findings) -> None:
    """List among the model's own faults those of a part or a patched model that are new.

    One that needs a node of ours is not the user's, nor is a failure that may come of cutting.
    """
    graph = findings.oracle.cutter.graph
    users = {node.name: node for node in graph.nodes}

    def is_users(node: NodeProto) -> bool:
        own = users.get(node.name)
        return own is not None and (own.op_type, own.attribute) == (node.op_type, node.attribute)

    for reducer in inner.reducers:
        fault, failure = reducer.best, reducer.best.trial.failure
        nodes = [fault.cutter.graph.nodes[i] for i in fault.cutter.real_nodes(fault.nodes)]
        names = [name for name in (fault.blame.node, *inner.names(reducer)) if name in users]
        listed = {n for x in findings.reducers for n in (x.best.blame.node, *findings.names(x))}
        is_ours = not all(map(is_users, nodes)) or (failure and _may_be_of_cut(fault, findings))
        if fault.culprit is None or is_ours or listed.issuperset(names):
            continue
        if same := findings.cause_of(fault):
            findings.also_at(same, filter(None, names))
        else:
            findings.take(reducer, inner, users, "behind")


def _may_be_of_cut(fault: Fault, findings: Findings) -> bool:
    """Say whether a failure blames an input, or lies where the user's own model got past."""
    whole, graph, failure = findings.facts.whole, findings.oracle.cutter.graph, fault.trial.failure
    if not whole or not whole.failure or not failure or got_further(whole.failure, failure):
        return True
    # Only a parser takes the nodes in their order.
    is_passed = failure.phase == "parse" and graph.named(fault.blame.node or "") < [
        whole.failure.node or 0
    ]
    return is_passed or blames_an_input(failure)


def nodes_at_fault(fault: Fault, places: Sequence[int]) -> list[str]:
    """Name the nodes of the main graph that have the fault, or whose bodies or functions do."""
    cutter, culprit = fault.cutter, fault.users_node
    others = (cutter.holders.get(x.name, x) for x in map(cutter.graph.nodes.__getitem__, places))
    return list(dict.fromkeys(each.name for each in (culprit, *others) if each))
