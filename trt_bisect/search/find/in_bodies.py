"""Search the bodies that a build and run of the whole model says nothing of.

Those are the branches that no sample takes, and the bodies of a node that the target refuses.
Each is searched as a model of its own, and what is found there is put down to its holder.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from onnx import NodeProto

from trt_bisect.graph import Graph, walk
from trt_bisect.judge import Effect, Obstacle, Tolerance
from trt_bisect.loading.case import Case
from trt_bisect.search.cut import Reducer
from trt_bisect.search.fault import Whole
from trt_bisect.search.find.faults import find_faults, find_wrong_values
from trt_bisect.search.findings import Findings
from trt_bisect.search.locate import Failures
from trt_bisect.search.locate.rest import blames_an_input
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import TestCase
from trt_bisect.search.subgraph.bodies import Untaken, has_operands, opened_bodies, untaken

_MOST_SEARCHED = 16


def search_bodies(whole: Whole, findings: Findings) -> None:
    """Add the faults in such bodies to `findings`."""
    session = whole.oracle.session
    if any(each.best.blame.is_set_up for each in findings.reducers):
        return
    refused = search_refused(whole, findings, findings.reducers)
    if not session.case.is_only_as_given and not session.target.capabilities.cannot_run:
        _search_untaken(whole, refused, findings)


def find_postponed(whole: Whole, findings: Findings) -> None:
    """Trace the failures that were left until after the remedy, also inside their bodies."""
    if findings.postponed:
        known = findings.reducers
        Failures(whole, findings).resume()
        search_refused(whole, findings, (each for each in findings.reducers if each not in known))


def search_refused(whole: Whole, findings: Findings, among: Iterable[Reducer]) -> set[int]:
    """Search the bodies of these faults' failing nodes for further failures, and give the nodes."""
    cutter, graph = whole.oracle.cutter, whole.oracle.cutter.graph
    failing = [x for x in among if x.best.trial.failure and not x.confirmed.cutter.holders]
    places = {index for each in failing for index in findings.places(each)}
    holders = {index for index in places if walk.holds_nodes(graph.model, graph.nodes[index])}
    closed = []
    for number, index in enumerate(sorted(holders)):
        holder = graph.nodes[index]
        has_values = has_operands(cutter, index)
        cases = opened_bodies(cutter, index) if has_values and number < _MOST_SEARCHED else [None]
        for case in cases:
            inner = case and _searched(case, whole.oracle.session, is_refused=True)
            if not inner or inner.facts.is_partial or inner.facts.flaw:
                closed.append(holder.name)
            for reducer in inner.reported if inner else ():
                assert inner
                _list_failure(reducer, inner, holder, findings)
    if closed:
        findings.incomplete(f"More nodes may fail inside {list(dict.fromkeys(closed))}.")
    return holders


def _list_failure(reducer: Reducer, inner: Findings, holder: NodeProto, findings: Findings) -> None:
    """List a failure inside a node if it is a new one, or if the node is blamed for it so far."""
    fault = reducer.best
    if not (failure := fault.trial.failure) or fault.culprit is None or blames_an_input(failure):
        return
    same = findings.failing_like(fault)
    is_holders = (
        same and not same.confirmed.cutter.holders and same.confirmed.blame.node == holder.name
    )
    if same and not is_holders:
        findings.also_at(same, inner.names(reducer), instead_of=holder.name)
        return
    _take(reducer, inner, holder, "behind", findings)
    if same:
        findings.lies_in(reducer, same)
        findings.also_at(reducer, set(findings.names(same)) - {holder.name})


def _search_untaken(whole: Whole, refused: set[int], findings: Findings) -> None:
    """Search each body that no sample runs for wrong values.

    A subgraph that fails leaves its body unchecked, since the cut may be all that makes it fail.
    """
    session, unchecked = whole.oracle.session, list[str]()
    for number, (holder, body) in enumerate(_untaken(whole, refused, findings)):
        session.target.progress.enter("Checking other branches")
        case = body.test_case if number < _MOST_SEARCHED else None
        inner = case and _searched(case, session)
        faults = [x for x in inner.reducers if x.best.verdict == "wrong"] if inner else []
        is_run = (body.node.name, body.body) in findings.facts.bodies_run
        words = body.in_words
        if not inner or not (faults or inner.facts.verdict in ("match", "rounding")):
            unchecked += [] if is_run else [words]
            continue
        if not is_run:
            findings.note(f"No input runs {words}, so it was checked as a subgraph.")
        # The subgraph has nodes of the main graph too, which may have been found at fault already.
        outer = (each.best for each in findings.reducers if not each.best.cutter.holders)
        known = {each.blame.node for each in outer}
        for reducer in (each for each in faults if each.best.blame.node not in known):
            _take(reducer, inner, holder, "behind" if is_run else "untaken", findings)
    if unchecked:
        listed = ", ".join(unchecked[:_MOST_SEARCHED])
        findings.incomplete(f"No input runs {listed}, nor could a subgraph be checked instead.")
        obstacle = findings.facts.obstacle or Obstacle.BRANCH_NOT_RUN
        findings.record(obstacle=obstacle, detail=unchecked[0])


def _untaken(
    whole: Whole, refused: set[int], findings: Findings
) -> Iterator[tuple[NodeProto, Untaken]]:
    cutter, graph = whole.oracle.cutter, whole.oracle.cutter.graph
    # The outputs for the made-up samples have been judged, unless the user's own were wrong.
    is_own = findings.facts.sample < len(whole.oracle.session.case.samples)
    reached = () if whole.trial.wrong and is_own else findings.facts.bodies_run
    for index in sorted(graph.in_use() - refused):
        yield from ((graph.nodes[index], body) for body in untaken(cutter, index, reached))


def _searched(case: TestCase, outer: Session, *, is_refused: bool = False) -> Findings:
    """Search a body for wrong values or, if its holder is refused, for any fault."""
    own = Case(Graph(case.model), [case.inputs], list(case.profiles), [])
    findings = Findings(session := replace(outer, case=own, tolerance=Tolerance()))
    if not is_refused:
        find_wrong_values(session, findings)
    elif whole := find_faults(session, findings):
        search_refused(whole, findings, findings.reducers)
    return findings


def _take(
    reducer: Reducer, inner: Findings, holder: NodeProto, effect: Effect, findings: Findings
) -> None:
    """List a fault of a body among the model's own."""
    holders = {node.name: holder for node in reducer.best.cutter.graph.nodes}
    findings.take(reducer, inner, holders, effect)
