"""Make a second sample at the first one's shapes, so that a result which is stale shows."""

import re

from trt_bisect.graph import Graph, edit
from trt_bisect.graph.dimensions import names_of
from trt_bisect.graph.shaping import sizing_inputs
from trt_bisect.loading.case import Case, Made
from trt_bisect.portable.values import other_values
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import lacks_op
from trt_bisect.tensors import FEW_SAMPLES, Tensors, identical, shapes_of

_BATCH = re.compile(r".*batch.*|[nb]|bs", re.IGNORECASE)


def add_twin(session: Session) -> None:
    """Add it to the case, unless the user has given such a sample, or wants no other."""
    case, first = session.case, session.case.samples[0]
    if case.is_only_as_given:
        return
    sizing = sizing_inputs(case.graph)
    twin = {
        name: x if name in sizing and x.ndim <= 1 else other_values(x) for name, x in first.items()
    }
    alike = (x for x in case.samples[1:FEW_SAMPLES] if shapes_of(x) == shapes_of(first))
    if identical(twin, first) or not all(identical(each, first) for each in alike):
        return
    (outcome,) = session.reference.run_each(edit.widen(case.graph.model), [twin])
    if outcome.first:
        case.made_up.append(Made(twin, outcome.first, is_lifelike=False, is_twin=True))
    elif outcome.failure and lacks_op(outcome.failure.message):
        # With no reference, only the target's own rows can be held against each other.
        for sample in filter(None, (_with_equal_rows(case, twin), twin)):
            case.made_up.append(Made(sample, None, is_lifelike=False, is_twin=True))


def batch_name(graph: Graph) -> str | None:
    """Give the name of the inputs' first dimension, if they share one that says it is a batch."""
    names = {axes[0] for axes in map(names_of, graph.inputs.values()) if axes and axes[0]}
    return min(names) if len(names) == 1 and _BATCH.fullmatch(min(names)) else None


def _with_equal_rows(case: Case, sample: Tensors) -> Tensors | None:
    """Repeat the first row of each batched input, if the profile admits more than one."""
    batch = batch_name(case.graph)
    batched = [n for n, value in case.graph.inputs.items() if names_of(value)[:1] == [batch]]
    if not batched or len(case.profiles) != 1 or not all(len(sample[n]) for n in batched):
        return None
    most = min(case.profiles[0][name][2][0] for name in batched)
    rows = min(most, max(len(sample[batched[0]]), 3))
    return sample | {n: sample[n][:1].repeat(rows, 0) for n in batched} if rows > 1 else None
