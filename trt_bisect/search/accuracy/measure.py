"""Hold the outputs on all samples to the user's own measure, and to the model's original."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph, edit
from trt_bisect.graph.pairing import stored_weight
from trt_bisect.judge import Agreement, Cause, Evidence, Obstacle, ReferenceFailed, overflow
from trt_bisect.judge.causes.overflow import Loss
from trt_bisect.judge.difference import largest_relative_error
from trt_bisect.search.accuracy.goal import Goal
from trt_bisect.search.accuracy.other_model import other_than_original
from trt_bisect.search.classify import check_scales
from trt_bisect.search.findings import Findings
from trt_bisect.search.remedy import Accuracy
from trt_bisect.search.result import Diagnosis
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import Cutter
from trt_bisect.tensors import FP16_MAX, Array, Tensors

_MOST_TRIED = 16


def measure_accuracy(session: Session, findings: Findings) -> Goal | None:
    """Hold all samples to the tolerance and the original, and record the result.

    A loss that it finds is `rounding` or `overflow`, and never changes a fault's verdict.
    """
    case, facts = session.case, findings.facts
    # What the conversion lost can be told without the target.
    is_emulated = bool(case.original) and facts.obstacle is Obstacle.CANNOT_RUN
    if not is_emulated and not facts.outputs_of_all:
        if case.original:
            findings.note("The model was not compared with its original, for lack of outputs.")
        elif session.tolerance.accept_all:
            findings.note("accept_all was not called, for lack of outputs.")
        return None
    if scales := session.target.capabilities.scales:
        findings.record(scales=check_scales(findings.oracle.cutter.values, scales))
    goal = Goal(session, case.samples, facts.expected_of_all)
    if not (case.original or session.tolerance.accept_all):
        return goal
    session.target.progress.enter("Measuring accuracy")
    try:
        _ = goal.expected
    except ReferenceFailed as error:
        which = "original" if case.original else "the model on every sample"
        raise BisectError(f"The reference cannot run {which}: {error}") from None
    if case.original:
        findings.note(*_caveats(goal))
    converted = _converted(goal) if case.original else None
    if not (actual := facts.outputs_of_all or converted):
        return None
    accuracy = Accuracy(len(actual), goal.figure(actual), is_emulated)
    worst = int(np.argmax(goal.errors(actual)))
    falls_short = bool(accuracy.before.breach)
    # Our own conversion is of that original, and needs no explaining while it holds.
    is_in_question = falls_short or not session.steps.is_conversion
    if converted:
        added = max(map(largest_relative_error, converted, actual))
        along = goal.along(case.graph.model, worst) if is_in_question else {}
        accuracy = replace(
            accuracy,
            conversion=max(goal.errors(converted)),
            added=None if is_emulated else added,
            along=along,
            inherited=_inherited(case.graph, along),
        )
    findings.record(accuracy=accuracy)
    may_be_other = case.original and is_in_question
    if may_be_other and (flaw := other_than_original(goal, worst, falls_short=falls_short)):
        findings.record(flaw=facts.flaw or flaw)
        return None  # No wider type would mend that.
    if not findings.reducers and not facts.diagnoses:
        _conclude(goal, accuracy, worst, actual[worst], findings)
    return goal


def _caveats(goal: Goal) -> Iterator[str]:
    if unlike := goal.pairing.unlike:
        yield (
            f"{len(unlike)} of the weights, from '{unlike[0]}' on, differ from the original's by "
            "more than rounding. Check that it is the right model. No repair takes those weights."
        )


def _converted(goal: Goal) -> Sequence[Tensors] | None:
    """Emulate the model in its own types, whatever the builder's flags are."""
    try:
        return goal.on_reference(goal.emulated(goal.graph.model, by_flags=False), goal.samples)
    except ReferenceFailed:
        return None


def _inherited(graph: Graph, along: Mapping[str, float]) -> dict[str, float]:
    """Find the largest error that reaches each node.

    A node that the original lacks passes on what it gets.
    """
    carried, inherited = list[float](), {}
    for index, node in enumerate(graph.nodes):
        inherited[node.name] = max((carried[each] for each in graph.parents(index)), default=0.0)
        carried.append(along.get(node.name, inherited[node.name]))
    return inherited


def _conclude(
    goal: Goal, accuracy: Accuracy, worst: int, actual: Tensors, findings: Findings
) -> None:
    agreement, breach = findings.facts.agreement, accuracy.before.breach
    if breach:
        findings.record(obstacle=None, agreement=replace(agreement or Agreement(), breach=breach))
        if goal.session.case.original and (cause := _overflow(goal, worst, actual)):
            findings.record(
                diagnoses=[Diagnosis(Evidence(cause=cause), goal.graph)], agreement=None
            )
    elif agreement:
        findings.record(agreement=replace(agreement, breach=None, contributors=()))


def _overflow(goal: Goal, worst: int, actual: Tensors) -> Cause | None:
    """Find weights or values that FP16 cannot hold, if they alone give much of the error."""
    graph, expected = goal.graph, goal.expected[worst]
    much = min(largest_relative_error(expected, actual), 1.0) / 2
    if clamped := list(_beyond_fp16(goal)):
        model, feeds = edit.pin(goal.source.model, {x.theirs: x.value for x in clamped})
        (result,) = goal.on_reference(edit.widen(model), [goal.given(worst) | feeds])
        if largest_relative_error(expected, result) >= much:
            name, largest = clamped[0].ours, clamped[0].largest
            said = f"It reads the weight '{name}', which reaches {largest:.6g} in the original"
            reader = graph.nodes[graph.consumers[name][0]].name
            return Cause("overflow", reader, f"{said}; FP16 ends at {FP16_MAX:g}.")
    values = Cutter(graph, goal.samples[worst], (), goal.session.reference).values
    precision = goal.session.target.capabilities.precision
    losses = [each for each in overflow.losses(values, precision) if not each.is_underflow]

    def outputs(some: Sequence[Loss]) -> Tensors:
        return values.run_with({each.tensor: each.outcomes[0] for each in some}) or {}

    right = {name: values[name] for name in expected}
    spoilt = outputs(losses) if losses else {}
    if largest_relative_error(right, spoilt) < much and not goal.breach([right], [spoilt]):
        return None
    # A mask may overflow and do no harm, so the one that is named must do some by itself.
    for loss in losses[:_MOST_TRIED]:
        if largest_relative_error(right, outputs([loss])) >= much / _MOST_TRIED:
            return overflow.cause_of(loss, values)
    return None


class _Clamped(NamedTuple):
    ours: str
    theirs: str
    value: Array
    """The original's, but for the elements that are out of range."""
    largest: float


def _beyond_fp16(goal: Goal) -> Iterator[_Clamped]:
    graph, source = goal.graph, goal.source
    for ours, theirs in goal.pairing.weights.items():
        new, old = stored_weight(graph, ours), stored_weight(source, theirs)
        if new is not None and old is not None and new.dtype == "f2" and new.shape == old.shape:
            size = np.where(np.isfinite(old), np.abs(old), 0)
            if (largest := float(size.max(initial=0))) > FP16_MAX:
                value = np.where(size > FP16_MAX, new.astype(old.dtype), old)
                yield _Clamped(ours, theirs, value, largest)
