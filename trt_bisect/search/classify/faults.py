"""Before the target is blamed for wrong values, look for a cause that is no defect."""

from dataclasses import replace

from onnx import ModelProto

from trt_bisect.backends.base import Capabilities
from trt_bisect.graph import Graph, reachable
from trt_bisect.judge import Cause, explain, overflow
from trt_bisect.loading.calibration import tensor_names
from trt_bisect.search.classify.scales import check_scales
from trt_bisect.search.fault import Fault
from trt_bisect.search.subgraph import Subgraph


def classify(fault: Fault) -> Fault:
    if fault.trial.failure:
        return fault
    session, bound = fault.oracle.session, fault.oracle.error_bound(fault.test_case)
    if cause := explain(bound, fault.trial.actual):
        found = fault.knowing(cause=cause)
        return _back_to_first_overflow(found, cause) if cause.verdict == "overflow" else found
    can, model = session.target.capabilities, fault.test_case.model
    if has_unknown_scales(can, fault.cutter.graph, model) or _has_poor_scale(fault):
        return fault.knowing(has_unknown_scales=True)
    wrong = [each.tensor for each in fault.trial.wrong]
    second = session.evaluator and session.evaluator.on_wrong(bound, fault.trial.actual, wrong)
    return fault.knowing(evaluator_gives=second)


def has_unknown_scales(target: Capabilities, graph: Graph, tested: ModelProto) -> bool:
    """INT8 without Q/DQ nodes rounds by scales that are not in the model."""
    if not target.may_calibrate or graph.quantising():
        return False
    is_whole = target.scales.keys() <= tensor_names(Graph(tested))
    return not target.scales or (target.has_inner_scales and is_whole)


def _has_poor_scale(fault: Fault) -> bool:
    """Its error may hide a fault at one node, and let it show at the next."""
    if not (scales := fault.oracle.session.target.capabilities.scales):
        return False
    held = tensor_names(Graph(fault.test_case.model))
    return any(each.tensor in held for each in check_scales(fault.cutter, scales).poor)


def _back_to_first_overflow(fault: Fault, cause: Cause) -> Fault:
    """A value may have been too large already when it entered the test case."""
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
