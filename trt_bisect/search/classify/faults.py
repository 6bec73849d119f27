"""Before blaming the target for wrong values, look for an innocent reason."""

from trt_bisect.backends.base import Capabilities
from trt_bisect.graph import edit
from trt_bisect.graph.index import Graph
from trt_bisect.judge.causes import overflow
from trt_bisect.judge.causes.undefined import explain_undefined
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.reference import Reference, ReferenceFailed
from trt_bisect.judge.values import Cause, ModelValues
from trt_bisect.search.oracle.trials import Answer, Problem
from trt_bisect.search.result import Diagnosis
from trt_bisect.search.subgraph.cutter import Subgraph
from trt_bisect.tensors import Tensors

UNKNOWN_SCALES = "INT8 without Q/DQ nodes rounds by scales that are not in the model."


def may_be_calibrated(target: Capabilities, graph: Graph) -> bool:
    ops = (node.op_type.lower() for node in graph.nodes)
    return target.may_calibrate and not any(op.endswith("quantizelinear") for op in ops)


def explain(bound: ErrorBound, actual: Tensors) -> Cause | None:
    """An innocent reason for wrong values, if there is one."""
    try:
        values = ModelValues(bound.reference, Graph(bound.model), bound.inputs)
        cause = overflow.explain_overflow(bound, actual, values)
        return cause or explain_undefined(bound, actual, values)
    except ReferenceFailed:
        return None


def classify(problem: Problem, found: Diagnosis, evaluator: Reference | None) -> None:
    """Change the verdict if it is overflow, undefined, or the reference that is wrong."""
    assert found.test_case and found.trial
    bound, actual = problem.bound(found.test_case), found.trial.actual
    if cause := explain(bound, actual):
        _accept_cause(problem, found, cause)
        return
    if may_be_calibrated(problem.target.capabilities, problem.graph):
        found.verdict, found.reason = "inconclusive", UNKNOWN_SCALES
    elif evaluator:
        _ask_evaluator(evaluator, bound, actual, found)
    if found.verdict == "inconclusive":
        found.others = problem.cutter.real_nodes(found.trial.subgraph.nodes)
        found.culprit = None


def _accept_cause(problem: Problem, found: Diagnosis, cause: Cause) -> None:
    assert found.trial
    graph, cutter, trial = problem.graph, problem.cutter, found.trial
    if cause.verdict == "overflow":
        # A value may have been too large already when it entered the reproducer.
        precision = problem.target.capabilities.precision
        large = [x for x in overflow.losses(cutter.values, precision) if not x.is_underflow]
        path = graph.ancestors([graph.position(cause.node)]) & {loss.node for loss in large}
        chain = {graph.position(cause.node)}
        while more := {p for i in chain for p in graph.parents(i) if p in path} - chain:
            chain |= more
        if not chain <= trial.subgraph.nodes:
            wider = Subgraph(cutter.close(trial.subgraph.nodes | chain))
            answer, longer = problem.check(wider, None)
            if answer is Answer.SAME:
                origin = next(loss for loss in large if loss.node == min(chain))
                trial, cause = longer, overflow.cause_of(origin, cutter.values)
    found.passes_without_culprit &= found.culprit == graph.position(cause.node)
    found.verdict, found.reason, found.doubt = cause.verdict, cause.reason, None
    found.blames_setup = False
    found.culprit = graph.position(cause.node)
    found.attach(cutter, trial)
    found.needed = [index for index in found.needed if index in found.others]


def _ask_evaluator(
    evaluator: Reference, bound: ErrorBound, actual: Tensors, found: Diagnosis
) -> None:
    assert found.trial
    try:
        second = evaluator.run_wide(edit.widen(bound.model), [bound.inputs])[0]
        wrong = [each.tensor for each in found.trial.wrong]
        found.evaluator_agrees = bound.agrees({name: second[name] for name in wrong})
        if not found.evaluator_agrees and bound.close_to(second, actual, wrong):
            found.verdict = "inconclusive"
            found.doubt = None if found.blames_setup else found.doubt
            found.reason = (
                "ONNX's own evaluator gives the target's result, so the reference is the suspect."
            )
    except (ReferenceFailed, KeyError):
        return
