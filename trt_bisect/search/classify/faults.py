"""Before the target is blamed for wrong values, look for a cause that is no defect."""

from dataclasses import replace

from trt_bisect.graph import reachable
from trt_bisect.judge import Cause, overflow
from trt_bisect.search.classify.assess import Assessor
from trt_bisect.search.fault import Fault
from trt_bisect.search.subgraph import Subgraph


def classify(fault: Fault) -> Fault:
    """Add to a confirmed fault what may explain its wrong values."""
    if fault.trial.failure:
        return fault
    assessor = Assessor.of(fault.oracle.session, fault.cutter.graph)
    bound = fault.oracle.error_bound(fault.test_case)
    found = assessor.wrong_values(fault.trial, bound, fault.cutter.values, is_cut_down=True)
    fault = fault.knowing(
        cause=found.cause,
        has_unknown_scales=found.has_unknown_scales,
        evaluator_gives=found.evaluator_gives,
    )
    is_overflow = found.cause and found.cause.verdict == "overflow"
    return _back_to_first_overflow(fault, found.cause) if found.cause and is_overflow else fault


def _back_to_first_overflow(fault: Fault, cause: Cause) -> Fault:
    """Grow the test case back to the first node of its chain of overflows, if that still fails.

    A value may have been too large already when it entered the test case.
    """
    cutter, graph = fault.cutter, fault.cutter.graph
    losses = overflow.losses(cutter.values, fault.oracle.session.target.capabilities.precision)
    large = [loss for loss in losses if not loss.is_underflow]
    nodes = {loss.node for loss in large}
    chain = reachable([graph.position(cause.node)], lambda i: nodes.intersection(graph.parents(i)))
    if chain <= fault.nodes:
        return fault
    if not (trial := fault.oracle.failing(Subgraph(cutter.close(fault.nodes | chain)))):
        return fault
    first = next(loss for loss in large if loss.node == min(chain))
    return replace(fault, trial=trial).knowing(cause=overflow.cause_of(first, cutter.values))
