"""For a model with no fault: how close it is, and where the difference comes from."""

import contextlib
from collections.abc import Container, Mapping

import numpy as np

from trt_bisect.graph import edit
from trt_bisect.judge.causes.ties import flipped_ties
from trt_bisect.judge.causes.undefined import random_source
from trt_bisect.judge.difference import Difference, distance, relative
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.judge.values import ModelValues
from trt_bisect.search.oracle.marking import Scan
from trt_bisect.search.result import Agreement, Diagnosis, Result
from trt_bisect.tensors import Tensors, is_float

_CANDIDATES = 16
_CONTRIBUTORS = 5


def conclude_without_fault(
    result: Result,
    bound: ErrorBound,
    differences: Mapping[str, Difference],
    values: ModelValues,
    observed: Tensors,
    breach: str | None,
    vouched: Container[str] = (),
) -> None:
    """Set the verdict. `breach` says how the user's own tolerance is exceeded, if it is.

    `vouched` are outputs that were checked node by node, and so need no comparing of their own.
    """
    graph = values.graph
    unequal = [name for name, each in differences.items() if each.unequal_elements]
    if cause := random_source(graph, unequal):
        result.add(
            Diagnosis(cause.verdict, culprit=graph.position(cause.node), reason=cause.reason)
        )
        return
    result.agreement = agreement = Agreement(list(differences.values()), {}, breach=breach)
    with contextlib.suppress(ReferenceFailed):
        agreement.typical = bound.typical_error()
        agreement.ties = flipped_ties(values, observed, bound.precision)
    result.verdict = "rounding" if breach else "match"
    compared = {name for name, each in differences.items() if each.is_compared or name in vouched}
    if not breach and (lacking := [name for name in graph.outputs if name not in compared]):
        result.verdict = "unchecked"
        result.reason = f"No fault was found, but the outputs {lacking} were not compared."
    _tell_of_nan(result, bound.expected, values)


def _tell_of_nan(result: Result, expected: Tensors, values: ModelValues) -> None:
    """NaN on both sides agrees, but it hides any fault, and may be what the user came about."""
    floats = {name: np.isnan(x) for name, x in expected.items() if is_float(x.dtype) and x.size}
    spoilt = [name for name, is_nan in floats.items() if is_nan.any()]
    if not spoilt:
        return
    origin = _first_nan(values, spoilt)
    if result.verdict == "match" and all(is_nan.all() for is_nan in floats.values()):
        result.verdict = "unchecked"
        result.reason = f"The reference gives only NaN too, so a fault could not show.{origin}"
        result.next_step = "Mend the inputs or the model, and try again."
    else:
        result.notes.append(f"The reference gives NaN in {spoilt} too.{origin}")


def _first_nan(values: ModelValues, outputs: list[str]) -> str:
    graph = values.graph
    for index in sorted(graph.ancestors(graph.producers(outputs))):
        for name in (*graph.reads[index], *graph.writes[index]):
            if name in values and is_float(values[name].dtype) and np.isnan(values[name]).any():
                if name in graph.producer:
                    return f" It starts at '{graph.nodes[index].name}'."
                return f" The {'input' if name in graph.inputs else 'weight'} '{name}' holds NaN."
    return ""


def contributors(bound: ErrorBound, values: ModelValues, scan: Scan) -> list[tuple[int, float]]:
    """The nodes whose own rounding, added to the reference alone, moves the outputs most."""
    graph = values.graph
    seen = {
        name: values.typed(name, array)
        for name, array in scan.seen.items()
        if name in scan.own and name in graph.producer and array.shape == values[name].shape
    }
    rounded = [n for n in seen if is_float(seen[n].dtype) and scan.own[n].relative_error]
    rounded.sort(key=lambda name: -scan.own[name].relative_error)
    model, feeds = edit.pin(graph.model, seen)
    try:
        exact = values.reference.every_value(model, values.inputs | feeds)
    except ReferenceFailed:
        return []
    effects: dict[int, float] = {}
    for name in rounded[:_CANDIDATES]:
        own_error = seen[name].astype(exact[name].dtype) - exact[name]
        outputs = values.run_with({name: values[name] + own_error}) or {}
        errors = [
            relative(distance(expected, outputs[output]), expected)
            for output, expected in bound.expected.items()
            if output in outputs and outputs[output].shape == expected.shape
        ]
        effects[graph.producer[name]] = max(errors, default=0.0)
    ranked = sorted(effects.items(), key=lambda pair: -pair[1])
    return ranked[:_CONTRIBUTORS]
