"""Experiments that tell a fault's cause: the same test case, changed so that it passes.

A reduced test case must pass them too. Otherwise an edit has given it a second cause, and it
would go on failing once the user's fault is mended.
"""

from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import TensorProto

from trt_bisect.backends.base import Options
from trt_bisect.backends.earlier import NO_CALLS, Earlier
from trt_bisect.graph import Graph, edit, narrowing, types
from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.evidence import FloatType
from trt_bisect.search.fault import Fault
from trt_bisect.search.oracle import Answer, Trial
from trt_bisect.search.subgraph import TestCase
from trt_bisect.tensors import Tensors, widened


class _Retyped(NamedTuple):
    float_type: FloatType
    test_case: TestCase
    options: Options


def passes_when_static(fault: Fault) -> bool:
    """Say whether a dynamic test case passes with fixed shapes."""
    static = replace(fault.trial.subgraph, untouched=False, static=True)
    return bool(fault.test_case.profiles) and fault.oracle.check(static)[0] is Answer.CLEAR


def with_serving_controls(fault: Fault) -> Fault:
    """Find out whether a fault needs the earlier calls, a CUDA graph, or several contexts."""
    target, failure, test_case = fault.oracle.session.target, fault.trial.failure, fault.test_case
    if fault.origin or (failure and failure.phase != "run"):
        return fault

    def passes(options: Options, earlier: Earlier | None = None) -> bool:
        bound = None if failure else fault.oracle.error_bound(test_case)
        arguments = test_case.model, [test_case.inputs], test_case.profiles, options
        for _ in range(fault.oracle.tries):
            ran = target.run(*arguments, runs=target.few_runs, fresh=bool(earlier), earlier=earlier)
            if not ran.results or (bound and not all(map(bound.agrees, ran.distinct))):
                return False
        return True

    try:
        if fault.evidence.earlier and not passes({}, NO_CALLS):
            fault = fault.knowing(earlier=None)
        return fault.knowing(needs_serving=list(filter(passes, target.capabilities.plainer)))
    except ReferenceFailed:
        return fault


def needs_shared_operand(fault: Fault) -> bool:
    """Say whether a failure goes away if the culprit gets a copy of an input for each use of it."""
    old, name = fault.test_case, fault.blame.node
    model, inputs, profiles = edit.copy(old.model), dict(old.inputs), list(map(dict, old.profiles))
    declared, prefix = Graph(old.model).inputs, edit.unused_prefix(model, "copy")
    for node in (each for each in model.graph.node if each.name == name):
        for slot, operand in enumerate(list(node.input)):
            if operand in declared and operand in node.input[:slot]:
                model.graph.input.append(declared[operand])
                node.input[slot] = model.graph.input[-1].name = new = f"{prefix}{slot}"
                inputs[new] = inputs[operand]
                for each in (x for x in profiles if operand in x):
                    each[new] = each[operand]
    if len(inputs) == len(old.inputs) or not fault.evidence.is_steady:
        return False
    outcome = fault.oracle.trials.attempt(TestCase(model, inputs, profiles))
    return outcome is not None and not outcome.failure


def passing_float_type(fault: Fault) -> FloatType | None:
    """Build it in FP32 if it is narrower, or else in FP16. Gives that type if it then passes."""
    if not (other := _retyped(fault)):
        return None
    runs = fault.oracle.session.target.few_runs
    outcome = fault.oracle.trials.attempt(other.test_case, other.options, runs)
    if outcome is None or outcome.failure:
        return None
    if fault.trial.failure:
        return other.float_type
    bound = fault.oracle.error_bound(other.test_case)
    try:
        if not outcome.results or not all(map(bound.agrees, outcome.distinct)):
            return None
        # FP16 is allowed more error, so a small fault may be there and pass all the same.
        is_hidden = bound.agrees(_with_error(fault.trial, bound.expected))
    except ReferenceFailed:
        return None
    return None if is_hidden else other.float_type


def _retyped(fault: Fault) -> _Retyped | None:
    test_case, can = fault.test_case, fault.oracle.session.target.capabilities
    without_flag = next((each for each in can.alternatives if "fp16" in each), {})
    known = types.infer(test_case.model, test_case.inputs).values()
    if without_flag or any(kind.element in edit.NARROW_FLOATS for kind in known):
        wide = replace(
            test_case, model=edit.widen(test_case.model), inputs=widened(test_case.inputs)
        )
        return _Retyped("FP32", wide, without_flag)
    if can.precision not in ("fp32", "tf32") or not (model := narrowing.in_fp16(test_case.model)):
        return None
    narrow = (x.name for x in model.graph.input if types.declared(x).dtype == np.float16)
    inputs = test_case.inputs | {
        name: narrowing.narrowed(test_case.inputs[name], TensorProto.FLOAT16) for name in narrow
    }
    return _Retyped("FP16", replace(test_case, model=model, inputs=inputs), {})


def _with_error(wrong: Trial, right: Tensors) -> Tensors:
    """Shift a control's right outputs by as much as those of the wrong trial are off."""
    moved = {}
    for name in (each.tensor for each in wrong.wrong):
        actual, expected = wrong.actual[name], wrong.expected[name]
        can_add = expected.dtype.kind == "f" and actual.shape == expected.shape == right[name].shape
        with np.errstate(all="ignore"):
            shift = np.nan_to_num(right[name] - expected, posinf=0, neginf=0) if can_add else None
            moved[name] = (
                actual if shift is None else np.asarray(actual.astype(shift.dtype) + shift)
            )
    return moved
