"""Judge outputs that were computed elsewhere. There is no target to run, so no search."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import Graph, cut
from trt_bisect.judge import Cause, Difference, ErrorBound, Hints, ModelValues, Tolerance, explain
from trt_bisect.judge.evidence import Evidence, Obstacle
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.judge.second_opinion import SecondOpinion
from trt_bisect.judge.verdict import WORST_FIRST
from trt_bisect.loading.case import Case
from trt_bisect.loading.outputs import Given
from trt_bisect.search.check.unrunnable import explain_reference_failure
from trt_bisect.search.classify import agreeing, in_detail, with_second_opinion
from trt_bisect.search.oracle import Trial
from trt_bisect.search.result import Diagnosis, Result
from trt_bisect.search.subgraph import Subgraph
from trt_bisect.tensors import Tensors

# FP16 is only a guess when no precision was declared, so the error must also be of its size.
_TIMES_TYPICAL = 8.0
_ENOUGH_ELEMENTS = 16


def check_outputs(
    case: Case,
    reference: Reference,
    evaluator: SecondOpinion | None,
    outputs: Sequence[Mapping[str, Given]],
    tolerance: Tolerance,
    precision: Arithmetic | None,
) -> Result:
    """The result for the first sample with a fault, or else for the least good one."""
    results = []
    for index, (sample, given) in enumerate(zip(case.samples, outputs, strict=True)):
        result = _check_sample(case.graph, reference, sample, given, tolerance, precision)
        if result.expected and not result.skipped:
            expected = {n: result.expected[n] for n in case.graph.outputs if n in result.expected}
            model, allowed = case.graph.model, precision or "tf32"
            bound = ErrorBound(reference, model, sample, allowed, expected=expected)
            result = with_second_opinion(result, evaluator, bound)
        results.append(replace(result, sample=index))
        if result.diagnoses:
            break
    return min(results, key=_worst_first)


def _worst_first(result: Result) -> tuple[int, bool]:
    needs_fp16 = result.verdict == "match" and result.agreement and result.agreement.needs_fp16
    return WORST_FIRST.index(result.verdict), not needs_fp16


def _check_sample(
    graph: Graph,
    reference: Reference,
    sample: Tensors,
    given: Mapping[str, Given],
    tolerance: Tolerance,
    precision: Arithmetic | None,
) -> Result:
    try:
        bound = ErrorBound(reference, graph.model, sample, precision or "tf32")
        return _judge(graph, bound, given, tolerance, precision)
    except ReferenceFailed as error:
        gap = explain_reference_failure(reference, graph, sample, str(error))
    # Check the outputs that do not depend on an op that the reference lacks.
    lost = graph.descendants(graph.position(node.name) for node in gap.skipped)
    left = {n: x for n, x in given.items() if n in graph.producer and graph.producer[n] not in lost}
    if not gap.skipped or not left or tolerance.accept:  # The user's function expects every output.
        return gap
    rest = Graph(cut.prune(graph, list(left), graph.outputs))
    sample = {name: sample[name] for name in rest.inputs}
    result = _check_sample(rest, reference, sample, left, tolerance, precision)
    if result.verdict == "match":
        result = replace(result, obstacle=Obstacle.OTHER_OUTPUTS_AGREE, detail=str(list(left)))
    return result.as_part_of(graph, gap.skipped)


def _judge(
    graph: Graph,
    strict: ErrorBound,
    given: Mapping[str, Given],
    tolerance: Tolerance,
    precision: Arithmetic | None,
) -> Result:
    reference, sample, bound = strict.reference, strict.inputs, strict
    reference.runner.progress.enter("Comparing the outputs")
    hints, may_be_fp16 = Hints(strict, given), precision is None
    actual, notes = hints.plain(), list(hints.odd_sizes())
    differences = strict.measure(actual)

    def faulty(judge: ErrorBound, cause: Cause | None, found: Sequence[str] = ()) -> Result:
        measured = differences if judge is strict else looser
        wrong = [each for each in measured.values() if each.is_wrong]
        trial = Trial(Subgraph(frozenset()), None, measured, wrong, actual, expected=judge.expected)
        trial = replace(trial, allowance=judge.allowances(in_full=False))
        result = Result([Diagnosis(Evidence(cause=cause), graph, trial)], notes=notes, hints=found)
        return replace(result, expected=sample | strict.expected, outputs=actual)

    if _any_wrong(differences):
        if may_be_fp16:
            bound = ErrorBound(reference, graph.model, sample, "fp16")
        looser = bound.measure(actual)
        if cause := explain(bound, actual):
            return faulty(bound, cause)
        # A mistake that explains the outputs closely beats the guess that they are FP16's.
        reference.runner.progress.enter("Trying common mistakes")
        found = hints.find(strict.precision)
        if _any_wrong(looser):
            return faulty(bound, None, found or (hints.find("fp16") if may_be_fp16 else ()))
        if found or not _is_typical(bound, looser):
            return faulty(strict, None, found)
        differences = looser
    values = ModelValues(reference, graph, sample)
    result = agreeing(graph, bound.expected, differences, tolerance.breach(bound.expected, actual))
    result = in_detail(replace(result, notes=notes), bound, values, actual)
    agreement = result.agreement and replace(result.agreement, needs_fp16=bound is not strict)
    return replace(result, agreement=agreement, expected=values.computed, outputs=actual)


def _any_wrong(differences: Mapping[str, Difference]) -> bool:
    return any(each.is_wrong for each in differences.values())


def _is_typical(bound: ErrorBound, differences: Mapping[str, Difference]) -> bool:
    return all(
        differences[name].relative_error <= _TIMES_TYPICAL * most
        for name, (_, most) in bound.typical_error().items()
        if name in differences and most and bound.expected[name].size >= _ENOUGH_ELEMENTS
    )
