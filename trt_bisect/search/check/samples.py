"""Choose the sample that the search is about: the one that fails, or else the worst."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from trt_bisect.backends.earlier import Earlier
from trt_bisect.judge import Doubt, ErrorBound, Evidence, ReferenceFailed, Tolerance, overflow
from trt_bisect.judge.difference import plain_errors
from trt_bisect.judge.error_bound.borrowed import BorrowedBound
from trt_bisect.judge.reference import plain
from trt_bisect.judge.verdict import WORST_FIRST, Verdict
from trt_bisect.loading.case import Made
from trt_bisect.search.check.earlier_calls import needed_calls, of_whole_model, sequences_before
from trt_bisect.search.check.unrunnable import explain_reference_failure
from trt_bisect.search.classify import Assessor
from trt_bisect.search.fault import Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.oracle import Answer, Oracle, Request, Trial, Trials, judged
from trt_bisect.search.result import Diagnosis
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import Cutter
from trt_bisect.tensors import FEW_SAMPLES, Tensors
from trt_bisect.trials.outcome import Failure, Outcome


def choose(session: Session, findings: Findings, sample: int) -> Oracle:
    """Make that sample the one that the search is about."""
    findings.choose(sample, oracle := _oracle_for(session, sample))
    return oracle


def _oracle_for(session: Session, sample: int) -> Oracle:
    case = session.case
    cutter = Cutter(case.graph, case.every_sample[sample], case.profiles, session.reference)
    return Oracle(Trials(session, cutter))


def bound_of_whole(oracle: Oracle) -> ErrorBound:
    return oracle.error_bound(oracle.cutter.test_case(oracle.cutter.whole))


def wrong_before_failure(outcome: Outcome, session: Session, findings: Findings) -> Whole | None:
    """Find wrong values for the user's own inputs, if only a made-up sample has failed to run."""
    case, own, ran_well = session.case, len(session.case.samples), len(outcome.before_failure)
    if not session.has_values_to_judge or not own <= ran_well < len(case.every_sample):
        return None
    for sample in range(min(own, FEW_SAMPLES)):
        oracle, ran = choose(session, findings, sample), outcome.of_sample(sample)
        with contextlib.suppress(ReferenceFailed):
            bound = bound_of_whole(oracle)
            if (trial := judged(case.graph, oracle.cutter.whole, ran, bound)).wrong:
                findings.record(log=outcome.log)
                return adopted(Whole(oracle, trial, bound, ran.runs), findings)
    return None


def failing_sample(whole: Whole, likeliest: int, findings: Findings) -> Whole | None:
    """Go on with a sample that fails by itself. None if the failure cannot be traced."""
    oracle, trial, session = whole.oracle, whole.trial, whole.oracle.session
    failure, samples = trial.failure, range(len(session.case.every_sample))
    assert failure
    if _may_come_of_the_flaw(failure, findings):
        findings.record(whole=None)
        findings.note(_fails_too(session, failure))
        return None
    doubt = None if session.target.capabilities.takes_any_model else Doubt.BUILT_ENGINE
    if failure.phase == "run" and len(samples) > 1:
        likeliest %= len(samples)  # After the last, the first is run again.
        for sample in dict.fromkeys([likeliest, *samples]):
            oracle = choose(session, findings, sample)
            if (alone := oracle.trials.run(Request(oracle.cutter.whole))).failure:
                findings.record(whole=(trial := alone))
                break
        else:
            oracle = choose(session, findings, likeliest)
            found = _failing_after_calls(oracle, failure, likeliest)
            if found and (doubt or found.given):
                test_case = oracle.cutter.standalone(oracle.cutter.whole)
                findings.record(diagnoses=[of_whole_model(session, test_case, trial, found)])
                return None
            session.target.earlier, doubt = found, None if found else Doubt.NO_SINGLE_SAMPLE
    if doubt:
        evidence = Evidence(trial.failure, untraced=doubt)
        findings.record(diagnoses=[Diagnosis(evidence, session.case.graph, trial)])
    elif all(gap.lacks_op for gap in oracle.cutter.gaps):
        return Whole(oracle, trial)
    else:
        _explain_reference_failure(oracle, findings, "")
        findings.note(_fails_too(session, failure))
    return None


def _failing_after_calls(oracle: Oracle, failure: Failure, sample: int) -> Earlier | None:
    """Find the calls after which a sample fails in that way."""

    def fails(outcome: Outcome) -> bool:
        trial = Trial(oracle.cutter.whole, outcome.failure)
        return replace(oracle, failure=failure).answer(trial) is Answer.SAME

    session, test_case = oracle.session, oracle.cutter.test_case(oracle.cutter.whole)
    found = needed_calls(session, test_case, fails, sequences_before(session, sample))
    return found and found[0]


def _may_come_of_the_flaw(failure: Failure, findings: Findings) -> bool:
    """Say whether the builder may be rightly refusing a model that is invalid at a corner."""
    flaw, nodes = findings.facts.flaw, findings.oracle.cutter.graph.nodes
    if not flaw or not flaw.node or failure.phase == "run":
        return False
    return all(nodes[each.node].name == flaw.node.name for each in failure.refusals)


def _fails_too(session: Session, failure: Failure) -> str:
    return f"It fails on {session.target.capabilities.name} too: {failure.message}"


