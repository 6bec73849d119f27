"""Control experiments: would other nodes have done as well as the one about to be blamed?"""

import math
from dataclasses import replace

import numpy as np
from onnx import TensorProto, helper

from trt_bisect.graph import walk
from trt_bisect.graph.trivial import TRIVIAL_SHAPE, copying, trivial_model
from trt_bisect.judge.reference import ReferenceFailed
from trt_bisect.search.narrow import Narrowing
from trt_bisect.search.problem import Answer, Problem, Trial
from trt_bisect.search.result import Diagnosis
from trt_bisect.search.subject import Piece, Selection
from trt_bisect.tensors import Profile, Tensors

# A time-out that needs more nodes than this is more likely a slow build than a hang.
_LARGEST_HANG = 4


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
    elif size <= 1 and not fault and _changes_its_inputs(search):
        found.blames_setup = True
        found.doubt = "The function also goes wrong on a model that only copies these inputs."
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
    problem = search.problem
    piece = _trivial_like(search.subject.piece(search.best.selection))
    outcome = problem.attempt(piece)
    if outcome is None:
        return True
    if search.fault or not outcome.results:
        control = Trial(search.best.selection, outcome.failure)
        return problem.answer(control, search.fault) is Answer.SAME
    return _is_wrong(problem, piece, outcome.results[0])


def _changes_its_inputs(search: Narrowing) -> bool:
    """A function that preprocesses an input, by its name, makes its first reader look wrong."""
    problem, piece = search.problem, search.subject.piece(search.best.selection)
    graph = piece.model.graph
    given = [value for value in graph.input if value.name in problem.graph.inputs]
    copies = any(node.op_type == "Identity" for node in graph.node)
    if problem.target.capabilities.builds_once or copies or not given:
        return False
    control = replace(piece, model=copying(piece.model, given))
    outcome = problem.attempt(control)
    return bool(outcome and outcome.first and _is_wrong(problem, control, outcome.first))


def _is_wrong(problem: Problem, control: Piece, actual: Tensors) -> bool:
    try:
        return not problem.yardstick(control).agrees(actual)
    except ReferenceFailed:
        return False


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
