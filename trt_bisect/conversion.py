"""Convert an FP32 model: decide on the reference, and let the usual search prove the result."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from onnx import ModelProto, TensorProto, defs

from trt_bisect.errors import BisectError
from trt_bisect.graph import Graph, narrowing, types, walk
from trt_bisect.judge import Obstacle
from trt_bisect.judge.custom_types import with_types_of
from trt_bisect.loading.case import Case
from trt_bisect.pipeline import search
from trt_bisect.search.accuracy import beside_fp32, compiling_fp32, described, with_wide_nodes
from trt_bisect.search.result import INTERRUPTED, Result
from trt_bisect.search.session import Session
from trt_bisect.trials.budget import BudgetSpent

_MOST_ROUNDS = 3


def convert(
    session: Session, precision: str, lighten: Callable[[ModelProto], ModelProto]
) -> tuple[Result, Case]:
    """Give the result for the converted model, and the case that holds that model.

    Where the target needs a repair or a workaround after all, the changed model is searched in
    turn, so that the verdict is about the one that the user gets.
    """
    given, element = session.case, narrowing.ELEMENTS[precision]
    source = narrowing.ready_for(given.graph.model, element)
    foreign = [n for n, node in enumerate(source.graph.node) if not defs.has(walk.op(node))]
    if foreign:
        source = with_types_of(foreign, source, given.samples[0], session.reference)
    known = types.infer(source, given.samples[0])
    for node in (source.graph.node[index] for index in foreign):
        if not known.keys() >= set(walk.writes(node)):
            refusal = session.reference.run_each(source, given.samples[:1])[0].failure
            raise BisectError(
                f"The reference cannot run '{node.name}' ({node.op_type}), so no conversion can be "
                "checked. Give a function that works in tb.OnnxRuntime(custom_ops=...)."
                + (f" The reference said: {refusal.message}" if refusal else "")
            )
    floats = {name for name, kind in known.items() if kind.element == TensorProto.FLOAT}
    nodes = (x for x in walk.nested_nodes(source.graph.node) if x.op_type != "Cast")
    if all(floats.isdisjoint((*node.input, *node.output)) for node in nodes):
        raise BisectError("The model computes no FP32 tensor to convert. Give the FP32 model.")
    plain, unconverted = narrowing.converted(source, element, known)
    original = Graph(source)

    def of(model: ModelProto) -> Session:
        case = replace(given, graph=Graph(model), original=original, made_up=[])
        # The search adds to generated samples, and to the notes.
        samples = list(case.samples) if case.is_generated else case.samples
        return replace(session, case=replace(case, samples=samples, notes=list(case.notes)))

    current = of(lighten(plain))
    del plain
    try:
        model, wide, plain_error = with_wide_nodes(current)
    except (KeyboardInterrupt, BudgetSpent) as stop:
        return Result(obstacle=Obstacle.STOPPED, stopped=str(stop) or INTERRUPTED), current.case
    given = replace(given, notes=current.case.notes)
    with compiling_fp32(current):
        for left in reversed(range(_MOST_ROUNDS)):
            result = search(current := of(model))
            fix = result.fix
            if not (left and fix and fix.model) or fix.options or result.stopped:
                break
            if any(each.changes_profile for each in fix.changes):
                break
            model = fix.model
            wide += (name for each in fix.changes for name in each.widened)
            given.notes.extend(_on_workaround(result))
    found = described(source, known, precision, wide, unconverted, plain_error)
    if result.verdict == "match" and not result.stopped:
        with contextlib.suppress(KeyboardInterrupt, BudgetSpent):  # The verdict stands.
            found = beside_fp32(current, found)
    return replace(result, conversion=found), current.case


def _on_workaround(result: Result) -> list[str]:
    """Say so if the model is changed by more than its types."""
    if not result.fix or result.fix.repair:
        return []
    nodes = ", ".join(f"'{name}'" for name in result.fix.nodes)
    return [f"The model also has a workaround for a fault of the target, at {nodes}."]
