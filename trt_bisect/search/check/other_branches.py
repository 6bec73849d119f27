"""Make samples that take the branches which the user's own do not, on the same engine."""

from collections.abc import Iterator, Sequence
from itertools import islice

import numpy as np
from onnx import ValueInfoProto

from trt_bisect.graph import Graph, edit, inline, walk
from trt_bisect.graph.shaping import is_shaped_by
from trt_bisect.loading.case import Made
from trt_bisect.search.findings import Findings
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph.bodies import controls
from trt_bisect.tensors import FEW_SAMPLES, Array, Tensors, is_float

_MOST_TRIED = 8
_LONGEST_SETTING = 8


def in_other_branches(
    session: Session, others: Sequence[Tensors], findings: Findings
) -> list[Made]:
    """Make samples that run further bodies, each by changing one input.

    Records the bodies that these, `others` and the user's own run.
    """
    case, graph = session.case, session.case.graph
    constant = graph.data_free(shapes=False)
    deciding = [
        x
        for x in graph.nodes
        if walk.op(x) in ("If", "Loop") and not constant.issuperset(controls(x))
    ]
    if not deciding or case.is_only_as_given:
        return []
    names = dict.fromkeys(name for node in deciding for name in controls(node))
    model = edit.widen(edit.mark(graph.model, (ValueInfoProto(name=name) for name in names)))

    def bodies_run(values: Tensors | None) -> set[tuple[str, str]]:
        run = ((node.name, inline.body_run(node, values or {})) for node in deciding)
        return {(name, body) for name, body in run if body}

    given = [*case.samples[:FEW_SAMPLES], *others]
    reached = set().union(*(bodies_run(x.first) for x in session.reference.run_each(model, given)))
    idle = [
        x
        for x in deciding
        if sum(name == x.name for name, _ in reached) < len(list(walk.bodies(x)))
    ]
    conditions = [name for node in idle for name in controls(node)]
    changed = list(islice(_changed(graph, first := given[0], conditions), _MOST_TRIED))
    made = []
    for sample, outcome in zip(changed, session.reference.run_each(model, changed), strict=True):
        if (
            (values := outcome.first)
            and bodies_run(values) - reached
            and all(map(_is_finite, values.values()))
        ):
            # Zeros may take a branch, and yet show nothing of what it computes.
            if all(x.any() for x in sample.values() if is_float(x.dtype) and x.size):
                reached |= bodies_run(values)
            floats = (name for name, array in sample.items() if is_float(array.dtype))
            is_lifelike = all(sample[name] is first[name] for name in floats)
            expected = {name: values[name] for name in graph.outputs if name in values}
            made.append(Made(sample, expected, is_lifelike=is_lifelike))
    findings.record(bodies_run=frozenset(reached))
    return made


def _changed(graph: Graph, sample: Tensors, conditions: list[str]) -> Iterator[Tensors]:
    """Yield the sample with other values in one input on which the conditions depend.

    Flags and integers come before floats.
    """
    earlier = graph.ancestors(graph.producers(conditions))
    read = {*conditions, *(name for index in earlier for name in graph.reads[index])}
    for name in sorted(read.intersection(sample), key=lambda n: (is_float(sample[n].dtype), n)):
        array = sample[name]
        if array.dtype == bool:
            yield sample | {name: np.asarray(~array)}
        elif is_float(array.dtype):
            yield from (sample | {name: np.asarray(x)} for x in (-array, np.zeros_like(array)))
        elif (
            array.dtype.kind in "iu"
            and array.size <= _LONGEST_SETTING
            and not _sets_a_shape(graph, name)
        ):
            yield from (
                sample | {name: np.full_like(array, x)} for x in (0, 1) if (array != x).any()
            )


def _sets_a_shape(graph: Graph, name: str) -> bool:
    """Say whether an input's values may decide a shape, so that a profile must allow them."""
    after = graph.descendants(graph.consumers.get(name, ()))
    others = {*graph.producer, *graph.inputs, *graph.weights} - {
        name,
        *(n for i in after for n in graph.writes[i]),
    }
    plain = (graph.nodes[index] for index in after if not any(walk.bodies(graph.nodes[index])))
    return any(is_shaped_by(node, others) for node in plain)


def _is_finite(array: Array) -> bool:
    return not is_float(array.dtype) or bool(np.isfinite(array).all())
