"""Search the bodies that a build and run of the whole model says nothing of.

Those are the branches that no sample takes, and the bodies of a node that the target refuses.
Each is searched as a model of its own, and what is found there is put down to its holder.
"""

from collections.abc import Iterable, Iterator
from dataclasses import replace

from onnx import NodeProto

from trt_bisect.graph import Graph, inline, walk
from trt_bisect.judge import Effect, Obstacle, Tolerance
from trt_bisect.loading.case import Case
from trt_bisect.search.cut import Reducer
from trt_bisect.search.fault import Fault, Whole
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
    """Search the bodies of these faults' failing nodes for further failures, and give the nodes.

    A node that could not be built without a failing one counts too, if its bodies hold a failure.
    """
    graph = whole.oracle.cutter.graph
    failing = [x for x in among if x.best.trial.failure and not x.confirmed.cutter.holders]
    refused = {index for each in failing for index in findings.places(each)}
    nodes = refused.union(*map(graph.named, findings.unchecked))
    holders = sorted(index for index in nodes if walk.holds_nodes(graph.model, graph.nodes[index]))
    gaps: list[str] = []
    for number, index in enumerate(holders):
        name = graph.nodes[index].name
        has_failure, own_gaps = False, [f"inside '{name}'"]
        if number < _MOST_SEARCHED and has_operands(whole.oracle.cutter, index):
            has_failure, own_gaps = _search_holder(whole, index, findings)
        if has_failure or index in refused:
            refused.add(index)
            findings.unchecked = [each for each in findings.unchecked if each != name]
            gaps += own_gaps
    if gaps:
        findings.incomplete(f"More nodes may fail {'; '.join(gaps[:_MOST_SEARCHED])}.")
    return refused.intersection(holders)


def _search_holder(whole: Whole, index: int, findings: Findings) -> tuple[bool, list[str]]:
    """List the failures inside a node. Says whether there is one, and where there may be more."""
    cutter, has_failure, gaps = whole.oracle.cutter, False, []
    outer = {(node.name, *node.output) for node in cutter.graph.nodes}  # A body may reuse a name.
    for words, case in opened_bodies(cutter, index).items():
        if not case:
            gaps.append(f"inside {words}, which the reference cannot run at these sizes")
            continue
        inner = _searched(case, whole.oracle.session, is_refused=True)
        # The subgraph also has the nodes around the body that could not be cut away from it.
        nodes = case.model.graph.node
        around = {node.name for node in nodes if (node.name, *node.output) in outer}
        own = {nodes[number].name for number in inline.added(around, case.model)}
        if _may_lack_failures(inner) or own.intersection(inner.unchecked):
            gaps.append(f"inside {words}")
        for reducer in [each for each in inner.reported if _fails_among(each.best, own)]:
            has_failure = True
            _list_failure(reducer, inner, cutter.graph.nodes[index], findings)
    return has_failure, gaps


def _may_lack_failures(inner: Findings) -> bool:
    facts, culprits = inner.facts, [each.best.culprit for each in inner.reported]
    is_untraced = facts.whole and facts.whole.failure and (not culprits or None in culprits)
    return bool(facts.is_partial or facts.flaw or is_untraced)


def _fails_among(fault: Fault, names: set[str]) -> bool:
    failure, node = fault.trial.failure, fault.users_node
    return bool(failure and not blames_an_input(failure) and node and node.name in names)


def _list_failure(reducer: Reducer, inner: Findings, holder: NodeProto, findings: Findings) -> None:
    """List a failure inside a node, in place of that node's own if it is the same."""
    alike, twin = findings.failing_like(reducer.confirmed), findings.cause_of(reducer.confirmed)
    outer = (each for each in alike if not each.confirmed.cutter.holders)
    own = next((each for each in outer if each.confirmed.blame.node == holder.name), None)
    for each in (x for x in alike if x is not own):
        findings.also_at(each, inner.names(reducer) if each is twin else (), instead_of=holder.name)
    if own or not twin:
        _take(reducer, inner, holder, "behind", findings)
    if own:
        findings.lies_in(reducer, own)
        findings.also_at(reducer, set(findings.names(own)) - {holder.name})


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
