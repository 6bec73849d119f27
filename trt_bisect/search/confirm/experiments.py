"""Experiments on the test case's own nodes."""

from dataclasses import replace

from trt_bisect.judge.evidence import Marking, Removal, Repeats, StandIns
from trt_bisect.search.fault import Fault
from trt_bisect.search.oracle import Answer, Trial, scan
from trt_bisect.search.reduce import Reducer, passes_when_static
from trt_bisect.search.subgraph import Subgraph
from trt_bisect.tensors import identical

_REPEATS = 4
_REPEATS_IF_FLAKY = 12


def repeats_for(fault: Fault) -> int:
    """Give the number of builds in which a fault must show, to count as steady.

    Each build of a hang costs a time-out, and a parser gives the same answer every time. A failure
    to run that only seems steady would hide wrong values, so that takes the most.
    """
    if fault.evidence.hangs or fault.named_node is not None:
        return 2
    failure = fault.trial.failure
    may_hide = failure and not fault.origin and fault.oracle.session.tries_past(failure)
    return _REPEATS_IF_FLAKY if may_hide else _REPEATS


def repeat(reducer: Reducer) -> Repeats:
    """Build it again, first in a fresh worker so that no earlier trial has a hand in it."""
    oracle, first = reducer.best.oracle, reducer.best.trial
    trials = [first, oracle.trials.run(oracle.request(first.subgraph, is_fresh=True))]

    def failed() -> list[Trial]:
        return [each for each in trials if oracle.answer(each) is Answer.SAME]

    if oracle.answer(trials[-1]) is not Answer.SAME:
        oracle.prefetch([])
        oracle.session.target.renew()
    wanted = repeats_for(reducer.best)
    while len(trials) < (wanted if len(failed()) == len(trials) else _REPEATS_IF_FLAKY):
        trials.append(oracle.trials.run(oracle.request(first.subgraph)))
    reducer.keep_trial(replace(first, log=failed()[-1].log))
    results = (each.actual for each in trials if not each.failure)
    builds_differ = not first.failure and not all(identical(x, first.actual) for x in results)
    return Repeats(len(failed()), len(trials), any(x.runs_differ for x in trials), builds_differ)


def still_fails(fault: Fault) -> bool:
    """If the set-up was broken for a while, its control may have passed only by coming last."""
    oracle, tries = fault.oracle, range(max(_REPEATS_IF_FLAKY, fault.oracle.tries))
    trials = (oracle.trials.run(oracle.request(fault.trial.subgraph)) for _ in tries)
    return any(oracle.answer(each) is Answer.SAME for each in trials)


def remove_suspect(reducer: Reducer, passes: int) -> Removal:
    """If the rest fails too, the suspect only passed the fault on, and the next one is tried."""
    fault, nodes = reducer.best, reducer.cutter.graph.nodes
    if fault.named_node is not None:
        return Removal(nodes[fault.named_node].name, "named")
    while True:
        suspect, rest = fault.suspect_and_rest()
        name = None if suspect is None else nodes[suspect].name
        if not rest or suspect in rest:
            return Removal(name, "unknown" if rest else "alone")
        answer, without = fault.oracle.check(Subgraph(rest), passes)
        if answer is not Answer.SAME:
            return Removal(name, "passes" if answer is Answer.CLEAR else "unknown")
        fault = replace(fault, trial=without)
        if fault.cutter.close(rest) == rest:
            reducer.keep(fault)


def mark_inside(reducer: Reducer) -> Marking:
    """The wrong output may only pass on what an inner node got wrong."""
    best, graph, output = reducer.best, reducer.cutter.graph, reducer.best.trial.wrong[0].tensor
    if not best.cutter.markable(best.nodes) or output not in graph.producer:
        return Marking()
    inside, writer = scan(best.oracle, best.trial.subgraph), graph.producer[output]
    if writer in inside.suspects:
        return Marking(writer=graph.nodes[writer].name if inside.suspects[0] == writer else None)
    if inside.suspects and (inner := inside.suspects[0]) in graph.ancestors([writer]):
        marks = [n for n in graph.writes[inner] if n in inside.own and inside.own[n].is_wrong]
        _, shown = best.oracle.check(replace(best.trial.subgraph, marks=tuple(marks)))
        # Marking can cause a fault of its own. It is ours only if the output is still wrong.
        wrong = [each.tensor for each in shown.wrong]
        if output in wrong and wrong[0] in marks and _is_first_again(best, inner):
            reducer.keep_trial(shown)
            return Marking(inner=graph.nodes[inner].name)
    is_clean = bool(inside.own) and not inside.suspects and not inside.unseen
    return Marking(
        hides_fault=is_clean and best.oracle.tries == 1,
        may_start_earlier=len(best.cutter.main_nodes(best.nodes)) > 1,
    )


def _is_first_again(fault: Fault, node: int) -> bool:
    """In a kernel with a race, chance decides which marked tensor is the first to be wrong."""
    scans = (scan(fault.oracle, fault.trial.subgraph) for _ in range(_REPEATS - 1))
    return all(each.suspects[0] == node for each in scans if each.suspects)


def vary_shapes(reducer: Reducer) -> bool:
    """Whether it passes with static shapes. Profiles that it does not need are dropped."""
    oracle, profiles = reducer.best.oracle, reducer.best.test_case.profiles
    subgraph = replace(reducer.best.trial.subgraph, untouched=False)
    if len(profiles) > 1 and (trial := oracle.failing(replace(subgraph, one_profile=True))):
        reducer.keep_trial(trial)
    return passes_when_static(reducer.best)


def try_stand_ins(fault: Fault) -> StandIns:
    """If an Identity can take the last node's place, the failure lies in an earlier one."""
    cutter, real = fault.cutter, fault.cutter.real_nodes(fault.nodes)
    for node in sorted(real, key=lambda index: (index != fault.culprit, -index)):
        rest, answer = cutter.close(set(real) - {node}), Answer.UNKNOWN
        if node not in rest:
            answer, _ = fault.oracle.check(Subgraph(rest, padded=True))
        if answer is Answer.CLEAR or (answer is Answer.UNKNOWN and node == fault.culprit):
            return StandIns(cutter.graph.nodes[node].name)
    return StandIns(None)
