"""Judge outputs that were computed elsewhere. There is no target to run, so no search."""

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace

from trt_bisect.backends.base import Arithmetic
from trt_bisect.graph import Graph, cut
from trt_bisect.judge import Calls, Difference, ErrorBound, Hints, ModelValues
from trt_bisect.judge.causes.explain import may_overflow
from trt_bisect.judge.evidence import Obstacle
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.judge.verdict import WORST_FIRST
from trt_bisect.loading.outputs import Given
from trt_bisect.search.check.unrunnable import explain_reference_failure
from trt_bisect.search.classify import Assessor, in_detail
from trt_bisect.search.result import Result
from trt_bisect.tensors import Tensors
from trt_bisect.trials.outcome import Outcome

# FP16 is only a guess when no precision was declared, so the error must also be of its size.
_TIMES_TYPICAL = 8.0
_ENOUGH_ELEMENTS = 16
# They show whether the fault is in one call or in all, and each takes several runs.
_SAMPLES_AFTER_A_FAULT = 15


def check_outputs(
    assessor: Assessor,
    reference: Reference,
    samples: Sequence[Tensors],
    outputs: Sequence[Mapping[str, Given]],
    precision: Arithmetic | None,
) -> Result:
    """Give the result for the first sample with a fault, or else for the least good one."""
    results = []
    for index in range(len(samples)):
        result = _check_sample(assessor, reference, Calls(samples, outputs, index), precision)
        results.append(replace(result, sample=index, whole=None))
        if result.diagnoses:
            break
    worst = min(results, key=_worst_first)
    if worst.verdict != "wrong" or len(samples) == 1:
        return worst
    is_right = [not each.diagnoses for each in results]
    with contextlib.suppress(ReferenceFailed):
        for index in range(len(results), len(samples))[:_SAMPLES_AFTER_A_FAULT]:
            bound = ErrorBound(reference, assessor.graph.model, samples[index], precision or "fp16")
            is_right.append(
                bound.agrees(Hints(bound, Calls(samples, outputs, index)).buffers.plain)
            )
    return replace(worst, is_sample_right=is_right)


def _worst_first(result: Result) -> tuple[int, bool]:
    needs_fp16 = result.verdict == "match" and result.agreement and result.agreement.needs_fp16
    return WORST_FIRST.index(result.verdict), not needs_fp16


def _check_sample(
    assessor: Assessor,
    reference: Reference,
    calls: Calls,
    precision: Arithmetic | None,
) -> Result:
    graph, sample, given = assessor.graph, calls.inputs[calls.index], calls.outputs[calls.index]
    try:
        bound = ErrorBound(reference, graph.model, sample, precision or "tf32")
        return _judge(assessor, bound, calls, may_be_fp16=precision is None)
    except ReferenceFailed as error:
        gap = explain_reference_failure(reference, graph, sample, str(error))
    # Check the outputs that do not depend on an op that the reference lacks.
    lost = graph.descendants(graph.position(node.name) for node in gap.skipped)
    left = {n: x for n, x in given.items() if n in graph.producer and graph.producer[n] not in lost}
    if not gap.skipped or not left or assessor.tolerance.accept:  # It expects every output.
        return gap
    rest = Graph(cut.prune(graph, list(left), graph.outputs))
    sample = {name: sample[name] for name in rest.inputs}
    result = _check_sample(
        replace(assessor, graph=rest), reference, Calls([sample], [left]), precision
    )
    if result.verdict == "match":
        result = replace(result, obstacle=Obstacle.OTHER_OUTPUTS_AGREE, detail=str(list(left)))
    return result.as_part_of(graph, gap.skipped)


def _judge(assessor: Assessor, strict: ErrorBound, calls: Calls, *, may_be_fp16: bool) -> Result:
    """Choose the precision that the outputs are held to, and add the mistakes that explain them."""
    reference, sample, graph, bound = strict.reference, strict.inputs, assessor.graph, strict
    reference.runner.progress.enter("Comparing the outputs")
    hints = Hints(strict, calls)
    actual, notes = hints.buffers.plain, list(hints.buffers.odd_sizes())
    outcome, found = Outcome([actual]), list[str]()
    if is_off := not strict.agrees(actual):
        reference.runner.progress.enter("Trying common mistakes")
        found = hints.find(strict)
        reference.runner.progress.enter("Comparing the outputs")
    # A mistake that explains the outputs closely beats the guess that they are FP16's, which takes
    # most of the time to judge. But an overflow can give the same zeros as a mistake does.
    if is_off and may_be_fp16 and (not found or may_overflow(strict, "fp16")):
        bound = ErrorBound(reference, graph.model, sample, "fp16", expected=strict.expected)
    result = assessor.outcome(outcome, bound)
    if (trial := result.whole) and bound is not strict and not trial.wrong:
        if found or not _is_typical(bound, trial.differences or {}):
            result = assessor.outcome(outcome, strict)
    elif not trial or (trial.wrong and result.diagnoses[0].evidence.cause):
        found = []
    elif bound is not strict and not found:
        reference.runner.progress.enter("Trying common mistakes")
        found = hints.find(bound, {each.tensor for each in trial.wrong})
    result = replace(result, notes=notes, hints=found, outputs=actual)
    if not (agreement := result.agreement):
        return replace(result, expected=sample | strict.expected)
    values = ModelValues(reference, graph, sample)
    result = replace(result, agreement=replace(agreement, needs_fp16=bound is not strict))
    return replace(in_detail(result, bound, values, actual), expected=values.computed)


def _is_typical(bound: ErrorBound, differences: Mapping[str, Difference]) -> bool:
    return all(
        differences[name].relative_error <= _TIMES_TYPICAL * most
        for name, (_, most) in bound.typical_error().items()
        if name in differences and most and bound.expected[name].size >= _ENOUGH_ELEMENTS
    )
