"""The whole search. Each step is a folder in `search/`."""

from contextlib import nullcontext

from trt_bisect.search.accuracy import measure_accuracy, repair
from trt_bisect.search.check import check, check_values, require_values
from trt_bisect.search.classify import classify, classify_outputs, with_onset
from trt_bisect.search.confirm import confirm
from trt_bisect.search.fault import Fault, Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.locate import Replay, locate, overflows_as_a_whole, search_bodies
from trt_bisect.search.reduce import Reducer, finish, reduce_by_cuts, reduce_by_edits
from trt_bisect.search.result import INTERRUPTED, Result
from trt_bisect.search.session import Session
from trt_bisect.search.workarounds import fall_back, work_around
from trt_bisect.trials.budget import BudgetSpent
from trt_bisect.trials.outcome import Failure


def search(session: Session) -> Result:
    """Run every step. Ctrl-C, a spent budget or a lack of memory gives the best result so far."""
    findings = Findings(session)
    try:
        _steps(session, findings)
    except KeyboardInterrupt:
        return findings.result(stopped=INTERRUPTED)
    except BudgetSpent as limit:
        return findings.result(stopped=str(limit))
    except MemoryError:
        if not findings.facts.whole or not (findings.facts.whole.is_faulty or findings.reducers):
            raise  # There is no result to keep.
        return findings.result(stopped="ran out of memory, and needs smaller shapes or more of it")
    return findings.result()


def _steps(session: Session, findings: Findings) -> None:
    whole = _find_faults(session, findings)
    if whole:
        # With no fault so far, a `match` would rest on this step, so it must not be skipped.
        step = findings.extra_step("The search of bodies", finds_faults=True)
        with step if findings.reducers else nullcontext():
            search_bodies(whole, findings, _find_faults, _find_wrong_values)
    goal = measure_accuracy(session, findings)
    if not findings.reducers:
        require_values(session.case, findings)
    # Edits take many builds, so they wait until every fault has a confirmed test case.
    for reducer in findings.reported:
        with findings.extra_step("Reducing"):
            reduce_by_edits(reducer, _confirm_and_classify)
        with findings.extra_step("Finishing the reproducer"):
            finish(reducer, _confirm_and_classify)
            reducer.keep(with_onset(reducer.best))
    with findings.extra_step("The repair of accuracy"):
        repair(goal, findings)
    if whole is None:
        return
    with findings.extra_step("The search for a workaround"):
        work_around(whole, findings, _find_faults)
    with findings.extra_step("The search for a fallback"):
        fall_back(whole, findings, _find_faults)


def _find_faults(session: Session, findings: Findings) -> Whole | None:
    """Check a model and trace its faults. It may be a body, a patched model or a part."""
    if whole := check(session, findings, search):
        _trace(whole, findings)
    if failure := findings.facts.whole and findings.facts.whole.failure:
        faults = [each.best for each in findings.reducers]
        flaky = [x.trial.failure for x in faults if x.trial.failure and x.evidence.is_flaky]
        session.flaky.extend(flaky)
        with findings.extra_step("The check of values", finds_faults=True):
            if not any(each.blame.node for each in faults):
                return _trace_values(session, failure, findings) or whole
            if flaky:
                _look_behind(session, failure, findings)
    return whole


def _find_wrong_values(session: Session, findings: Findings) -> Whole | None:
    """Check a model and trace its wrong values. A failure is not traced."""
    if (whole := check(session, findings, search)) and not whole.trial.failure:
        _trace(whole, findings)
    return whole


def _look_behind(session: Session, failure: Failure, findings: Findings) -> None:
    """Check the values of the runs that a flaky failure leaves, and add their faults."""
    if whole := check_values(session, failure, second := Findings(session), search):
        _trace(whole, second)
        findings.include(second)
    if not whole or not (second.reducers or second.facts.verdict == "match"):
        findings.incomplete("Behind the failure that comes and goes, the values are unchecked.")


def _trace_values(session: Session, failure: Failure, findings: Findings) -> Whole | None:
    """Let a steady fault in the values take the place of a failure that led to no node."""
    if not session.target.capabilities.takes_any_model or session.target.counts_builds:
        return None
    whole = check_values(session, failure, second := Findings(session), search)
    if not whole or not whole.trial.wrong:
        return None
    findings.note("Another build of the model ran, and gave wrong values.")
    session.flaky.append(failure)
    _trace(whole, second)
    faults = (each.best for each in second.reducers)
    if not any(x.verdict == "wrong" and x.blame.node and x.evidence.is_steady for x in faults):
        return None
    findings.adopt(second)
    return whole


def _trace(whole: Whole, findings: Findings) -> None:
    if overflows_as_a_whole(whole, findings):
        return
    replay = Replay(whole)
    # `locate` reads each confirmed fault from its Reducer, and then looks for the next.
    for reducer in locate(whole, replay, findings):
        reduce_by_cuts(reducer)
        replay.prefetch(reducer.best)  # Overlaps the reference's runs with the builds below.
        reducer.keep(classify(confirm(reducer)))
    classify_outputs(whole, findings)


def _confirm_and_classify(edited: Fault) -> Fault:
    return classify(confirm(Reducer(edited)))
