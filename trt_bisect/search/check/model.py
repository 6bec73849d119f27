"""Build and run the untouched model, and choose the sample to go on with."""

import contextlib
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trt_bisect.judge import Doubt, ErrorBound, Evidence, ReferenceFailed, overflow
from trt_bisect.judge.verdict import WORST_FIRST
from trt_bisect.loading.outputs import Given
from trt_bisect.search.check.around_gaps import Search, check_around_gaps
from trt_bisect.search.check.given_outputs import check_outputs
from trt_bisect.search.check.repeats import call_again, is_news, unsteady
from trt_bisect.search.check.shortlist import shortlist
from trt_bisect.search.check.unrunnable import explain_reference_failure
from trt_bisect.search.classify import Assessor
from trt_bisect.search.fault import Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.locate import early_requests, unfused_request
from trt_bisect.search.oracle import Oracle, Request, Trial, Trials, first_request, judged
from trt_bisect.search.result import Diagnosis, Result
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import Cutter, shape_samples
from trt_bisect.tensors import identical
from trt_bisect.trials.budget import BudgetSpent
from trt_bisect.trials.outcome import Outcome
from trt_bisect.trials.runner import Build
from trt_bisect.trials.workers import FEW_NODES

# Starting more would slow the model's own build, so the rest wait for a fault.
_EARLY_WORKERS = 5


def check(session: Session, findings: Findings, search: Search) -> Whole | None:
    """None if there is nothing to locate, and `findings` then has the result.

    `search` is for the rest of a model with ops that the reference lacks.
    """
    case, target = session.case, session.target
    oracle = _choose(session, findings, 0)
    _ = session.reference.runner.capabilities  # A bad set-up should not wait for a long build.
    if case.is_generated and case.profiles and not target.capabilities.cannot_run:
        assert isinstance(case.samples, list)
        for sample in shape_samples(case.graph, case.profiles, session.reference):
            if not any(identical(sample, each) for each in case.samples):
                case.samples.append(sample)
    started, build = time.monotonic(), _submit(session)
    target.progress.nodes = len(case.graph.nodes)
    target.progress.enter("Building the model")
    target.ask_for(build)
    try:
        bound = _prefetch(oracle)
        if bound and case.profiles and target.capabilities.specialises:
            _judge_ahead(oracle, bound, build)
    except (KeyboardInterrupt, BudgetSpent):
        if early := build.so_far:
            _record(early, oracle, findings)
        raise
    outcome = target.outcome(build)
    seconds = time.monotonic() - started
    whole = _judge(outcome, oracle, bound, findings, search)
    if whole and not whole.trial.is_faulty and (again := call_again(session, seconds)):
        whole = replace(whole, runs=whole.runs + again.runs)
        if is_news(again, outcome):
            outcome, oracle = again, _choose(session, findings, 0)
            whole = _judge(outcome, oracle, None, findings, search)
    _compare_runs(whole, outcome, findings)
    return whole


def check_values(session: Session, findings: Findings, search: Search) -> Whole | None:
    """Build it once more. None unless it then runs, and is wrong."""
    if (outcome := session.target.outcome(_submit(session))).failure:
        return None
    whole = _judge(outcome, _choose(session, findings, 0), None, findings, search)
    _compare_runs(whole, outcome, findings)
    return whole if whole and whole.trial.wrong else None


def _submit(session: Session) -> Build:
    case, runs = session.case, session.target.many_runs
    return session.target.submit(
        case.graph.model, case.samples, case.profiles, quick=True, runs=runs
    )


def _compare_runs(whole: Whole | None, outcome: Outcome, findings: Findings) -> None:
    if whole and whole.trial.wrong and whole.bound:
        session, ran = whole.oracle.session, outcome.of_sample(findings.facts.sample)
        took_turns = session.target.capabilities.specialises and bool(session.case.profiles)
        findings.note(*unsteady(whole.bound, ran, took_turns=took_turns))
        session.target.fault_shows_late |= whole.trial.actual is not ran.first


def _judge(
    outcome: Outcome, oracle: Oracle, bound: ErrorBound | None, findings: Findings, search: Search
) -> Whole | None:
    session, can = oracle.session, oracle.session.target.capabilities
    if failed := _record(outcome, oracle, findings):
        return _failing_sample(Whole(oracle, failed), len(outcome.before_failure), findings)
    outcomes = list(map(outcome.of_sample, range(len(outcome.results))))
    if result := Assessor.of(session, session.case.graph).without_values(outcome):
        findings.record(obstacle=result.obstacle, detail=result.detail)
    elif not can.takes_any_model:
        findings.conclude(_check_engine(session, outcome, outcomes))
        findings.record(outputs_of_all=outcome.results)
    else:
        chosen, expected = shortlist(session, outcomes, findings)
        if whole := _worst_sample(oracle, bound, chosen, findings, search):
            findings.record(outputs_of_all=outcome.results, expected_of_all=expected)
            return replace(whole, runs=outcome.runs)
    return None


def _choose(session: Session, findings: Findings, sample: int) -> Oracle:
    case = session.case
    cutter = Cutter(case.graph, case.samples[sample], case.profiles, session.reference)
    findings.choose(sample, oracle := Oracle(Trials(session, cutter)))
    return oracle


def _record(outcome: Outcome, oracle: Oracle, findings: Findings) -> Trial | None:
    """A failure is a result already, even if the search is stopped right now."""
    trial = Trial(oracle.cutter.whole, outcome.failure, log=outcome.log)
    findings.record(log=outcome.log, whole=trial if trial.failure else None)
    return findings.facts.whole


