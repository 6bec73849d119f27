"""Choose the nodes of a converted model to keep in FP32, and measure what the conversion gains."""

from collections.abc import Collection, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import partial

import numpy as np
from onnx import ModelProto, TensorProto

from trt_bisect.errors import BisectError
from trt_bisect.graph import narrowing, walk
from trt_bisect.graph.types import TensorType
from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.error_bound.rounding import is_product
from trt_bisect.loading.stored import joined
from trt_bisect.search.accuracy.emulating import Emulation
from trt_bisect.search.accuracy.goal import Goal
from trt_bisect.search.accuracy.widening import Widening
from trt_bisect.search.check import in_other_branches
from trt_bisect.search.findings import Findings
from trt_bisect.search.remedy import Conversion
from trt_bisect.search.session import Session
from trt_bisect.search.workarounds import Build, time_side_by_side
from trt_bisect.tensors import Tensors, is_float


def with_wide_nodes(session: Session) -> tuple[ModelProto, list[str], float | None]:
    """Keep wide what the emulation needs, with no build. The case has the plain conversion.

    Gives the model, the nodes that are kept wide, and the error of the plain conversion.
    """
    case = session.case
    session.target.progress.enter("Choosing the nodes to keep wide")
    goal = Goal(session, _in_every_branch(session))
    try:
        errors = goal.errors(goal.on_reference(goal.emulated(case.graph.model), goal.samples))
    except ReferenceFailed:  # The search will meet it again, and say why.
        return case.graph.model, [], None
    outputs = [x for each in goal.expected for x in each.values() if x.size]
    if outputs and all(is_float(x.dtype) and np.isnan(x).all() for x in outputs):
        raise BisectError(
            "The FP32 model gives only NaN, so no conversion can be checked. Give real samples."
        )
    widening = Widening(goal)
    for_proof = session.target.seconds_left / 2

    def has_time() -> bool:
        return session.target.seconds_left >= for_proof

    sets, _ = Emulation(goal, widening, errors, None).shrinking_sets(has_time=has_time)
    if sets[-1] and not has_time():
        case.notes.append("To keep within max_seconds, more nodes may be wide than need be.")
    change = widening.change(sets[-1])
    names = [node.name for node in widening.every if node.name in change.widened]
    return widening.changed(change).model, names, max(errors)


def _in_every_branch(session: Session) -> Sequence[Tensors]:
    """Add lifelike samples for the branches that the user's do not take."""
    if session.tolerance.accept or session.tolerance.accept_all:  # Those may know each sample.
        return session.case.samples
    made = in_other_branches(session, [], Findings(session))
    return joined(session.case.samples, [each.sample for each in made if each.is_lifelike])


def described(
    source: ModelProto,
    known: Mapping[str, TensorType],
    precision: str,
    wide: Collection[str],
    unconverted: Collection[str],
    plain_error: float | None,
) -> Conversion:
    """Sum up a conversion in the FP32 model's own nodes."""
    nodes = list(walk.nested_nodes(source.graph.node))
    products = {node.name for node in nodes if is_product(node)}
    elements = {TensorProto.FLOAT, narrowing.ELEMENTS[precision]}
    others = {name for name, kind in known.items() if kind.element not in elements}
    as_before = {node.name for node in nodes if others.intersection(node.output[:1])}
    return Conversion(
        precision,
        [node.name for node in nodes if node.name in wide and node.name not in unconverted],
        [node.name for node in nodes if node.name in unconverted],
        (len(products.difference(wide, unconverted, as_before)), len(products)),
        plain_error,
    )


def compiling_fp32(session: Session) -> AbstractContextManager[object]:
    """Let an idle worker compile the kernels that `beside_fp32` will need, while the block runs."""
    case, target, can = session.case, session.target, session.target.capabilities
    # Only TensorRT-RTX shares kernels between builds, and can make them beside another build.
    if can.settings is None or can.timing_gpus or can.cannot_run or not case.original:
        return nullcontext()
    model, samples = case.original.model, case.samples[:1]
    return session.schedule.beside(partial(target.run, model, samples, case.profiles))


def beside_fp32(session: Session, found: Conversion) -> Conversion:
    """Build the FP32 model too, for its error and the latency of both."""
    case, can = session.case, session.target.capabilities
    if can.cannot_run or not can.builds_once or not case.original:
        return found
    session.target.progress.enter("Timing both models")
    samples = case.samples[:1]
    models: list[Build] = [(each.model, case.profiles, {}) for each in (case.original, case.graph)]
    before, after = time_side_by_side(session, models, samples[0])
    if not before.results or not after.results:
        return found
    (then,), (now,) = before.latencies, after.latencies
    error = max(Goal(session, samples).errors(before.results))
    return replace(found, fp32_error=error, latencies=(then, now) if then and now else None)
