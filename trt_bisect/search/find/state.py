"""Trace wrong values again, with earlier calls, if the model does not show them by itself."""

from dataclasses import replace

from trt_bisect.search.check import choose
from trt_bisect.search.check.earlier_calls import needed_calls, of_whole_model, sequences_before
from trt_bisect.search.fault import Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.oracle import Trial, judged
from trt_bisect.trials.outcome import Outcome


def after_earlier_calls(whole: Whole, findings: Findings) -> tuple[Whole | None, Findings] | None:
    """Find the calls that a fault needs, if it has come and gone in the search so far.

    Gives new findings and, if any subgraph can be given such calls, the run to trace.
    """
    session, cutter, bound = whole.oracle.session, whole.oracle.cutter, whole.bound
    is_unsteady = any(each.best.evidence.confirmed.is_flaky for each in findings.reducers)
    had_others = len(session.case.every_sample) > 1
    if not (bound and whole.trial.wrong and is_unsteady and had_others) or session.target.earlier:
        return None

    def trial_of(outcome: Outcome) -> Trial:
        return judged(cutter.graph, cutter.whole, outcome, bound)

    sample, test_case = findings.facts.sample, cutter.standalone(cutter.whole)
    found = needed_calls(
        session,
        test_case,
        lambda outcome: bool(outcome.results and trial_of(outcome).wrong),
        sequences_before(session, sample),
    )
    if not found:
        return None
    (earlier, outcome), second = found, Findings(session)
    trial, facts = trial_of(outcome), findings.facts
    second.record(
        whole=trial,
        outputs=trial.actual,
        log=facts.log,
        forgives_overflow=facts.forgives_overflow,
        outputs_of_all=facts.outputs_of_all,
        expected_of_all=facts.expected_of_all,
    )
    # The trials so far were made without those calls.
    oracle = replace(choose(session, second, sample), forgives_overflow=facts.forgives_overflow)
    if earlier.given:
        second.record(diagnoses=[of_whole_model(session, test_case, trial, earlier)])
        return None, second
    session.target.earlier = earlier
    return replace(whole, oracle=oracle, trial=trial), second
