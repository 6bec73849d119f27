"""From a failing piece to a culprit, with the experiments that back it."""

import math
from collections.abc import Iterator
from dataclasses import replace

from trt_bisect.judge.reference import Reference
from trt_bisect.search.classify.faults import classify
from trt_bisect.search.confirm.controls import rule_out_blind_blame
from trt_bisect.search.oracle.marking import first_order, scan
from trt_bisect.search.oracle.trials import Answer, Order, Problem, Trial
from trt_bisect.search.reduce.cuts import Narrowing
from trt_bisect.search.result import Diagnosis, Repeats
from trt_bisect.search.subgraph.cutter import Cutter, Subgraph
from trt_bisect.tensors import identical

_REPEATS = 4
_REPEATS_IF_FLAKY = 12
_CHANCE_OF_FALSE_PASS = 1e-3
_MOST_TRIES = 25
# One pass by luck would put the blame on the wrong node.
_PASSES_WITHOUT_CULPRIT = 5


def diagnose(problem: Problem, start: Trial, evaluator: Reference | None) -> Diagnosis:
    return conclude(narrowed(problem, start), evaluator)


def narrowed(problem: Problem, start: Trial) -> Narrowing:
    problem.tries = 1
    search = Narrowing(problem, start)
    search.run()
    return search


def conclude(
    search: Narrowing, evaluator: Reference | None, *, is_known: bool = False
) -> Diagnosis:
    """`is_known` says that a larger piece has been through this, with the same culprit."""
    if evaluator and not search.fault:
        evaluator.runner.start()
    search.problem.target.progress.enter("Confirming")
    with search.problem.confirming():
        return _conclude(search, evaluator, 1 if is_known else _PASSES_WITHOUT_CULPRIT)


def _conclude(search: Narrowing, evaluator: Reference | None, passes: int) -> Diagnosis:
    problem = search.problem
    problem.foresee(_likely_orders(search, passes))
    repeats = _repeat(search)
    if repeats.is_flaky and repeats.failed > 1:
        # A piece may have passed by luck, and left an innocent node in. Ask more of a pass.
        misses = 1 - (repeats.failed - 1) / repeats.total
        problem.tries = min(_MOST_TRIES, math.ceil(math.log(_CHANCE_OF_FALSE_PASS, misses)))
    first = search.best
    if problem.tries > 1:
        search.run()
    found = Diagnosis("fails" if search.fault else "wrong")
    _name_culprit(search, found, passes)
    if search.best.subgraph.nodes != first.subgraph.nodes:
        search.run()
        _name_culprit(search, found, _PASSES_WITHOUT_CULPRIT)
        repeats = _repeat(search)
    if not search.fault:
        _look_inside(search, found)
    _vary_shapes(search, found)
    found.repeats, found.tries = repeats, problem.tries
    rule_out_blind_blame(search, found)
    found.attach(problem.cutter, search.best)
    found.needed = search.needed(found.others)
    if not search.fault:
        classify(problem, found, evaluator)
    problem.tries, problem.best = 1, None
    return found


def _likely_orders(search: Narrowing, passes: int) -> Iterator[Order]:
    """What a steady fault needs from here on. None of it depends on the rest."""
    problem, cutter, best = search.problem, search.cutter, search.best.subgraph
    if search.hangs:
        return
    judge = search.fault is None
    yield Order(best, judge, fresh=True)
    yield from [Order(best, judge)] * (_REPEATS - 2)
    suspect, rest = suspect_and_rest(cutter, search.best, search.nodes)
    if rest and suspect not in rest and search.named_node() is None:
        yield from problem.orders_to_check([Subgraph(rest)], search.fault, passes)
    if judge and cutter.markable(best.nodes):
        yield first_order(problem, best)


def _repeat(search: Narrowing) -> Repeats:
    """Build the piece again, first in a fresh worker so that no earlier trial has a hand in it."""
    problem, trials = search.problem, [search.best]
    trials.append(problem.run(search.best.subgraph, judge=search.fault is None, fresh=True))
    if problem.answer(trials[-1], search.fault) is not Answer.SAME:
        problem.foresee([])
        problem.target.renew()

    def failed() -> int:
        return sum(problem.answer(each, search.fault) is Answer.SAME for each in trials)

    wanted = 2 if search.hangs else _REPEATS
    while len(trials) < (wanted if failed() == len(trials) else _REPEATS_IF_FLAKY):
        trials.append(problem.run(search.best.subgraph, judge=search.fault is None))
    runs_differ = any(each.runs_differ for each in trials)
    builds_differ = search.fault is None and any(
        not identical(each.actual, search.best.actual) for each in trials
    )
    last = [each for each in trials if problem.answer(each, search.fault) is Answer.SAME][-1]
    search.adopt(replace(search.best, log=last.log))
    return Repeats(failed(), len(trials), runs_differ, builds_differ)


