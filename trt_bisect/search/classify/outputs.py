"""The evidence on a model's outputs: how close they are, and where the difference comes from."""

import contextlib
from dataclasses import replace

import numpy as np
from onnx import NodeProto

from trt_bisect.graph import edit
from trt_bisect.judge import Calls, Doubt, ErrorBound, Hints, ModelValues, ReferenceFailed
from trt_bisect.judge.causes.ties import flipped_ties
from trt_bisect.judge.difference import distance, relative
from trt_bisect.judge.evidence import Obstacle
from trt_bisect.judge.verdict import obstacle_in
from trt_bisect.loading.outputs import Given
from trt_bisect.search.classify.assess import Assessor
from trt_bisect.search.fault import Whole
from trt_bisect.search.findings import Findings
from trt_bisect.search.oracle import Scan
from trt_bisect.search.result import Result
from trt_bisect.tensors import Tensors, is_float

_CANDIDATES = 16
_CONTRIBUTORS = 5


def classify_outputs(whole: Whole, findings: Findings) -> None:
    """Record what the untouched model's outputs add to the faults that were found, if any."""
    session, trial, bound = whole.oracle.session, whole.trial, whole.bound
    if bound is None:
        return
    if faults := [each.best for each in findings.reducers]:
        is_function = session.target.capabilities.is_function
        if trial.wrong and is_function and any(each.blame.is_set_up for each in faults):
            session.target.progress.enter("Trying common mistakes")
            given = {name: Given(array) for name, array in trial.actual.items()}
            findings.record(hints=Hints(bound, Calls([bound.inputs], [given])).find(bound))
        earlier, can = findings.facts.sample, session.target.capabilities
        if earlier and can.builds_once and any(x.blame.doubt is Doubt.WENT_AWAY for x in faults):
            findings.note(
                f"The engine that went wrong had run {earlier} other samples first, and those that "
                "were right had not. So the fault may need an earlier call."
            )
        is_whole_test = not session.tolerance.accept_all and not session.case.original
        is_own = findings.facts.sample < len(session.case.samples)
        is_asked = session.tolerance.is_given and is_whole_test and is_own
        if is_asked and not session.tolerance.breach(bound.expected, trial.actual):
            findings.note("Despite this fault, the outputs are within your tolerance.")
        return
    values, scan = whole.oracle.cutter.values, findings.facts.scan
    vouched = scan.vouches_for(trial.actual)
    result = Assessor.of(session, values.graph).trial(trial, bound, values, vouched)
    result = in_detail(result, bound, values, scan.seen | trial.actual)
    if agreement := result.agreement:
        shares = _shares(bound, values, scan) if agreement.breach else []
        agreement = replace(agreement, tensors_checked=len(scan.own), contributors=shares)
        agreement = replace(agreement, runs=whole.runs, tensors_left_out=scan.left_out)
    findings.record(diagnoses=result.diagnoses, agreement=agreement)
    findings.note(*result.notes)


def in_detail(result: Result, bound: ErrorBound, values: ModelValues, observed: Tensors) -> Result:
    """Add what a report says of the agreement. None of that bears on the verdict."""
    if not (agreement := result.agreement):
        return result
    with contextlib.suppress(ReferenceFailed):
        agreement = replace(agreement, typical=bound.typical_error())
        agreement = replace(agreement, ties=flipped_ties(values, observed, bound.precision))
    # NaN on both sides agrees, but it hides any fault, and may be what the user came about.
    if spoilt := [n for n, x in bound.expected.items() if is_float(x.dtype) and np.isnan(x).any()]:
        agreement = replace(agreement, nan_source=(source := _first_nan(values, spoilt)))
        if obstacle_in(agreement) is not Obstacle.ALL_NAN:
            result = result.noting(f"The reference gives NaN in {spoilt} too.{source}")
    return replace(result, agreement=agreement)


def _first_nan(values: ModelValues, outputs: list[str]) -> str:
    graph = values.graph
    for index in sorted(graph.ancestors(graph.producers(outputs))):
        for name in (*graph.reads[index], *graph.writes[index]):
            is_seen = name in values and name not in values.left_out
            if is_seen and is_float(values[name].dtype) and np.isnan(values[name]).any():
                if name in graph.producer:
                    return f" It starts at '{graph.nodes[index].name}'."
                return f" The {'input' if name in graph.inputs else 'weight'} '{name}' holds NaN."
    return ""


def _shares(bound: ErrorBound, values: ModelValues, scan: Scan) -> list[tuple[NodeProto, float]]:
    """Find the nodes whose own rounding, added to the reference alone, moves the outputs most."""
    graph = values.graph
    judged = {n: x for n, x in scan.seen.items() if n in scan.own and n in graph.producer}
    seen = {n: values.typed(n, x) for n, x in judged.items() if x.shape == values[n].shape}
    rounded = [n for n in seen if is_float(seen[n].dtype) and scan.own[n].relative_error]
    rounded = sorted(rounded, key=lambda name: -scan.own[name].relative_error)[:_CANDIDATES]
    model, feeds = edit.pin(graph.model, seen)
    try:
        exact = values.reference.every_value(model, values.inputs | feeds, rounded)
    except ReferenceFailed:
        return []
    effects: dict[int, float] = {}
    for name in rounded:
        own_error = seen[name].astype(exact[name].dtype) - exact[name]
        outputs = values.run_with({name: values[name] + own_error}) or {}
        errors = [
            relative(distance(expected, outputs[output]), expected)
            for output, expected in bound.expected.items()
            if output in outputs and outputs[output].shape == expected.shape
        ]
        effects[graph.producer[name]] = max(errors, default=0.0)
    ranked = sorted(effects.items(), key=lambda pair: -pair[1])
    return [(graph.nodes[index], error) for index, error in ranked[:_CONTRIBUTORS]]
