"""Experiments on the test case's own nodes."""

from dataclasses import replace
from functools import partial

from trt_bisect.judge.evidence import Marking, Removal, Repeats, StandIns
from trt_bisect.search.fault import Fault
from trt_bisect.search.oracle import Answer, Trial, scan
from trt_bisect.search.subgraph import Subgraph
from trt_bisect.tensors import identical

_REPEATS = 4
_REPEATS_IF_FLAKY = 12


def _repeats_for(fault: Fault) -> int:
    """Give the number of builds in which a fault must show, to count as steady.

    Each build of a hang costs a time-out, and a parser gives the same answer every time. A failure
    to run that only seems steady would hide wrong values, so that takes the most.
    """
    if fault.evidence.hangs or fault.named_node is not None:
        return 2
    failure = fault.trial.failure
    may_hide = failure and not fault.origin and fault.oracle.session.tries_past(failure)
    return _REPEATS_IF_FLAKY if may_hide else _REPEATS


def repeat(fault: Fault) -> tuple[Repeats, str]:
    """Build it again, and give the log of the last build that failed.

    The first is in a fresh worker, so that no earlier trial has a hand in it.
    """
    oracle, first, schedule = fault.oracle, fault.trial, fault.oracle.session.schedule

    def again(count: int) -> list[Trial]:
        return schedule.each([oracle.request(first.subgraph)] * count, oracle.trials.run)

    def failed() -> list[Trial]:
        return [each for each in trials if oracle.answer(each) is Answer.SAME]

    with schedule.beside(lambda: again(_repeats_for(fault) - 2)) as others:
        trials = [first, oracle.trials.run(oracle.request(first.subgraph, is_fresh=True))]
        if is_fresh_wrong := oracle.answer(trials[-1]) is Answer.SAME:
            trials += others()
    if not is_fresh_wrong:
        oracle.session.target.renew()
    if len(failed()) < len(trials):
        trials += again(_REPEATS_IF_FLAKY - len(trials))
    results = (each.actual for each in trials if not each.failure)
    builds_differ = not first.failure and not all(identical(x, first.actual) for x in results)
    runs_differ = any(each.runs_differ for each in trials)
    return Repeats(len(failed()), len(trials), runs_differ, builds_differ), failed()[-1].log


def still_fails(fault: Fault) -> bool:
    """Build it once more after its control, which may have passed only by coming last."""
    oracle, tries = fault.oracle, range(max(_REPEATS_IF_FLAKY, fault.oracle.tries))
    trials = (oracle.trials.run(oracle.request(fault.trial.subgraph)) for _ in tries)
    return any(oracle.answer(each) is Answer.SAME for each in trials)


def remove_suspect(fault: Fault, passes: int) -> tuple[Removal, Trial | None]:
    """Build it without its suspect, and give a smaller cut too if that still fails.

    The suspect then only passed the fault on. If no cut can leave it out, the next one is tried.
    """
    nodes = fault.cutter.graph.nodes
    if fault.named_node is not None:
        return Removal(nodes[fault.named_node].name, "named"), None
    while True:
        suspect, rest = fault.suspect_and_rest()
        name = None if suspect is None else nodes[suspect].name
        if not rest or suspect in rest:
            return Removal(name, "unknown" if rest else "alone"), None
        answer, without = fault.oracle.check(Subgraph(rest), passes)
        if answer is not Answer.SAME:
            return Removal(name, "passes" if answer is Answer.CLEAR else "unknown"), None
        if fault.cutter.close(rest) == rest:
            return Removal(name, "unknown"), without
        fault = replace(fault, trial=without)


def mark_inside(fault: Fault) -> tuple[Marking, Trial | None]:
    """Look for an inner node whose error the wrong output only passes on.

    If there is one, it gives the trial with that node's result marked, too.
    """
    graph, output = fault.cutter.graph, fault.trial.wrong and fault.trial.wrong[0].tensor
    if not output or not fault.cutter.markable(fault.nodes) or output not in graph.producer:
        return Marking(), None
    inside, writer = scan(fault.oracle, fault.trial.subgraph), graph.producer[output]
    if writer in inside.suspects:
        is_first = inside.suspects[0] == writer
        return Marking(writer=graph.nodes[writer].name if is_first else None), None
    if inside.suspects and (inner := inside.suspects[0]) in graph.ancestors([writer]):
        marks = [n for n in graph.writes[inner] if n in inside.own and inside.own[n].is_wrong]
        _, shown = fault.oracle.check(replace(fault.trial.subgraph, marks=tuple(marks)))
        # Marking can cause a fault of its own. It is ours only if the output is still wrong.
        wrong = [each.tensor for each in shown.wrong]
        if output in wrong and wrong[0] in marks and _is_first_again(fault, inner):
            return Marking(inner=graph.nodes[inner].name), shown
    is_clean = bool(inside.own) and not (inside.suspects or inside.unseen or inside.left_out)
    has_earlier = len(fault.cutter.main_nodes(fault.nodes)) > 1
    return Marking(
        hides_fault=is_clean and fault.oracle.tries == 1, may_start_earlier=has_earlier
    ), None


def _is_first_again(fault: Fault, node: int) -> bool:
    """Say whether more builds blame that node too. With a race, chance decides which is first."""
    subgraphs = [fault.trial.subgraph] * (_REPEATS - 1)
    scans = fault.oracle.session.schedule.each(subgraphs, partial(scan, fault.oracle))
    return all(each.suspects[0] == node for each in scans if each.suspects)


def with_fewest_profiles(fault: Fault) -> Fault:
    """Drop the profiles that are not in use, if it fails without them."""
    subgraph = replace(fault.trial.subgraph, untouched=False, one_profile=True)
    trial = fault.oracle.failing(subgraph) if len(fault.test_case.profiles) > 1 else None
    return fault.with_trial(trial) if trial else fault


def try_stand_ins(fault: Fault) -> StandIns:
    """Find the last node whose place an Identity cannot take, beginning with the culprit."""
    cutter, real = fault.cutter, fault.cutter.real_nodes(fault.nodes)

    def if_needed(node: int) -> str | None:
        rest, answer = cutter.close(set(real) - {node}), Answer.UNKNOWN
        if node not in rest:
            answer, _ = fault.oracle.check(Subgraph(rest, padded=True))
        is_needed = answer is Answer.CLEAR or (answer is Answer.UNKNOWN and node == fault.culprit)
        return cutter.graph.nodes[node].name if is_needed else None

    order = sorted(real, key=lambda index: (index != fault.culprit, -index))
    return StandIns(fault.oracle.session.schedule.first(order, if_needed))
