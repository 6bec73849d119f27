"""The whole search. Each step is a folder in `search/`."""

from contextlib import nullcontext

from trt_bisect.search.accuracy import Goal, measure_accuracy, repair
from trt_bisect.search.check import require_values
from trt_bisect.search.classify import with_onset
from trt_bisect.search.cut import Reducer
from trt_bisect.search.fault import Whole
from trt_bisect.search.find import (
    checked,
    find_postponed,
    remainder_of,
    search_bodies,
    trace_faults,
)
from trt_bisect.search.findings import Findings
from trt_bisect.search.reduce import finish, reduce_by_edits
from trt_bisect.search.result import INTERRUPTED, Result
from trt_bisect.search.session import Session
from trt_bisect.search.workarounds import avoid_specialising, fall_back, time_remedy, work_around
from trt_bisect.trials.budget import BudgetSpent


def search(session: Session) -> Result:
    """Run every step. Ctrl-C, a spent budget or a lack of memory gives the best result so far."""
    findings = Findings(session)
    try:
        whole = _find(session, findings)
        goal = measure_accuracy(session, findings)
        if not findings.reducers:
            require_values(session.case, findings)
        first = findings.reported
        session.schedule.together(
            lambda: _remedy(whole, goal, findings), lambda: _reduce(first, findings)
        )
        _reduce([each for each in findings.reported if each not in first], findings)
        if not session.steps.is_conversion:
            with findings.extra_step("Timing the remedy"):
                time_remedy(findings)
    except KeyboardInterrupt:
        return findings.result(stopped=INTERRUPTED)
    except BudgetSpent as limit:
        return findings.result(stopped=str(limit))
    except MemoryError:
        if not findings.facts.whole or not (findings.facts.whole.is_faulty or findings.reducers):
            raise  # There is no result to keep.
        return findings.result(stopped="ran out of memory, and needs smaller shapes or more of it")
    return findings.result()


def _find(session: Session, findings: Findings) -> Whole | None:
    """Give every fault a confirmed test case."""
    with checked(session, findings) as model:
        _, whole = session.schedule.together(
            lambda: avoid_specialising(model.whole, findings), lambda: trace_faults(model, findings)
        )
    if whole:
        # With no fault so far, a `match` would rest on this step, so it must not be skipped.
        step = findings.extra_step("The search of bodies", finds_faults=True)
        with step if findings.reducers else nullcontext():
            search_bodies(whole, findings)
    elif remainder := remainder_of(findings):
        findings.conclude(remainder.in_whole(search(remainder.session)))
    return whole


def _remedy(whole: Whole | None, goal: Goal | None, findings: Findings) -> None:
    """Find a model that works, then the causes that were left for later. It reduces no fault."""
    with findings.extra_step("The repair of accuracy"):
        repair(goal, findings)
    if whole:
        with findings.extra_step("The search for a workaround"):
            work_around(whole, findings)
        with findings.extra_step("The search for a fallback"):
            fall_back(whole, findings)
        with findings.extra_step("The search for further causes", finds_faults=True):
            find_postponed(whole, findings)


def _reduce(reducers: list[Reducer], findings: Findings) -> None:
    """Make each fault's reproducer as small as it will go."""
    for reducer in reducers:
        with findings.extra_step("Reducing"):
            reduce_by_edits(reducer)
        with findings.extra_step("Finishing the reproducer"):
            finish(reducer)
            reducer.keep(with_onset(reducer.best))