def _bound_of_whole(oracle: Oracle) -> ErrorBound:
    return oracle.error_bound(oracle.cutter.test_case(oracle.cutter.whole))


def _prefetch(oracle: Oracle) -> ErrorBound | None:
    """While the untouched model builds, do what will be needed if it runs."""
    case, target = oracle.session.case, oracle.session.target
    can = target.capabilities
    if target.width == 1 or can.cannot_run or can.has_dummy_scales or not can.takes_any_model:
        return None
    is_large = len(case.graph.nodes) > FEW_NODES
    target.warm_up(_EARLY_WORKERS if is_large else 2)
    if len(case.samples) == 1:
        if is_large and (guess := oracle.cutter.with_zeros()):  # The real values take a while.
            uncut = (x for x in _next_builds(oracle.on(guess)) if x.subgraph.untouched)
            oracle.trials.prefetch(uncut, guess)
        oracle.trials.prefetch(_next_builds(oracle))
    bound = _bound_of_whole(oracle)
    bound.prefetch(typical=True)
    if is_large:
        oracle.session.reference.runner.warm_up()
    return bound


def _judge_ahead(oracle: Oracle, bound: ErrorBound, build: Build) -> None:
    """While specialised kernels compile, make the draws that the unfused build's outputs need."""
    if outputs := oracle.trials.peek(unfused_request(oracle), build):
        with contextlib.suppress(ReferenceFailed):
            if not bound.agrees(outputs, quick=True):
                oracle.session.target.warm_up()
                bound.measure(outputs)


def _next_builds(oracle: Oracle) -> list[Request]:
    return [first_request(oracle, oracle.cutter.whole), *early_requests(oracle)]


def _check_engine(session: Session, outcome: Outcome, samples: Sequence[Outcome]) -> Result:
    precision = session.target.capabilities.precision
    declared = None if precision == "tf32" else precision
    assessor = Assessor.of(session, session.case.graph)
    results = []
    for which in range(max(len(each.distinct) for each in samples)):
        runs = (each.distinct[-which] for each in samples)
        given = [{name: Given(array) for name, array in run.items()} for run in runs]
        results.append(
            check_outputs(assessor, session.reference, session.case.samples, given, declared)
        )
    result = min(results, key=lambda each: WORST_FIRST.index(each.verdict))
    if len({bool(each.diagnoses) for each in results}) > 1:
        result = result.noting(f"Of {outcome.runs} runs, some were right and some were not.")
    if result.agreement:
        result = replace(result, agreement=replace(result.agreement, runs=outcome.runs))
    return replace(result, hints=(), log=outcome.log).noting(  # The buffers were ours.
        "A built engine cannot be cut into subgraphs. To find the node, give tb.TensorRT the "
        "options that it was built with, or give a function that makes a runner for any model."
    )


def _failing_sample(whole: Whole, likeliest: int, findings: Findings) -> Whole | None:
    oracle, trial, session = whole.oracle, whole.trial, whole.oracle.session
    failure, samples = trial.failure, range(len(session.case.samples))
    assert failure
    doubt = None if session.target.capabilities.takes_any_model else Doubt.BUILT_ENGINE
    if failure.phase == "run" and len(samples) > 1:
        for sample in dict.fromkeys([likeliest, *samples]):
            oracle = _choose(session, findings, sample)
            if (alone := oracle.trials.run(Request(oracle.cutter.whole))).failure:
                findings.record(whole=(trial := alone))
                break
        else:
            doubt = Doubt.NO_SINGLE_SAMPLE
    if doubt:
        evidence = Evidence(trial.failure, untraced=doubt)
        findings.record(diagnoses=[Diagnosis(evidence, session.case.graph, trial)])
    elif all(gap.lacks_op for gap in oracle.cutter.gaps):
        return Whole(oracle, trial)
    else:
        _explain_reference_failure(oracle, findings, "")
        findings.note(f"It fails on {session.target.capabilities.name} too: {failure.message}")
    return None


def _worst_sample(
    oracle: Oracle,
    bound: ErrorBound | None,
    outcomes: Mapping[int, Outcome],
    findings: Findings,
    search: Search,
) -> Whole | None:
    """The first that is wrong, or else the one with the worst verdict that is furthest off."""
    session, graph = oracle.session, oracle.cutter.graph
    assessor = replace(Assessor.of(session, graph), evaluator=None)  # That comes later, for one.
    worst: tuple[tuple[int, float], int, Whole] | None = None
    unjudged: tuple[int, str] | None = None
    for sample, outcome in outcomes.items():
        if sample:
            oracle, bound = _choose(session, findings, sample), None
        try:
            bound = bound or _bound_of_whole(oracle)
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
        oracle = _choose(session, findings, unjudged[0])
        _explain_reference_failure(oracle, findings, unjudged[1])
        if findings.facts.skipped and (rest := check_around_gaps(oracle, findings.facts, search)):
            findings.conclude(rest)
        return None
    assert worst
    _, sample, whole = worst
    findings.choose(sample, whole.oracle)
    findings.record(whole=whole.trial, outputs=whole.trial.actual)
    assert whole.bound
    values = whole.oracle.cutter.values
    is_harmless = not whole.trial.wrong or overflow.overflow_is_harmless(whole.bound, values)
    findings.record(forgives_overflow=is_harmless)
    return replace(whole, oracle=replace(whole.oracle, forgives_overflow=is_harmless))


def _explain_reference_failure(oracle: Oracle, findings: Findings, message: str) -> None:
    cutter, facts = oracle.cutter, findings.facts
    result = explain_reference_failure(cutter.reference, cutter.graph, cutter.sample, message)
    findings.conclude(replace(result, sample=facts.sample, log=facts.log))
