"""Build and run the untouched model."""

import contextlib
import time
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

from trt_bisect.judge import ErrorBound, ReferenceFailed
from trt_bisect.prose import shortened
from trt_bisect.search.check.built_engine import check_engine
from trt_bisect.search.check.by_itself import check_by_itself
from trt_bisect.search.check.other_branches import in_other_branches
from trt_bisect.search.check.other_shapes import at_other_shapes
from trt_bisect.search.check.repeats import call_again, is_news, unsteady
from trt_bisect.search.check.samples import (
    adopted,
    bound_of_whole,
    choose,
    failing_sample,
    worse_when_made_up,
    worst_sample,
    wrong_among,
    wrong_before_failure,
)
from trt_bisect.search.check.shortlist import shortlist
from trt_bisect.search.check.twin import add_twin, past_invalid_twins
from trt_bisect.search.check.unrunnable import flaw_at
from trt_bisect.search.classify import Assessor
from trt_bisect.search.fault import Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.oracle import Oracle, Trial
from trt_bisect.search.session import Session
from trt_bisect.trials.outcome import Failure, Outcome
from trt_bisect.trials.workers import FEW_NODES


def prepare(session: Session, findings: Findings) -> Oracle:
    """Give the oracle for the first of the user's samples."""
    oracle = choose(session, findings, 0)
    _ = session.reference.runner.capabilities  # A bad set-up should not wait for a long build.
    return oracle


class FirstRun(NamedTuple):
    """Holds the runs of the untouched model, which are yet to be judged."""

    oracle: Oracle
    bound: ErrorBound
    """That of the first sample."""
    outcome: Outcome
    seconds: float


@contextlib.contextmanager
def first_run(oracle: Oracle) -> Iterator[FirstRun]:
    """Build and run the untouched model. The reference prepares its bound until the block ends."""
    session, bound, started = oracle.session, bound_of_whole(oracle), time.monotonic()
    session.target.progress.narrow(len(session.case.graph.nodes))
    session.target.progress.enter("Building the model")
    if len(session.case.graph.nodes) > FEW_NODES and session.has_values_to_judge:
        session.reference.runner.warm_up()
    with session.beside_build(bound, typical=True):
        yield FirstRun(oracle, bound, _run(session), time.monotonic() - started)


def check(ran: FirstRun, findings: Findings) -> Whole | None:
    """Judge the runs of the untouched model, and choose the sample to go on with.

    None if there is nothing to locate, and `findings` then has the result.
    """
    (oracle, bound, outcome, seconds), session = ran, ran.oracle.session
    whole = _judge(outcome, oracle, bound, findings)
    if whole and not whole.trial.is_faulty and (again := call_again(session, seconds)):
        whole = replace(whole, runs=whole.runs + again.runs)
        if is_news(again, outcome):
            outcome, oracle = again, choose(session, findings, 0)
            whole = _judge(outcome, oracle, None, findings)
        else:
            new = range(len(outcome.results), len(again.results))
            worse = worse_when_made_up(whole, {n: again.of_sample(n) for n in new}, findings)
            whole, outcome = adopted(worse, findings) if worse else whole, again
    _compare_runs(whole, outcome, findings)
    is_engine = not session.target.capabilities.takes_any_model
    is_untraced = findings.facts.skipped or (is_engine and findings.facts.verdict == "wrong")
    if not whole and outcome.results and is_untraced:
        again = call_again(session, seconds)
        check_by_itself(again if again and again.results else outcome, findings)
    return whole


def check_values(session: Session, failure: Failure, findings: Findings) -> Whole | None:
    """Build a model that has failed again, until it runs. None if it does not."""
    for _ in range(session.tries_past(failure)):
        outcome, oracle = _run(session), choose(session, findings, 0)
        if not outcome.failure:
            whole = _judge(outcome, oracle, None, findings)
            _compare_runs(whole, outcome, findings)
            return whole
        # With many samples, some run or other may fail every time.
        if whole := wrong_before_failure(outcome, session, findings):
            return whole
    return None


