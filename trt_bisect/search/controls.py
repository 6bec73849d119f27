"""Control experiments: would other nodes have done as well as the one about to be blamed?"""

import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from trt_bisect.graph import walk
from trt_bisect.graph.trivial import TRIVIAL_SHAPE, copying, returning, trivial_model
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.search.narrow import Narrowing
from trt_bisect.search.problem import Answer, Trial
from trt_bisect.search.result import Diagnosis
from trt_bisect.search.subject import Piece, Selection
from trt_bisect.tensors import Profile

# A time-out that needs more nodes than this is more likely a slow build than a hang.
_LARGEST_HANG = 4
# A model must stay under protobuf's limit.
_LARGEST_CONSTANTS = 2**30
_CHANGES_OUTPUTS = (
    "The function also goes wrong on a model that only holds the right outputs. "
    "It may change them, or not run the model that it is given."
)
_CHANGES_INPUTS = "The function also goes wrong on a model that only copies these inputs."
_TAKES_NO_OTHER = (
    "The function cannot run models with other inputs and outputs, "
    "so its own part in the result cannot be told from a node's."
)


def rule_out_blind_blame(search: Narrowing, found: Diagnosis) -> None:
    """Withdraw or move the blame if the fault is not about that node."""
    assert found.repeats
    fault, size = search.fault, len(search.subject.main_nodes(search.nodes))
    if found.repeats.failed == 1 < found.repeats.total:
        found.doubt = "It failed once and never again, which is too seldom to trace to a node."
    elif search.named_node() is not None:
        return
    elif search.hangs and size > _LARGEST_HANG:
        found.doubt = "No small part of it is slow. The time-out may just be too short."
    elif fault and size > 1 and fault.is_out_of_memory:
        found.doubt = "It runs out of memory, which no one node does alone."
    elif fault and not search.finished:
        found.doubt = "The failure needs more nodes than could be tested one by one."
    elif size <= 1 and any(_fails_on_anything(search) for _ in range(search.problem.tries)):
        found.blames_setup = True
        found.doubt = (
            "The target also goes wrong on a trivial model of this opset, type and kind of shape."
        )
    elif _has_function(search) and _suspect_the_function(search, found):
        found.blames_setup = True
    elif fault and size > 1 and found.culprit is not None:
        _try_stand_ins(search, found)
    if found.doubt:
        found.culprit = None


def _try_stand_ins(search: Narrowing, found: Diagnosis) -> None:
    """If an Identity can take the last node's place, the failure lies in an earlier one."""
    subject = search.subject
    real = subject.real_nodes(search.nodes)
    for node in sorted(real, key=lambda index: (index != found.culprit, -index)):
        rest = subject.close(set(real) - {node})
        answer = Answer.UNKNOWN
        if node not in rest:
            answer, _ = search.problem.check(Selection(rest, padded=True), search.fault)
        if answer is not Answer.SAME and node == found.culprit:
            return
        if answer is Answer.CLEAR:
            found.culprit = node
            return
    found.doubt = "Other nodes in their place fail too, so it is not about any one of them."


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


def _suspect_the_function(search: Narrowing, found: Diagnosis) -> bool:
    """What a function does to a tensor by its name or shape looks like its writer's or reader's.

    So it is given models with the reproducer's own names and shapes, and none of its nodes.
    """
    piece, values = search.subject.piece(search.best.selection), search.subject.values
    graph = piece.model.graph
    written = (value.name for value in graph.output if value.name in search.subject.graph.producer)
    right = {name: values.typed(name) for name in written if name in values}
    copied = [value for value in graph.input if value.name in piece.inputs]
    controls = {}
    if right and sum(array.nbytes for array in right.values()) <= _LARGEST_CONSTANTS:
        controls[_CHANGES_OUTPUTS] = returning(piece.model, right)
    if copied and not search.fault:
        controls[_CHANGES_INPUTS] = copying(piece.model, copied)
    answers = set()
    for doubt, model in controls.items():
        for _ in range(search.problem.tries):
            answers.add(answer := _answer(search, replace(piece, model=model)))
            if answer is Answer.SAME:
                found.doubt = doubt
                return True
    # If it runs a trivial model, what stopped a control is a limit of its runtime.
    if answers <= {Answer.CLEAR} or _answer(search, _trivial_like(piece)) is Answer.CLEAR:
        return False
    found.doubt = _TAKES_NO_OTHER
    return True


def _answer(search: Narrowing, control: Piece) -> Answer | None:
    """Whether a model without the user's nodes shows the fault. None if it was refused."""
    problem = search.problem
    outcome = problem.attempt(control)
    if outcome is None:
        return None
    if search.fault or not outcome.results:
        return problem.answer(Trial(search.best.selection, outcome.failure), search.fault)
    try:
        agrees = problem.yardstick(control).agrees(outcome.results[0])
    except ReferenceFailed:
        return Answer.UNKNOWN
    return Answer.CLEAR if agrees else Answer.SAME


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
