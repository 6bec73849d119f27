"""Make a second sample at the first one's shapes, so that a result which is stale shows."""

import math
import re
from collections.abc import Callable

import numpy as np

from trt_bisect.backends.earlier import NO_CALLS, Earlier, other_sample
from trt_bisect.graph import Graph, edit
from trt_bisect.graph.dimensions import names_of
from trt_bisect.graph.profiles import Place
from trt_bisect.graph.types import declared
from trt_bisect.loading.case import Case, Made
from trt_bisect.prose import shortened
from trt_bisect.search.check.earlier_calls import run_after
from trt_bisect.search.session import Session
from trt_bisect.search.subgraph import TestCase, lacks_op
from trt_bisect.tensors import FEW_SAMPLES, Tensors, identical, shapes_of
from trt_bisect.trials.outcome import Outcome

_BATCH = re.compile(r".*batch.*|b|bs", re.IGNORECASE)
# N is the batch of NCHW. With fewer axes it often counts boxes or points, which interact.
_FEWEST_AXES_FOR_N = 4
_ROWS = 3
_MOST_ELEMENTS = 2**24


def add_twin(session: Session) -> None:
    """Add a sample with other values to the case, unless the user gave one, or wants no other."""
    case, first = session.case, session.case.samples[0]
    if case.is_only_as_given:
        return
    twin = other_sample(case.graph, first)
    alike = (x for x in case.samples[1:FEW_SAMPLES] if shapes_of(x) == shapes_of(first))
    is_new = not identical(twin, first) and all(identical(each, first) for each in alike)
    # The reference may lack any op of another domain.
    may_lack_op = any(node.domain for node in case.graph.nodes)
    if not (is_new or may_lack_op):
        return
    (outcome,) = session.reference.run_each(edit.widen(case.graph.model), [twin])
    if outcome.first and is_new:
        case.made_up.append(Made(twin, outcome.first, is_lifelike=False, is_twin=True))
    elif outcome.failure and lacks_op(outcome.failure.message):
        # With no reference, only the target's own results can be held against each other.
        others = _with_equal_rows(case, twin), _at_max(case), twin if is_new else None
        for sample in filter(None, others):
            case.made_up.append(Made(sample, None, is_lifelike=False, is_twin=True))


def past_invalid_twins(session: Session, run: Callable[[], Outcome]) -> Outcome:
    """Run the case's samples, without any twin that no reference has run and that fails by itself.

    Nothing shows that such inputs are valid, so the target may be right to refuse them.
    """
    case = session.case
    while (outcome := run()).failure and outcome.failure.phase == "run":
        number = len(outcome.before_failure) - len(case.samples)
        made = case.made_up[number] if 0 <= number < len(case.made_up) else None
        if not made or not made.is_twin or made.expected:
            break
        alone = TestCase(case.graph.model, made.sample, case.profiles)
        if not run_after(session, alone, NO_CALLS).failure:
            break
        del case.made_up[number]
        case.notes.append(
            "One check of state was left out, since the inputs that were made for it fail to run, "
            f"and may be invalid. The message: {shortened(outcome.failure.message)}"
        )
    return outcome


def batch_name(graph: Graph) -> str | None:
    """Give the name of the inputs' first dimension, if they share one that says it is a batch."""
    named = [axes for axes in map(names_of, graph.inputs.values()) if axes and axes[0]]
    if len({axes[0] for axes in named}) != 1:
        return None
    name, is_image = named[0][0], max(map(len, named)) >= _FEWEST_AXES_FOR_N
    return name if _BATCH.fullmatch(name) or (is_image and name.upper() == "N") else None


def batch_axes(graph: Graph) -> list[Place]:
    """List the inputs' axes of the batch, or none if an input may have it under another name."""
    batch, inputs = batch_name(graph), graph.inputs
    if any(batch not in names_of(x) and declared(x).size is None for x in inputs.values()):
        return []
    return [(n, at) for n in inputs for at, x in enumerate(names_of(inputs[n])) if x == batch]


def _at_max(case: Case) -> Tensors | None:
    """Make a larger call, which no other check does for a model that the reference cannot run."""
    highest = (high for each in case.profiles for _, _, high in each.values())
    is_wanted = case.has_given_profile and case.shapes is None
    if not is_wanted or sum(map(math.prod, highest)) > _MOST_ELEMENTS:
        return None
    (call,) = Earlier(["max"]).calls(case.graph.model, case.samples[0], case.profiles)
    return call if shapes_of(call) != shapes_of(case.samples[0]) else None


def _with_equal_rows(case: Case, sample: Tensors) -> Tensors | None:
    """Repeat the first row along each axis of the batch, if the profile admits more than one."""
    places = batch_axes(case.graph)
    sizes = [sample[name].shape[axis] for name, axis in places]
    if not places or len(case.profiles) != 1 or not all(sizes):
        return None
    most = min(case.profiles[0][name][2][axis] for name, axis in places)
    rows, equal = min(most, max(*sizes, _ROWS)), dict(sample)
    for name, axis in places:
        equal[name] = np.take(equal[name], [0] * rows, axis)
    return equal if rows > 1 else None
