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
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.search.oracle.trials import Answer, Trial
from trt_bisect.search.reduce.cuts import Narrowing
from trt_bisect.search.subgraph.cutter import TestCase
from trt_bisect.tensors import Profile, Tensors

# A model must stay under protobuf's limit.
_LARGEST_WEIGHTS = 2**30
_FAILS_ON_ANYTHING = (
    "The target also goes wrong on a trivial model of this opset, type and kind of shape."
)
_CHANGES_OUTPUTS = (
    "The function also goes wrong on a model that only holds the right outputs. "
    "It may change inputs or outputs, or not run the model that it is given."
)
_CHANGES_INPUTS = "The function also goes wrong on a model that only copies these inputs."
_UNDOES_ITS_CHANGE = (
    "The function changes these inputs, and changes an output of the same shape back."
)
_RESIZES_INPUTS = (
    "The function runs the model at other shapes than it is given. "
    "It may pad, crop or split the inputs."
)
_TAKES_NO_OTHER = (
    "The function cannot run models with other inputs and outputs, "
    "so its own part in the result cannot be told from a node's."
)


def doubt_about_set_up(search: Narrowing) -> str | None:
    is_one_node = len(search.cutter.main_nodes(search.nodes)) <= 1
    if is_one_node and any(_fails_on_anything(search) for _ in range(search.problem.tries)):
        return _FAILS_ON_ANYTHING
    return _doubt_about_function(search) if _has_function(search) else None


def _fails_on_anything(search: Narrowing) -> bool:
    """A broken set-up fails on every piece, and the search then ends at the first node."""
    test_case = search.cutter.test_case(search.best.subgraph)
    return _answer(search, _trivial_like(test_case)) in (Answer.SAME, None)


def _has_function(search: Narrowing) -> bool:
    """The reference has a part in wrong values, but none in a failure."""
    reference = search.cutter.reference.runner.capabilities
    return search.problem.target.capabilities.is_function or (
        reference.is_function and not search.fault
    )


def _doubt_about_function(search: Narrowing) -> str | None:
    """What a function does to a tensor by its name or shape looks like its writer's or reader's.

    So it is given models with the reproducer's own names and shapes, and none of its nodes.
    """
    test_case = search.cutter.test_case(search.best.subgraph)
    is_settled = True
    for doubt, control in (
        (_CHANGES_OUTPUTS, _hold_outputs),
        (_CHANGES_INPUTS, _copy_inputs),
        (_UNDOES_ITS_CHANGE, _hold_inputs),
        (_RESIZES_INPUTS, _measure_inputs),
    ):
        for _ in range(search.problem.tries):
            answer = control(search, test_case)
            if answer is Answer.SAME:
                return doubt
            is_settled &= answer is Answer.CLEAR
    # If it runs a trivial model, what stopped a control is a limit of its runtime.
    if is_settled or _answer(search, _trivial_like(test_case)) is Answer.CLEAR:
        return None
    return _TAKES_NO_OTHER


def _hold_outputs(search: Narrowing, test_case: TestCase) -> Answer | None:
    values, written = search.cutter.values, search.cutter.graph.producer
    names = (value.name for value in test_case.model.graph.output)
    right = {name: values.typed(name) for name in names if name in written and name in values}
    if not right or not _fit_in_a_model(right):
        return Answer.UNKNOWN
    model = returning(test_case.model, right)
    answer = _answer(search, replace(test_case, model=model))
    if answer in (Answer.SAME, Answer.CLEAR):
        return answer
    # Some runtimes take no model without a node.
    return _answer(search, replace(test_case, model=behind_copies(model)))


def _copy_inputs(search: Narrowing, test_case: TestCase) -> Answer | None:
    if not test_case.inputs:
        return Answer.CLEAR
    return _check_values(search, replace(test_case, model=_copies(test_case)))


def _hold_inputs(search: Narrowing, test_case: TestCase) -> Answer | None:
    """A copy comes out right if the function undoes, on the way out, what it did on the way in."""
    if not test_case.inputs:
        return Answer.CLEAR
    return _check_deaf(search, replace(test_case, model=_copies(test_case)))


def _measure_inputs(search: Narrowing, test_case: TestCase) -> Answer | None:
    """Padding that is cropped off again leaves no trace in a copy."""
    shaped = {name: array for name, array in test_case.inputs.items() if array.ndim}
    if not test_case.profiles or not shaped:  # A static model takes no other shape.
        return Answer.CLEAR
    control = replace(test_case, model=measuring(test_case.model, shaped))
    answer = _check_values(search, control)
    if answer is Answer.SAME and _check_deaf(search, control) is Answer.SAME:
        return Answer.UNKNOWN  # It is the measuring nodes that go wrong.
    return answer


def _copies(test_case: TestCase) -> ModelProto:
    return copying(
        test_case.model, [x for x in test_case.model.graph.input if x.name in test_case.inputs]
    )


def _fit_in_a_model(arrays: Tensors) -> bool:
    return sum(array.nbytes for array in arrays.values()) <= _LARGEST_WEIGHTS


def _check_deaf(search: Narrowing, control: TestCase) -> Answer | None:
    if not _fit_in_a_model(control.inputs):
        return Answer.UNKNOWN
    return _check_values(
        search, replace(control, model=with_inputs_as_weights(control.model, control.inputs))
    )


def _check_values(search: Narrowing, control: TestCase) -> Answer | None:
    """Whether the control's values are wrong, also when the fault is a failure."""
    if not search.fault:
        return _answer(search, control)
    # A changed index or shape can make a sound node fail. Mere rounding cannot.
    outcome = search.problem.attempt(control)
    if not outcome or not outcome.first:
        return Answer.UNKNOWN
    coarse = ErrorBound(search.cutter.reference, control.model, control.inputs, "bf16")
    return _judge(coarse, outcome.first)


def _answer(search: Narrowing, control: TestCase) -> Answer | None:
    """Whether a model without the user's nodes shows the fault. None if it was refused."""
    problem = search.problem
    outcome = problem.attempt(control)
    if outcome is None:
        return None
    if search.fault or not outcome.results:
        return problem.answer(Trial(search.best.subgraph, outcome.failure), search.fault)
    return _judge(problem.bound(control), outcome.results[0])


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