def worst_sample(
    oracle: Oracle,
    bound: ErrorBound | None,
    outcomes: Mapping[int, Outcome],
    findings: Findings,
) -> Whole | None:
    """Choose the first wrong sample, or else the furthest off of those with the worst verdict."""
    session, graph = oracle.session, oracle.cutter.graph
    assessor = replace(Assessor.of(session, graph), evaluator=None)  # That comes later, for one.
    worst: tuple[tuple[int, float], int, Whole] | None = None
    unjudged: tuple[int, str] | None = None
    for sample, outcome in outcomes.items():
        if sample:
            oracle, bound = choose(session, findings, sample), None
        try:
            bound = bound or bound_of_whole(oracle)
            findings.record(errors_so_far=plain_errors(bound.expected, outcome.first or {}))
            trial = judged(graph, oracle.cutter.whole, outcome, bound)
        except ReferenceFailed as error:
            unjudged = unjudged or (sample, str(error))
            continue
        verdict = "wrong" if trial.wrong else assessor.trial(trial, bound).verdict
        errors = (each.relative_error for each in (trial.differences or {}).values())
        # Of generated shapes opt comes first. At max, the inner tensors may not fit in memory.
        furthest = 0.0 if session.case.is_generated else max(errors, default=0.0)
        rank = WORST_FIRST.index(verdict), -furthest
        if worst is None or rank < worst[0]:
            worst = rank, sample, Whole(oracle, trial, bound)
        if trial.wrong:
            break
    if unjudged and not (worst and worst[2].trial.wrong):
        oracle = choose(session, findings, unjudged[0])
        _explain_reference_failure(oracle, findings, unjudged[1])
        findings.has_run_past_gaps = bool(findings.facts.skipped)
        return None
    assert worst
    findings.choose(worst[1], worst[2].oracle)
    return worst[2]


def wrong_among(
    outcomes: Mapping[int, Outcome], expected: Sequence[Tensors], whole: Whole, findings: Findings
) -> Whole | None:
    """Choose the first of a validation set's other samples that is wrong, if `whole` is not."""
    for sample, other, _ in _further_off(whole, outcomes, dict(enumerate(expected))):
        if other.trial.wrong:
            findings.choose(sample, other.oracle)
            return other
    return None


def worse_when_made_up(
    whole: Whole, outcomes: Mapping[int, Outcome], findings: Findings
) -> Whole | None:
    """Find the first made-up sample that is wrong, or else one that cannot be shipped."""
    session, own = whole.oracle.session, len(whole.oracle.session.case.samples)
    made = dict(enumerate(session.case.made_up, own))
    expected = {sample: each.expected for sample, each in made.items() if each.expected}
    worse: tuple[int, Whole] | None = None
    for sample, other, verdict in _further_off(whole, outcomes, expected):
        if counts(verdict, made[sample], session):
            worse = (sample, other) if other.trial.wrong or not worse else worse
            if other.trial.wrong:
                break
    if not worse or not (worse[1].trial.wrong or _verdict(whole) != "rounding"):
        return None
    findings.choose(worse[0], worse[1].oracle)
    return worse[1]


def _further_off(
    whole: Whole, outcomes: Mapping[int, Outcome], expected: Mapping[int, Tensors]
) -> Iterator[tuple[int, Whole, Verdict]]:
    """Judge in full those samples that the bound of `whole` cannot pass, if that has passed."""
    if whole.trial.wrong or not whole.bound:
        return
    borrowed = BorrowedBound(whole.bound, whole.trial.differences or {})
    for sample, outcome in outcomes.items():
        right = expected.get(sample)
        if right and all(borrowed.passes(right, run) for run in outcome.distinct):
            continue
        oracle = _oracle_for(whole.oracle.session, sample)
        try:
            bound = bound_of_whole(oracle)
            trial = judged(oracle.cutter.graph, oracle.cutter.whole, outcome, bound)
            verdict = _verdict(other := Whole(oracle, trial, bound))
        except ReferenceFailed as error:
            said = f"One sample is unchecked, since its error bound cannot be had: {error}"
            oracle.session.case.notes.append(plain(said))
            continue
        yield sample, other, verdict


def _verdict(whole: Whole) -> Verdict:
    """Give the verdict on a run's outputs, by the default tolerance and with no second opinion."""
    assert whole.bound
    session, graph = whole.oracle.session, whole.oracle.cutter.graph
    assessor = Assessor(graph, session.target.capabilities, Tolerance(), None)
    return assessor.trial(whole.trial, whole.bound).verdict


def counts(verdict: Verdict, made: Made, session: Session) -> bool:
    """Say whether a verdict on a made-up sample counts against the model.

    Made-up values may be undefined for the model, and the user's measure is for real data.
    """
    has_own_measure = session.tolerance.is_given or session.case.original
    is_loss = verdict == "overflow" or (verdict == "rounding" and not has_own_measure)
    return verdict == "wrong" or (is_loss and made.is_lifelike)


def adopted(whole: Whole, findings: Findings) -> Whole:
    """Record the chosen sample's run, and whether later trials may overflow as harmlessly."""
    assert whole.bound
    errors = list((whole.trial.differences or {}).values())
    findings.record(whole=whole.trial, outputs=whole.trial.actual, errors_so_far=errors)
    whole.oracle.session.target.progress.enter("Reading the inner tensors")
    values = whole.oracle.cutter.values
    is_harmless = not whole.trial.wrong or overflow.overflow_is_harmless(whole.bound, values)
    findings.record(forgives_overflow=is_harmless)
    return replace(whole, oracle=replace(whole.oracle, forgives_overflow=is_harmless))


def _explain_reference_failure(oracle: Oracle, findings: Findings, message: str) -> None:
    cutter, facts = oracle.cutter, findings.facts
    result = explain_reference_failure(cutter.reference, cutter.graph, cutter.sample, message)
    findings.conclude(replace(result, sample=facts.sample, log=facts.log))
