"""The order of the experiments. What they add up to is for `judge.verdict` to say."""

import math
from collections.abc import Iterator
from dataclasses import replace

from trt_bisect.judge.evidence import Doubt, Marking, Repeats
from trt_bisect.judge.verdict import passes_without_culprit, too_weak
from trt_bisect.search.confirm import experiments
from trt_bisect.search.confirm.readers import try_other_readers
from trt_bisect.search.confirm.set_up import check_set_up
from trt_bisect.search.fault import Fault
from trt_bisect.search.oracle import Answer, Request, first_request
from trt_bisect.search.reduce import Reducer, reduce_by_cuts
from trt_bisect.search.subgraph import Subgraph

_CHANCE_OF_FALSE_PASS = 1e-3
_MOST_TRIES = 25
# One pass by luck would put the blame on the wrong node.
PASSES_WITHOUT_CULPRIT = 5


def confirm(reducer: Reducer) -> Fault:
    """An experiment may come upon a better test case, which the Reducer then keeps."""
    start = reducer.best
    session, failure = start.oracle.session, start.trial.failure
    if session.evaluator and not failure:
        session.evaluator.runner.start()
    session.target.progress.enter("Confirming")
    # With one suspect, a larger test case has been through all this.
    passes = 1 if len(start.suspects) == 1 else PASSES_WITHOUT_CULPRIT
    reducer.keep(replace(start, oracle=replace(start.oracle, is_proof=True)))
    start.oracle.trials.prefetch(_likely_requests(reducer.best, passes))
    repeats = experiments.repeat(reducer)
    if (tries := _tries_for(repeats) or start.oracle.tries) > 1:
        reducer.keep(replace(reducer.best, oracle=replace(reducer.best.oracle, tries=tries)))
        reduce_by_cuts(reducer)
    removal = experiments.remove_suspect(reducer, passes)
    if reducer.nodes != start.nodes:
        reduce_by_cuts(reducer)
        removal = experiments.remove_suspect(reducer, PASSES_WITHOUT_CULPRIT)
        repeats = experiments.repeat(reducer)
    evidence = replace(
        reducer.best.evidence,
        repeats=repeats,
        removal=removal,
        marking=Marking() if failure else experiments.mark_inside(reducer),
        needs_dynamic_shape=not repeats.was_only_once and experiments.vary_shapes(reducer),
        size=len(reducer.cutter.main_nodes(reducer.nodes)),
    )
    found = replace(reducer.best, evidence=evidence)
    if not too_weak(evidence) and removal.outcome != "named":
        found = found.knowing(set_up=check_set_up(found))
        if failure and found.culprit is not None:
            if evidence.size > 1:
                found = found.knowing(stand_ins=experiments.try_stand_ins(found))
            elif not found.origin and not evidence.hangs and not experiments.still_fails(found):
                found = found.knowing(untraced=Doubt.WENT_AWAY)
        elif found.culprit is not None and passes_without_culprit(found.evidence):
            found = _past_readers(found)
    start.oracle.prefetch([])
    return found.knowing(needed=list(_needed(found)))


def _past_readers(fault: Fault) -> Fault:
    """Blame an earlier node, if the one that writes the wrong output is only its reader."""
    if not (stand_ins := try_other_readers(fault)):
        return fault
    # The error may still begin before the new culprit, if the test case has nodes there.
    has_earlier = fault.evidence.size > len(stand_ins.readers) + 1
    marking = replace(fault.evidence.marking, may_start_earlier=has_earlier)
    return fault.knowing(stand_ins=stand_ins, marking=marking)


def _tries_for(repeats: Repeats) -> int | None:
    """With a flaky fault, a subgraph may have passed by luck and left an innocent node in."""
    if not repeats.is_flaky or repeats.failed <= 1:
        return None
    misses = 1 - (repeats.failed - 1) / repeats.total
    return min(_MOST_TRIES, math.ceil(math.log(_CHANCE_OF_FALSE_PASS, misses)))


def _likely_requests(fault: Fault, passes: int) -> Iterator[Request]:
    """What a steady fault needs from here on. None of it depends on the rest."""
    oracle, subgraph = fault.oracle, fault.trial.subgraph
    if fault.evidence.hangs:
        return
    yield oracle.request(subgraph, is_fresh=True)
    yield from [oracle.request(subgraph)] * (experiments.repeats_for(fault) - 2)
    suspect, rest = fault.suspect_and_rest()
    if suspect not in rest and fault.named_node is None:
        yield from oracle.requests([Subgraph(rest)], passes)
    if not oracle.failure and fault.cutter.markable(fault.nodes):
        yield first_request(oracle, subgraph)
    if fault.test_case.profiles:
        yield from oracle.requests([replace(subgraph, untouched=False, static=True)])


def _needed(fault: Fault) -> Iterator[str]:
    """The other nodes without which it is known to pass."""
    real = fault.cutter.real_nodes(fault.nodes)
    for index in real:
        rest = Subgraph(fault.cutter.close(set(real) - {index}))
        if index != fault.culprit and fault.oracle.answers(rest) == {Answer.CLEAR}:
            yield fault.cutter.graph.nodes[index].name
