"""Check one model, and trace what goes wrong with it."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.difference import plain_errors
from trt_bisect.search.check import FirstRun, add_samples, check, check_values, first_run, prepare
from trt_bisect.search.classify import classify_outputs
from trt_bisect.search.fault import Whole
from trt_bisect.search.find.state import after_earlier_calls
from trt_bisect.search.findings import Findings
from trt_bisect.search.locate import (
    HeadStart,
    first_reaching_seam,
    for_wrong_outputs,
    locate,
    overflows_as_a_whole,
)
from trt_bisect.search.oracle import Trial
from trt_bisect.search.session import Session
from trt_bisect.trials.outcome import Failure


class Checked(NamedTuple):
    """Holds a model that has been run, and the work that went on beside that."""

    session: Session
    whole: Whole | None
    """None if there is nothing to locate."""
    head_start: HeadStart


def find_faults(session: Session, findings: Findings) -> Whole | None:
    """Check a model and trace its faults. Gives the run in which they show."""
    with checked(session, findings) as model:
        return trace_faults(model, findings)


def find_wrong_values(session: Session, findings: Findings) -> Whole | None:
    """Check a model and trace its wrong values. A failure is not traced."""
    with checked(session, findings) as (_, whole, head_start):
        if whole and not whole.trial.failure:
            _trace(whole, findings, head_start)
    return whole


@contextlib.contextmanager
def checked(session: Session, findings: Findings) -> Iterator[Checked]:
    """Run the untouched model on both sides, while idle workers begin to look inside it."""
    oracle = prepare(session, findings)
    with HeadStart(oracle) as head_start:
        add_samples(session, findings)
        with first_run(oracle) as ran:
            head_start.seam = _look_inside_first(ran, findings)
            whole = check(ran, findings)
        yield Checked(session, whole, head_start.continued(whole))


def _look_inside_first(ran: FirstRun, findings: Findings) -> Trial | None:
    """Spare a large model its full draws, which take minutes, if a cut shows why it is off.

    Gives the trial of that cut.
    """
    session, cutter = ran.oracle.session, ran.oracle.cutter
    bound, actual = ran.bound, ran.outcome.first
    if not actual or ran.outcome.failure or not session.has_values_to_judge:
        return None
    if session.target.counts_builds:  # The draws take no build, so they are sure of a verdict.
        return None
    session.target.progress.enter("Judging the outputs")
    with contextlib.suppress(ReferenceFailed):  # The check will meet it again, and say why.
        findings.record(errors_so_far=plain_errors(bound.expected, actual))
        if not (names := bound.needing_costly_draws(actual)) or not cutter.values.left_out:
            return None
        session.target.warm_up()
        session.target.progress.enter("Trying one block of each kind")
        if found := first_reaching_seam(for_wrong_outputs(ran.oracle), bound.expected, actual):
            bound.known_faulty = frozenset(found[1]).intersection(names)
            return found[0]
    return None


def trace_faults(model: Checked, findings: Findings) -> Whole | None:
    """Trace a checked model's faults, also those that a failure which comes and goes may hide."""
    session, whole, head_start = model
    if whole:
        _trace(whole, findings, head_start)
        with findings.extra_step("The search for state between calls", finds_faults=True):
            if found := after_earlier_calls(whole, findings):
                whole, second = found
                if whole:
                    _trace(whole, second, HeadStart(whole.oracle))
                findings.adopt(second)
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


def _look_behind(session: Session, failure: Failure, findings: Findings) -> None:
    """Check the values of the runs that a flaky failure leaves, and add their faults."""
    if whole := check_values(session, failure, second := Findings(session)):
        _trace(whole, second, HeadStart(whole.oracle))
        findings.include(second)
    if not whole or not (second.reducers or second.facts.verdict == "match"):
        findings.incomplete("Behind the failure that comes and goes, the values are unchecked.")


def _trace_values(session: Session, failure: Failure, findings: Findings) -> Whole | None:
    """Let a steady fault in the values take the place of a failure that led to no node."""
    if not session.target.capabilities.takes_any_model or session.target.counts_builds:
        return None
    whole = check_values(session, failure, second := Findings(session))
    if not whole or not whole.trial.wrong:
        return None
    findings.note("Another build of the model ran, and gave wrong values.")
    session.flaky.append(failure)
    _trace(whole, second, HeadStart(whole.oracle))
    faults = (each.best for each in second.reducers)
    if not any(x.verdict == "wrong" and x.blame.node and x.evidence.is_steady for x in faults):
        return None
    findings.adopt(second)
    return whole


def _trace(whole: Whole, findings: Findings, head_start: HeadStart) -> None:
    if not overflows_as_a_whole(whole, findings):
        locate(whole, findings, head_start)
        classify_outputs(whole, findings)