def add_samples(session: Session, findings: Findings) -> None:
    """Add samples at other shapes, and for other branches, to the case."""
    case, made = session.case, at_other_shapes(session, findings)
    if session.target.capabilities.cannot_run:
        return
    if case.is_generated:  # Then no sample is more the user's than another.
        assert isinstance(case.samples, list)
        case.samples.extend(each.sample for each in made)
        made = []
    made += in_other_branches(session, [each.sample for each in made], findings)
    room = max(0, session.target.builds_left - len(case.samples)) / 2
    if not session.target.capabilities.builds_once and len(made) > room:  # Each is then a build.
        made = made[: int(room)]
        findings.incomplete("To keep within max_builds, some shapes or branches are unchecked.")
        findings.record(bodies_run=frozenset())
    case.made_up.extend(made)
    if session.target.capabilities.builds_once and not session.target.capabilities.has_dummy_scales:
        add_twin(session)


def _run(session: Session) -> Outcome:
    case, target = session.case, session.target
    model, runs = case.graph.model, target.many_runs
    outcome = past_invalid_twins(
        session,
        lambda: target.run(
            model, case.every_sample, case.profiles, runs=runs, is_whole=True, revisits=True
        ),
    )
    target.counts.of_first_build = target.counts.of_first_build or (outcome.failure,)
    return outcome


def _compare_runs(whole: Whole | None, outcome: Outcome, findings: Findings) -> None:
    if whole and whole.trial.wrong and whole.bound:
        session, ran = whole.oracle.session, outcome.of_sample(findings.facts.sample)
        took_turns = session.target.capabilities.specialises and bool(session.case.profiles)
        findings.note(*unsteady(whole.bound, ran, took_turns=took_turns))
        session.target.fault_shows_late |= whole.trial.actual is not ran.first


def _judge(
    outcome: Outcome,
    oracle: Oracle,
    bound: ErrorBound | None,
    findings: Findings,
) -> Whole | None:
    session, own = oracle.session, len(oracle.session.case.samples)
    if outcome.failure and (whole := wrong_before_failure(outcome, session, findings)):
        findings.incomplete(
            "It also fails to run on other inputs, which were made from yours. Mend this "
            f"first, and run it again. The message: {shortened(outcome.failure.message)}"
        )
        return whole
    if failed := _record(outcome, oracle, findings):
        return failing_sample(Whole(oracle, failed), len(outcome.before_failure), findings)
    outcomes = list(map(outcome.of_sample, range(len(outcome.results))))
    if result := Assessor.of(session, session.case.graph).without_values(outcome):
        findings.record(obstacle=result.obstacle, detail=result.detail)
        _check_model_alone(session, findings)
    elif not session.target.capabilities.takes_any_model:
        findings.conclude(check_engine(oracle, outcome, outcomes, findings.facts.bodies_run))
        findings.record(outputs_of_all=outcome.results[:own])
    else:
        session.target.progress.enter("Judging the outputs")
        chosen, expected = shortlist(session, outcomes[:own])
        if whole := worst_sample(oracle, bound, chosen, findings):
            rest = {n: outcomes[n] for n in range(own) if n not in chosen}
            whole = wrong_among(rest, expected, whole, findings) or whole
            whole = (
                worse_when_made_up(whole, dict(enumerate(outcomes[own:], own)), findings) or whole
            )
            findings.record(outputs_of_all=outcome.results[:own], expected_of_all=expected)
            return replace(adopted(whole, findings), runs=outcome.runs)
    return None


def _check_model_alone(session: Session, findings: Findings) -> None:
    """Record what is wrong with a model that builds, if the reference refuses it."""
    case, reference = session.case, session.reference
    try:
        reference.run(case.graph.model, case.samples[0])
    except ReferenceFailed:
        flaw = flaw_at(reference, case.graph, case.samples[0], is_made_up=case.is_generated)
        findings.record(flaw=flaw)


def _record(outcome: Outcome, oracle: Oracle, findings: Findings) -> Trial | None:
    """Record the log and any failure, which is a result even if the search is stopped right now."""
    trial = Trial(oracle.cutter.whole, outcome.failure, log=outcome.log)
    findings.record(log=outcome.log, whole=trial if trial.failure else None)
    return findings.facts.whole
