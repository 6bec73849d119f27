"""Run the experiments on a test case. What they add up to is for `judge.verdict` to say."""

import math
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from trt_bisect.judge.evidence import Doubt, Repeats, StandIns
from trt_bisect.judge.verdict import passes_without_culprit, too_weak
from trt_bisect.search.confirm import experiments
from trt_bisect.search.confirm.controls import (
    needs_shared_operand,
    passes_when_static,
    with_serving_controls,
)
from trt_bisect.search.confirm.readers import try_other_readers
from trt_bisect.search.confirm.set_up import check_set_up
from trt_bisect.search.fault import Fault
from trt_bisect.search.oracle import Answer
from trt_bisect.search.subgraph import Subgraph

_CHANCE_OF_FALSE_PASS = 1e-3
_MOST_TRIES = 25
# One pass by luck would put the blame on the wrong node.
PASSES_WITHOUT_CULPRIT = 5


class CutAgain(NamedTuple):
    """Sends a test case back to be cut: it comes and goes, or fails without its suspect too."""

    fault: Fault


def confirm(start: Fault, *, is_cut: bool = False) -> Fault | CutAgain:
    """Give the fault with its evidence. `is_cut` says that it has been sent back and cut before."""
    session, beside = start.oracle.session, start.oracle.session.schedule.beside
    if session.evaluator and not start.trial.failure:
        session.evaluator.runner.start()
    session.target.progress.enter("Confirming")
    # With one suspect, a larger test case has been through all this.
    passes = 1 if len(start.suspects) == 1 and not is_cut else PASSES_WITHOUT_CULPRIT
    fault = experiments.with_fewest_profiles(
        replace(start, oracle=replace(start.oracle, is_proof=True))
    )
    fault = fault.knowing(size=len(fault.cutter.main_nodes(fault.nodes)))
    suspect, _ = fault.suspect_and_rest()
    with (
        beside(partial(experiments.mark_inside, fault)) as marked,
        beside(partial(try_other_readers, fault, suspect)) as other_readers,
        beside(partial(passes_when_static, fault)) as is_static_right,
        beside(partial(check_set_up, fault)) as set_up,
        beside(partial(experiments.remove_suspect, fault, passes)) as removed,
    ):
        if not (repeats := fault.evidence.repeats):
            repeats, log = experiments.repeat(fault)
            fault = replace(fault, trial=replace(fault.trial, log=log)).knowing(repeats=repeats)
            if (tries := _tries_for(repeats) or fault.oracle.tries) > 1 and not is_cut:
                return CutAgain(replace(fault, oracle=replace(fault.oracle, tries=tries)))
        removal, smaller = removed()
        if smaller:
            return CutAgain(fault.with_trial(smaller))
        marking, shown = marked()
        fault = replace(fault, trial=shown or fault.trial).knowing(removal=removal, marking=marking)
        if not repeats.was_only_once:
            fault = with_serving_controls(fault.knowing(needs_dynamic_shape=is_static_right()))
        if not too_weak(fault.evidence) and removal.outcome != "named":
            fault = fault.knowing(set_up=set_up())
            if fault.culprit is not None and fault.trial.failure:
                fault = _with_failure_controls(fault)
                fault = fault.knowing(needs_shared_operand=needs_shared_operand(fault))
            elif fault.culprit is not None and passes_without_culprit(fault.evidence):
                is_same = fault.culprit == suspect
                found = other_readers() if is_same else try_other_readers(fault, fault.culprit)
                fault = _past_readers(fault, found) if found else fault
    return fault.knowing(needed=list(_needed(fault)))


def _with_failure_controls(fault: Fault) -> Fault:
    """Check that no other node could take the culprit's place, or that a lone one still fails."""
    if fault.evidence.size > 1:
        return fault.knowing(stand_ins=experiments.try_stand_ins(fault))
    if not fault.origin and not fault.evidence.hangs and not experiments.still_fails(fault):
        return fault.knowing(untraced=Doubt.WENT_AWAY)
    return fault


def _past_readers(fault: Fault, stand_ins: StandIns) -> Fault:
    """Blame an earlier node, since the one that writes the wrong output is only its reader."""
    # The error may still begin before the new culprit, if the test case has nodes there.
    has_earlier = fault.evidence.size > len(stand_ins.readers) + 1
    marking = replace(fault.evidence.marking, may_start_earlier=has_earlier)
    return fault.knowing(stand_ins=stand_ins, marking=marking)


def _tries_for(repeats: Repeats) -> int | None:
    """Give how often a subgraph must pass, so that luck leaves no innocent node in."""
    if not repeats.is_flaky or repeats.failed <= 1:
        return None
    misses = 1 - (repeats.failed - 1) / repeats.total
    return min(_MOST_TRIES, math.ceil(math.log(_CHANCE_OF_FALSE_PASS, misses)))


def _needed(fault: Fault) -> Iterator[str]:
    """Name the other nodes without which it is known to pass."""
    real = fault.cutter.real_nodes(fault.nodes)
    for index in real if fault.evidence.is_fully_cut else ():  # Or it would depend on guesses.
        rest = Subgraph(fault.cutter.close(set(real) - {index}))
        if index != fault.culprit and fault.oracle.answers(rest) == {Answer.CLEAR}:
            yield fault.cutter.graph.nodes[index].name
