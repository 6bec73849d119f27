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
from trt_bisect.search.narrow import Narrowing
from trt_bisect.search.problem import Answer, Trial
from trt_bisect.search.subject import Piece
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
    is_one_node = len(search.subject.main_nodes(search.nodes)) <= 1
    if is_one_node and any(_fails_on_anything(search) for _ in range(search.problem.tries)):
        return _FAILS_ON_ANYTHING
    return _doubt_about_function(search) if _has_function(search) else None


def _fails_on_anything(search: Narrowing) -> bool:
    """A broken set-up fails on every piece, and the search then ends at the first node."""
    piece = search.subject.piece(search.best.selection)
    return _answer(search, _trivial_like(piece)) in (Answer.SAME, None)


def _has_function(search: Narrowing) -> bool:
    """The reference has a part in wrong values, but none in a failure."""
    reference = search.subject.reference.runner.capabilities
    return search.problem.target.capabilities.is_function or (
        reference.is_function and not search.fault
    )


def _doubt_about_function(search: Narrowing) -> str | None:
    """What a function does to a tensor by its name or shape looks like its writer's or reader's.

    So it is given models with the reproducer's own names and shapes, and none of its nodes.
    """
    piece = search.subject.piece(search.best.selection)
    is_settled = True
    for doubt, control in (
        (_CHANGES_OUTPUTS, _hold_outputs),
        (_CHANGES_INPUTS, _copy_inputs),
        (_UNDOES_ITS_CHANGE, _hold_inputs),
        (_RESIZES_INPUTS, _measure_inputs),
    ):
        for _ in range(search.problem.tries):
            answer = control(search, piece)
            if answer is Answer.SAME:
                return doubt
            is_settled &= answer is Answer.CLEAR
    # If it runs a trivial model, what stopped a control is a limit of its runtime.
    if is_settled or _answer(search, _trivial_like(piece)) is Answer.CLEAR:
        return None
    return _TAKES_NO_OTHER


def _hold_outputs(search: Narrowing, piece: Piece) -> Answer | None:
    values, written = search.subject.values, search.subject.graph.producer
    names = (value.name for value in piece.model.graph.output)
    right = {name: values.typed(name) for name in names if name in written and name in values}
    if not right or not _fit_in_a_model(right):
        return Answer.UNKNOWN
    model = returning(piece.model, right)
    answer = _answer(search, replace(piece, model=model))
    if answer in (Answer.SAME, Answer.CLEAR):
        return answer
    # Some runtimes take no model without a node.
    return _answer(search, replace(piece, model=behind_copies(model)))


def _copy_inputs(search: Narrowing, piece: Piece) -> Answer | None:
    if not piece.inputs:
        return Answer.CLEAR
    return _check_values(search, replace(piece, model=_copies(piece)))


def _hold_inputs(search: Narrowing, piece: Piece) -> Answer | None:
    """A copy comes out right if the function undoes, on the way out, what it did on the way in."""
    if not piece.inputs:
        return Answer.CLEAR
    return _check_deaf(search, replace(piece, model=_copies(piece)))


def _measure_inputs(search: Narrowing, piece: Piece) -> Answer | None:
    """Padding that is cropped off again leaves no trace in a copy."""
    shaped = {name: array for name, array in piece.inputs.items() if array.ndim}
    if not piece.profiles or not shaped:  # A static model takes no other shape.
        return Answer.CLEAR
    control = replace(piece, model=measuring(piece.model, shaped))
    answer = _check_values(search, control)
    if answer is Answer.SAME and _check_deaf(search, control) is Answer.SAME:
        return Answer.UNKNOWN  # It is the measuring nodes that go wrong.
    return answer


def _copies(piece: Piece) -> ModelProto:
    return copying(piece.model, [x for x in piece.model.graph.input if x.name in piece.inputs])


def _fit_in_a_model(arrays: Tensors) -> bool:
    return sum(array.nbytes for array in arrays.values()) <= _LARGEST_WEIGHTS


def _check_deaf(search: Narrowing, control: Piece) -> Answer | None:
    if not _fit_in_a_model(control.inputs):
        return Answer.UNKNOWN
    return _check_values(
        search, replace(control, model=with_inputs_as_weights(control.model, control.inputs))
    )


def _check_values(search: Narrowing, control: Piece) -> Answer | None:
    """Whether the control's values are wrong, also when the fault is a failure."""
    if not search.fault:
        return _answer(search, control)
    # A changed index or shape can make a sound node fail. Mere rounding cannot.
    outcome = search.problem.attempt(control)
    if not outcome or not outcome.first:
        return Answer.UNKNOWN
    coarse = ErrorBound(search.subject.reference, control.model, control.inputs, "bf16")
    return _judge(coarse, outcome.first)


def _answer(search: Narrowing, control: Piece) -> Answer | None:
    """Whether a model without the user's nodes shows the fault. None if it was refused."""
    problem = search.problem
    outcome = problem.attempt(control)
    if outcome is None:
        return None
    if search.fault or not outcome.results:
        return problem.answer(Trial(search.best.selection, outcome.failure), search.fault)
    return _judge(problem.bound(control), outcome.results[0])


def _judge(bound: ErrorBound, actual: Tensors) -> Answer:
    try:
        return Answer.CLEAR if bound.agrees(actual) else Answer.SAME
    except ReferenceFailed:
        return Answer.UNKNOWN


def _trivial_like(piece: Piece) -> Piece:
    used = {node.op_type for node in piece.model.graph.node}
    half = any(array.dtype == np.float16 for array in piece.inputs.values())
    element = TensorProto.FLOAT16 if half else TensorProto.FLOAT
    op_type = "Abs" if "Neg" in used else "Neg"
    model = trivial_model(op_type, walk.opset(piece.model), element, bool(piece.profiles))
    model.ir_version = piece.model.ir_version
    name, (rows, width) = model.graph.input[0].name, TRIVIAL_SHAPE
    values = np.linspace(-2, 1, math.prod(TRIVIAL_SHAPE)).reshape(TRIVIAL_SHAPE)
    profiles: list[Profile] = (
        [{name: ((1, width), (rows, width), (2 * rows, width))}] if piece.profiles else []
    )
    return Piece(model, {name: values.astype(helper.tensor_dtype_to_np_dtype(element))}, profiles)
