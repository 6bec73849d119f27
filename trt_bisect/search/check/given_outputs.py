"""Judge outputs that were computed elsewhere. There is no target to run, so no search."""

from collections.abc import Mapping, Sequence

from trt_bisect.backends.base import Precision
from trt_bisect.graph import cut
from trt_bisect.graph.index import Graph
from trt_bisect.judge.difference import Difference
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.judge.tolerance import Tolerance
from trt_bisect.judge.user_errors.hints import Hints
from trt_bisect.judge.values import ModelValues
from trt_bisect.loading.case import Case
from trt_bisect.loading.outputs import Given
from trt_bisect.search.check.unrunnable import explain_reference_failure
from trt_bisect.search.classify.faults import explain
from trt_bisect.search.classify.outputs import conclude_without_fault
from trt_bisect.search.oracle.trials import Trial
from trt_bisect.search.result import Diagnosis, Result, Seen
from trt_bisect.search.subgraph.cutter import Subgraph
from trt_bisect.tensors import Tensors

# FP16 is only a guess when no precision was declared, so the error must also be of its size.
_TIMES_TYPICAL = 8.0
_ENOUGH_ELEMENTS = 16
_ONLY_FP16 = "The difference is what FP16 explains, and more than FP32 or TF32 does."
_UNLESS_FP16 = "If the engine was built without FP16, this is no match, so bisect the model."
_MILDEST_FIRST = ("match", "unchecked", "inconclusive", "rounding")


def check_outputs(
    case: Case,
    reference: Reference,
    outputs: Sequence[Mapping[str, Given]],
    tolerance: Tolerance,
    precision: Precision | None,
) -> Result:
    """The result for the first sample with a fault, or else for the least good one."""
    results = []
    for index, (sample, given) in enumerate(zip(case.samples, outputs, strict=True)):
        try:
            result = _check(case, reference, sample, given, tolerance, precision)
        except ReferenceFailed as error:
            result = explain_reference_failure(reference, case.graph, sample, str(error))
            if result.skipped:
                result = _check_the_rest(
                    result, case, reference, index, given, tolerance, precision
                )
        result.sample = index
        if result.diagnoses:
            return result
        results.append(result)
    return max(results, key=lambda each: (_MILDEST_FIRST.index(each.verdict), bool(each.reason)))


def _check_the_rest(
    gap: Result,
    case: Case,
    reference: Reference,
    index: int,
    given: Mapping[str, Given],
    tolerance: Tolerance,
    precision: Precision | None,
) -> Result:
    """The outputs that do not depend on an op that the reference lacks."""
    graph = case.graph
    lost = graph.descendants(graph.position(node.name) for node in gap.skipped)
    left = {n: x for n, x in given.items() if n in graph.producer and graph.producer[n] not in lost}
    if not left or tolerance.accept:  # The user's function expects every output.
        return gap
    rest = Graph(cut.prune(graph, list(left), graph.outputs))
    sample = {name: case.samples[index][name] for name in rest.inputs}
    result = check_outputs(Case(rest, [sample], [], []), reference, [left], tolerance, precision)
    result.as_part_of(graph, rest, gap.skipped)
    if result.verdict == "match":
        result.notes += [f"{result.reason} {result.next_step}"] if result.reason else []
        result.verdict, result.next_step = "unchecked", None
        result.reason = (
            f"The outputs {list(left)} agree, and the rest need ops that the reference lacks."
        )
    return result


def _check(
    case: Case,
    reference: Reference,
    sample: Tensors,
    given: Mapping[str, Given],
    tolerance: Tolerance,
    declared: Precision | None,
) -> Result:
    result, graph = Result(), case.graph
    reference.runner.progress.enter("Comparing the outputs")
    strict = bound = ErrorBound(reference, graph.model, sample, declared or "tf32")
    hints = Hints(strict, given)
    actual = hints.plain()
    result.notes += hints.odd_sizes()
    differences = strict.measure(actual)
    result.seen = Seen(sample | strict.expected, actual)
    if _any_wrong(differences):
        if declared is None:
            bound = ErrorBound(reference, graph.model, sample, "fp16")
        looser = bound.measure(actual)
        if cause := explain(bound, actual):
            culprit = graph.position(cause.node)
            trial = _trial(looser, bound, actual)
            result.add(Diagnosis(cause.verdict, trial, culprit=culprit, reason=cause.reason))
            return result
        # A mistake that explains the outputs closely beats the guess that they are FP16's.
        reference.runner.progress.enter("Trying common mistakes")
        result.hints = hints.find(strict.precision)
        if _any_wrong(looser):
            differences = looser
            if declared is None:
                result.hints = result.hints or hints.find("fp16")
        if result.hints or _any_wrong(looser) or not _is_typical(bound, looser):
            judge = bound if differences is looser else strict
            result.add(Diagnosis("wrong", _trial(differences, judge, actual)))
            return result
        differences = looser
    values = ModelValues(reference, graph, sample)
    result.seen.expected = values.computed
    breach = tolerance.breach(bound.expected, actual)
    conclude_without_fault(result, bound, differences, values, actual, breach)
    if bound is not strict and result.verdict == "match":
        result.reason, result.next_step = _ONLY_FP16, _UNLESS_FP16
    elif bound is not strict:
        result.notes.append(f"{_ONLY_FP16} {_UNLESS_FP16}")
    if result.verdict == "unchecked" and len(given) < len(graph.outputs):
        result.next_step = result.next_step or "Give the other outputs too."
    return result


def _trial(differences: dict[str, Difference], bound: ErrorBound, actual: Tensors) -> Trial:
    return Trial(
        Subgraph(frozenset()),
        differences=differences,
        wrong=[each for each in differences.values() if each.is_wrong],
        actual=actual,
        expected=bound.expected,
        allowance=bound.allowances(in_full=False),
    )


def _any_wrong(differences: Mapping[str, Difference]) -> bool:
    return any(each.is_wrong for each in differences.values())


def _is_typical(bound: ErrorBound, differences: Mapping[str, Difference]) -> bool:
    return all(
        differences[name].relative_error <= _TIMES_TYPICAL * most
        for name, (_, most) in bound.typical_error().items()
        if name in differences and most and bound.expected[name].size >= _ENOUGH_ELEMENTS
    )
