"""Before the target is blamed for wrong values, look for a cause that is no defect."""

from dataclasses import replace

from trt_bisect.graph import reachable
from trt_bisect.judge import Cause, overflow
from trt_bisect.judge.causes.divisors import lost_quotient
from trt_bisect.rewrites import GUARD, rewritten
from trt_bisect.search.classify.assess import Assessor
from trt_bisect.search.fault import Fault
from trt_bisect.search.subgraph import Cutter, Subgraph
from trt_bisect.search.subgraph.known import known_of
from trt_bisect.tensors import Array


def classify(fault: Fault) -> Fault:
    """Add to a confirmed fault what may explain its wrong values."""
    if fault.trial.failure:
        return fault
    assessor = Assessor.of(fault.oracle.session, fault.cutter.graph)
    bound = fault.oracle.error_bound(fault.test_case)
    found = assessor.wrong_values(fault.trial, bound, fault.cutter.values, is_cut_down=True)
    if found.cause and found.cause.may_divide_zeros and _nan_outlasts_guard(fault, found.cause):
        found = replace(found, cause=None)
    fault = fault.knowing(
        cause=found.cause,
        has_unknown_scales=found.has_unknown_scales,
        evaluator_gives=found.evaluator_gives,
    )
    is_overflow = found.cause and found.cause.verdict == "overflow"
    return _back_to_first_overflow(fault, found.cause) if found.cause and is_overflow else fault


def _nan_outlasts_guard(fault: Fault, cause: Cause) -> bool:
    """Say whether the target gives NaN that no quotient explains, once 0/0 is ruled out."""
    test_case, wrong = fault.test_case, [each.tensor for each in fault.trial.wrong]
    cutter = Cutter.of(test_case, fault.cutter.reference)
    found = lost_quotient(cutter.values, cutter.graph.position(cause.node))
    if not found or not any(_has_nan(fault.trial.actual[name]) for name in wrong):
        return False
    # An infinite quotient, which the guard lets through, may become NaN later.
    runs = [cutter.values.run_with({found.result: x}) for x in found.variants(cutter.values)]
    spared = [name for name in wrong if all(x and not _has_nan(x[name]) for x in runs)]
    guarded = rewritten(test_case.model, {cause.node: GUARD}, known_of(cutter))
    if not spared or len(guarded.graph.node) <= len(test_case.model.graph.node):
        return False
    outcome = fault.oracle.trials.attempt(replace(test_case, model=guarded))
    return bool(outcome and outcome.first and any(_has_nan(outcome.first[n]) for n in spared))


def _has_nan(array: Array) -> bool:
    return bool((array != array).any())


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
