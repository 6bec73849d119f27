"""Control experiments with none of the user's nodes: is it the set-up that goes wrong?"""

from dataclasses import replace

from trt_bisect.graph import stand_ins, trivial
from trt_bisect.judge import Doubt, ErrorBound, ReferenceFailed
from trt_bisect.search.fault import Fault
from trt_bisect.search.oracle import Answer, Trial
from trt_bisect.search.subgraph import TestCase
from trt_bisect.tensors import Tensors

# A model must stay under protobuf's limit.
_LARGEST_WEIGHTS = 2**30


def check_set_up(fault: Fault) -> Doubt | None:
    """Look for a broken set-up, which fails on every subgraph and so would blame the first node."""
    if fault.named_node is not None:
        return None
    for _ in range(fault.oracle.tries if fault.evidence.size <= 1 else 0):
        if (answer := _run_trivial(fault)) in (Answer.SAME, None):
            return Doubt.TRIVIAL_NOT_TRIED if answer is None else Doubt.ANY_MODEL
    session = fault.oracle.session
    # The reference has a part in wrong values, but none in a failure.
    sides = [session.target] if fault.trial.failure else [session.target, session.reference.runner]
    return _doubt_about_function(fault) if any(x.capabilities.is_function for x in sides) else None


def _doubt_about_function(fault: Fault) -> Doubt | None:
    """Find a reason to suspect the user's function itself of the fault, if there is one.

    What a function does to a tensor by its name or shape looks like its writer's or reader's. So it
    is given models with the reproducer's own names and shapes, and none of its nodes.
    """
    test_case, is_settled = fault.test_case, True
    copies = replace(test_case, model=stand_ins.copying(test_case.model, test_case.inputs))
    for doubt, check, control in (
        (Doubt.CHANGES_OUTPUTS, _hold_outputs, test_case),
        (Doubt.CHANGES_INPUTS, _check_values, copies),
        # A copy comes out right if the function undoes, on the way out, what it did on the way in.
        (Doubt.UNDOES_ITS_CHANGE, _hold_inputs, copies),
        (Doubt.RESIZES_INPUTS, _measure_inputs, test_case),
    ):
        for _ in range(fault.oracle.tries if control.model.graph.output else 0):
            if (answer := check(fault, control)) is Answer.SAME:
                return doubt
            is_settled &= answer is Answer.CLEAR
    # If it runs a trivial model, what stopped a control is a limit of its runtime.
    return None if is_settled or _run_trivial(fault) is Answer.CLEAR else Doubt.TAKES_NO_CONTROL


def _run_trivial(fault: Fault) -> Answer | None:
    like = fault.test_case
    return _answer(fault, TestCase(*trivial.like(like.model, like.inputs, bool(like.profiles))))


def _hold_outputs(fault: Fault, control: TestCase) -> Answer | None:
    values, written = fault.cutter.values, fault.cutter.graph.producer
    names = (value.name for value in control.model.graph.output)
    right = {name: values.typed(name) for name in names if name in written and name in values}
    if not right or not _fit_in_a_model(right):
        return Answer.UNKNOWN
    model = stand_ins.returning(control.model, right)
    if (answer := _answer(fault, replace(control, model=model))) in (Answer.SAME, Answer.CLEAR):
        return answer
    # Some runtimes take no model without a node.
    return _answer(fault, replace(control, model=stand_ins.behind_copies(model)))


def _hold_inputs(fault: Fault, control: TestCase) -> Answer | None:
    if not _fit_in_a_model(control.inputs):
        return Answer.UNKNOWN
    held = stand_ins.with_inputs_as_weights(control.model, control.inputs)
    return _check_values(fault, replace(control, model=held))


def _measure_inputs(fault: Fault, control: TestCase) -> Answer | None:
    """Check whether the function resizes its inputs, with a model that measures them.

    Padding that is cropped off again leaves no trace in a copy.
    """
    shaped = {name: array for name, array in control.inputs.items() if array.ndim}
    if not control.profiles or not shaped:  # A static model takes no other shape.
        return Answer.CLEAR
    control = replace(control, model=stand_ins.measuring(control.model, shaped))
    answer = _check_values(fault, control)
    if answer is Answer.SAME and _hold_inputs(fault, control) is Answer.SAME:
        return Answer.UNKNOWN  # It is the measuring nodes that go wrong.
    return answer


def _fit_in_a_model(arrays: Tensors) -> bool:
    return sum(array.nbytes for array in arrays.values()) <= _LARGEST_WEIGHTS


def _check_values(fault: Fault, control: TestCase) -> Answer | None:
    """Check whether the control's values are wrong, also when the fault is a failure."""
    if not fault.trial.failure:
        return _answer(fault, control)
    # A changed index or shape can make a sound node fail. Mere rounding cannot.
    outcome = fault.oracle.trials.attempt(control)
    if not outcome or not outcome.first:
        return Answer.UNKNOWN
    coarse = ErrorBound(fault.cutter.reference, control.model, control.inputs, "bf16")
    return _judge(coarse, outcome.first)


def _answer(fault: Fault, control: TestCase) -> Answer | None:
    """Check whether a model without the user's nodes shows the fault. None if it was refused."""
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
