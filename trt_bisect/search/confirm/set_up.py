"""Control experiments with none of the user's nodes: is it the set-up that goes wrong?"""

import math
from dataclasses import replace

import numpy as np
from onnx import ModelProto, TensorProto, helper

from trt_bisect.graph import walk
from trt_bisect.graph.stand_ins import (
    behind_copies,
    copying,
    measuring,
    returning,
    with_inputs_as_weights,
)
from trt_bisect.graph.trivial import TRIVIAL_SHAPE, trivial_model
from trt_bisect.judge.error_bound.bound import ErrorBound
from trt_bisect.judge.evidence import Doubt
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.search.fault import Fault
from trt_bisect.search.oracle import Answer, Trial
from trt_bisect.search.subgraph import TestCase
from trt_bisect.tensors import Profile, Tensors

# A model must stay under protobuf's limit.
_LARGEST_WEIGHTS = 2**30


def check_set_up(fault: Fault) -> Doubt | None:
    """A broken set-up fails on every subgraph, and the search then ends at the first node."""
    for _ in range(fault.oracle.tries if fault.evidence.size <= 1 else 0):
        if _answer(fault, _trivial_like(fault.test_case)) in (Answer.SAME, None):
            return Doubt.ANY_MODEL
    session = fault.oracle.session
    # The reference has a part in wrong values, but none in a failure.
    sides = [session.target] if fault.trial.failure else [session.target, session.reference.runner]
    return _doubt_about_function(fault) if any(x.capabilities.is_function for x in sides) else None


def _doubt_about_function(fault: Fault) -> Doubt | None:
    """What a function does to a tensor by its name or shape looks like its writer's or reader's.

    So it is given models with the reproducer's own names and shapes, and none of its nodes.
    """
    test_case, is_settled = fault.test_case, True
    for doubt, control in (
        (Doubt.CHANGES_OUTPUTS, _hold_outputs),
        (Doubt.CHANGES_INPUTS, _copy_inputs),
        (Doubt.UNDOES_ITS_CHANGE, _hold_inputs),
        (Doubt.RESIZES_INPUTS, _measure_inputs),
    ):
        for _ in range(fault.oracle.tries):
            answer = control(fault, test_case)
            if answer is Answer.SAME:
                return doubt
            is_settled &= answer is Answer.CLEAR
    # If it runs a trivial model, what stopped a control is a limit of its runtime.
    if is_settled or _answer(fault, _trivial_like(test_case)) is Answer.CLEAR:
        return None
    return Doubt.TAKES_NO_CONTROL


def _hold_outputs(fault: Fault, test_case: TestCase) -> Answer | None:
    values, written = fault.cutter.values, fault.cutter.graph.producer
    names = (value.name for value in test_case.model.graph.output)
    right = {name: values.typed(name) for name in names if name in written and name in values}
    if not right or not _fit_in_a_model(right):
        return Answer.UNKNOWN
    model = returning(test_case.model, right)
    answer = _answer(fault, replace(test_case, model=model))
    if answer in (Answer.SAME, Answer.CLEAR):
        return answer
    # Some runtimes take no model without a node.
    return _answer(fault, replace(test_case, model=behind_copies(model)))


def _copy_inputs(fault: Fault, test_case: TestCase) -> Answer | None:
    if not test_case.inputs:
        return Answer.CLEAR
    return _check_values(fault, replace(test_case, model=_copies(test_case)))


def _hold_inputs(fault: Fault, test_case: TestCase) -> Answer | None:
    """A copy comes out right if the function undoes, on the way out, what it did on the way in."""
    if not test_case.inputs:
        return Answer.CLEAR
    return _check_held(fault, replace(test_case, model=_copies(test_case)))


def _measure_inputs(fault: Fault, test_case: TestCase) -> Answer | None:
    """Padding that is cropped off again leaves no trace in a copy."""
    shaped = {name: array for name, array in test_case.inputs.items() if array.ndim}
    if not test_case.profiles or not shaped:  # A static model takes no other shape.
        return Answer.CLEAR
    control = replace(test_case, model=measuring(test_case.model, shaped))
    answer = _check_values(fault, control)
    if answer is Answer.SAME and _check_held(fault, control) is Answer.SAME:
        return Answer.UNKNOWN  # It is the measuring nodes that go wrong.
    return answer


def _copies(test_case: TestCase) -> ModelProto:
    return copying(
        test_case.model, [x for x in test_case.model.graph.input if x.name in test_case.inputs]
    )


def _fit_in_a_model(arrays: Tensors) -> bool:
    return sum(array.nbytes for array in arrays.values()) <= _LARGEST_WEIGHTS


def _check_held(fault: Fault, control: TestCase) -> Answer | None:
    if not _fit_in_a_model(control.inputs):
        return Answer.UNKNOWN
    return _check_values(
        fault, replace(control, model=with_inputs_as_weights(control.model, control.inputs))
    )


def _check_values(fault: Fault, control: TestCase) -> Answer | None:
    """Whether the control's values are wrong, also when the fault is a failure."""
    if not fault.trial.failure:
        return _answer(fault, control)
    # A changed index or shape can make a sound node fail. Mere rounding cannot.
    outcome = fault.oracle.trials.attempt(control)
    if not outcome or not outcome.first:
        return Answer.UNKNOWN
    coarse = ErrorBound(fault.cutter.reference, control.model, control.inputs, "bf16")
    return _judge(coarse, outcome.first)


def _answer(fault: Fault, control: TestCase) -> Answer | None:
    """Whether a model without the user's nodes shows the fault. None if it was refused."""
    outcome = fault.oracle.trials.attempt(control)
    if outcome is None:
        return None
    if fault.trial.failure or not outcome.results:
        return fault.oracle.answer(Trial(fault.trial.subgraph, outcome.failure))
    return _judge(fault.oracle.error_bound(control), outcome.results[0])


def _judge(bound: ErrorBound, actual: Tensors) -> Answer:
    try:
        return Answer.CLEAR if bound.agrees(actual) else Answer.SAME
    except ReferenceFailed:
        return Answer.UNKNOWN


def _trivial_like(test_case: TestCase) -> TestCase:
    used = {node.op_type for node in test_case.model.graph.node}
    half = any(array.dtype == np.float16 for array in test_case.inputs.values())
    element = TensorProto.FLOAT16 if half else TensorProto.FLOAT
    op_type = "Abs" if "Neg" in used else "Neg"
    model = trivial_model(op_type, walk.opset(test_case.model), element, bool(test_case.profiles))
    model.ir_version = test_case.model.ir_version
    name, (rows, width) = model.graph.input[0].name, TRIVIAL_SHAPE
    values = np.linspace(-2, 1, math.prod(TRIVIAL_SHAPE)).reshape(TRIVIAL_SHAPE)
    profiles: list[Profile] = (
        [{name: ((1, width), (rows, width), (2 * rows, width))}] if test_case.profiles else []
    )
    return TestCase(
        model, {name: values.astype(helper.tensor_dtype_to_np_dtype(element))}, profiles
    )
