"""Judge an engine that the user has built. It cannot be cut, so there is no search."""

from collections.abc import Container, Sequence
from dataclasses import replace

from trt_bisect.judge import Obstacle, Tolerance
from trt_bisect.judge.verdict import WORST_FIRST
from trt_bisect.loading.outputs import Given
from trt_bisect.search.check.given_outputs import check_outputs
from trt_bisect.search.check.samples import counts
from trt_bisect.search.classify import Assessor
from trt_bisect.search.oracle import Oracle
from trt_bisect.search.result import Result
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph.bodies import untaken
from trt_bisect.tensors import Tensors
from trt_bisect.trials.outcome import Outcome


def check_engine(
    oracle: Oracle,
    outcome: Outcome,
    of_each: Sequence[Outcome],
    reached: Container[tuple[str, str]],
) -> Result:
    """Give the result for the worst of a built engine's runs.

    `of_each` has the outcome for each sample, and `reached` the bodies that those run.
    """
    session, own = oracle.session, len(oracle.session.case.samples)
    assessor = Assessor.of(session, session.case.graph)
    result = _worst_run(assessor, session, session.case.samples, of_each[:own])
    by_default = replace(assessor, tolerance=Tolerance())
    for number, made in enumerate(session.case.made_up, own):
        if result.diagnoses:
            break
        other = _worst_run(by_default, session, [made.sample], [of_each[number]])
        is_worse = WORST_FIRST.index(other.verdict) < WORST_FIRST.index(result.verdict)
        if is_worse and counts(other.verdict, made, session):
            result = replace(other, sample=number)
    if result.verdict == "match" and not session.case.is_only_as_given:
        cutter = oracle.cutter
        idle = (
            x for index in sorted(cutter.graph.in_use()) for x in untaken(cutter, index, reached)
        )
        if body := next(idle, None):
            result = replace(result, obstacle=Obstacle.BRANCH_NOT_RUN, detail=body.in_words)
    if result.agreement:
        result = replace(result, agreement=replace(result.agreement, runs=outcome.runs))
    return replace(result, hints=(), log=outcome.log).noting(  # The buffers were ours.
        "A built engine cannot be cut into subgraphs. To find the node, give tb.TensorRT the "
        "options that it was built with, or give a function that makes a runner for any model."
    )


def _worst_run(
    assessor: Assessor, session: Session, samples: Sequence[Tensors], outcomes: Sequence[Outcome]
) -> Result:
    precision = assessor.target.precision
    declared = None if precision == "tf32" else precision
    results = []
    for which in range(max(len(each.distinct) for each in outcomes)):
        runs = (each.distinct[-which] for each in outcomes)
        given = [{name: Given(array) for name, array in run.items()} for run in runs]
        results.append(check_outputs(assessor, session.reference, samples, given, declared))
    result = min(results, key=lambda each: WORST_FIRST.index(each.verdict))
    if len({bool(each.diagnoses) for each in results}) > 1:
        runs_in_all = sum(each.runs for each in outcomes)
        return result.noting(f"Of {runs_in_all} runs, some were right and some were not.")
    return result