def _name_culprit(search: Narrowing, found: Diagnosis, passes: int) -> None:
    """The writer of the first wrong tensor, or the last node of a failure, if the rest passes."""
    problem, cutter = search.problem, search.cutter
    trial, nodes = search.best, search.nodes
    found.culprit, found.passes_without_culprit = search.named_node(), False
    if found.culprit is not None:
        return
    while True:
        suspect, rest = suspect_and_rest(cutter, trial, nodes)
        if suspect is None:
            found.doubt = "The wrong output is an input or a weight, so no node writes it."
            return
        if not rest:
            found.culprit = suspect
            return
        answer = Answer.UNKNOWN
        if suspect not in rest:
            answer, without = problem.check(Subgraph(rest), search.fault, passes)
        if answer is Answer.CLEAR:
            found.culprit, found.passes_without_culprit = suspect, True
            return
        if answer is Answer.UNKNOWN:
            found.doubt = "These nodes could not be tested apart, so any of them may be at fault."
            return
        trial, nodes = without, rest
        if cutter.close(rest) == rest:
            search.adopt(trial)


def suspect_and_rest(
    cutter: Cutter, trial: Trial, nodes: frozenset[int]
) -> tuple[int | None, frozenset[int]]:
    real = cutter.real_nodes(nodes) or sorted(nodes)
    writers = cutter.graph.producers(each.tensor for each in trial.wrong)
    if trial.wrong and not writers:
        return None, frozenset()
    suspect = writers[0] if writers else real[-1]
    # What follows the suspect cannot be fed, if the tensor between them cannot be cut.
    gone = {suspect}
    if suspect in cutter.close(set(real) - gone, keep_pairs=False):
        gone = cutter.graph.descendants(gone)
    return suspect, cutter.close(set(real) - gone, keep_pairs=False)


def _look_inside(search: Narrowing, found: Diagnosis) -> None:
    """Mark the reproducer: its wrong output may only pass on what an inner node got wrong."""
    problem, best = search.problem, search.best
    output = best.wrong[0].tensor
    if not search.cutter.markable(search.nodes) or output not in problem.graph.producer:
        return
    inside = scan(problem, best.subgraph)
    writer = problem.graph.producer[output]
    is_alone = len(search.cutter.main_nodes(search.nodes)) <= 1
    found.may_start_earlier = writer not in inside.suspects and not is_alone
    if not inside.suspects:
        found.hidden_by_marking = bool(inside.own) and not inside.unseen and problem.tries == 1
    elif writer in inside.suspects:
        if inside.suspects[0] == writer and found.culprit is None:
            found.culprit, found.doubt = writer, None
    elif (inner := inside.suspects[0]) in problem.graph.ancestors([writer]):
        marks = [
            n for n in problem.graph.writes[inner] if n in inside.own and inside.own[n].is_wrong
        ]
        _, shown = problem.check(replace(best.subgraph, marks=tuple(marks)), None)
        # Marking can cause a fault of its own. It is ours only if the output is still wrong.
        wrong = [each.tensor for each in shown.wrong]
        if output in wrong and wrong[0] in marks:
            search.adopt(shown)
            found.culprit, found.doubt, found.passes_without_culprit = inner, None, False
            found.may_start_earlier = False


def _vary_shapes(search: Narrowing, found: Diagnosis) -> None:
    problem = search.problem
    profiles = search.cutter.test_case(search.best.subgraph).profiles
    subgraph = replace(search.best.subgraph, untouched=False)
    if len(profiles) > 1:
        answer, trial = problem.check(replace(subgraph, one_profile=True), search.fault)
        if answer is Answer.SAME:
            search.adopt(trial)
    if profiles:
        answer, _ = problem.check(replace(subgraph, static=True), search.fault)
        found.needs_dynamic_shape = answer is Answer.CLEAR
