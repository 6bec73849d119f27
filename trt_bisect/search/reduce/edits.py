"""Run the passes that edit a test case until none gains anything, then confirm the result."""

import contextlib
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile

from trt_bisect.judge import ReferenceFailed
from trt_bisect.search.fault import Fault
from trt_bisect.search.reduce import nodes, shape_arithmetic, tensors
from trt_bisect.search.reduce.controls import passing_float_type
from trt_bisect.search.reduce.edit_oracle import Confirm, EditOracle
from trt_bisect.search.reduce.editor import Editor, size
from trt_bisect.search.reduce.neutral import neutralise
from trt_bisect.search.reduce.reducer import Reducer
from trt_bisect.search.reduce.whole_profile import runs_all_over

# Those that gain most for a build come first.
NODE_PASSES: tuple[Callable[[Editor], None], ...] = (
    shape_arithmetic.fold_constants,
    shape_arithmetic.fix_reshapes,
    shape_arithmetic.merge_equal,
    shape_arithmetic.read_from_inputs,
    nodes.drop_outputs,
    nodes.inline_bodies,
    nodes.bypass_alike,
    nodes.skip_blocks,
    nodes.bypass,
    nodes.cut_out,
    nodes.turn_into_weights,
    nodes.thin_bodies,
)


def reduce_by_edits(reducer: Reducer, confirm: Confirm) -> None:
    reducer.keep(origin := _with_float_control(reducer.best))
    session, evidence = origin.oracle.session, origin.evidence
    if origin.verdict == "inconclusive" or not any(_kinds(origin)):
        return
    if origin.culprit is None and (evidence.hangs or not evidence.is_steady):
        return
    session.target.progress.enter("Reducing")
    oracle = EditOracle(origin, confirm)
    editor = partial(Editor, reducer, oracle, set[bytes]())
    # Fixed shapes would leave no profile to be invalid in.
    gets_static = session.steps.shrink_tensors and not evidence.needs_dynamic_shape
    start = oracle.start if gets_static else oracle.valid_start()
    stages = _run_passes(editor(start))
    # The controls cost builds, so each edit is put through them only if the result fails them.
    if not oracle.passes_controls(stages[-1]):
        stages = list(takewhile(oracle.passes_controls, stages[:-1]))
        stages += _run_passes(editor(stages[-1] if stages else start, oracle.passes_controls))
    found = _last_confirmed(reducer, oracle, list(dict.fromkeys(stages)))
    # Confirming a flaky fault takes hundreds of builds, and may fail by chance.
    if not found and origin.oracle.tries == 1:
        stages = _run_passes(editor(start, partial(oracle.confirm, is_minimal=False)))
        found = _last_confirmed(reducer, oracle, stages)
    # A node that an edit made is not one that the user has.
    reducer.keep(found if found and (found.culprit is None or found.users_node) else origin)


def finish(reducer: Reducer, confirm: Confirm) -> None:
    """Make the best test case fit to be saved."""
    session = reducer.best.oracle.session
    session.target.progress.enter("Finishing the reproducer")
    reducer.keep(_finished(reducer.best.reportable))
    if session.steps.neutral and (neutral := neutralise(EditOracle(reducer.best, confirm))):
        reducer.keep(replace(reducer.best, neutral=(_finished(neutral[0]), neutral[1])))


def _with_float_control(fault: Fault) -> Fault:
    """Find out whether a steady defect passes in another float type. That takes one build."""
    evidence, failure = fault.evidence, fault.trial.failure
    is_defect = fault.verdict in ("wrong", "fails") and not fault.blame.is_set_up
    # Another type needs another amount of memory and time, which tells nothing of a cause.
    is_shortage = evidence.hangs or (failure and failure.is_out_of_memory)
    if not is_defect or is_shortage or not evidence.is_steady or fault.oracle.tries > 1:
        return fault
    return fault.knowing(passes_in=passing_float_type(fault))


def _kinds(origin: Fault) -> tuple[bool, bool]:
    """Whether to reduce nodes, and tensors. Each size that still hangs would cost a time-out."""
    steps = origin.oracle.session.steps
    # The parser has named the node, and the user has another failure to mend first.
    can_wait = origin.evidence.effect == "behind" and origin.named_node is not None
    with_nodes = steps.shrink_nodes and not (can_wait and origin.evidence.size > 1)
    return with_nodes, steps.shrink_tensors and not origin.evidence.hangs


def _run_passes(editor: Editor) -> list[Fault]:
    """The best test case after each round of the node passes."""
    with_nodes, with_tensors = _kinds(editor.oracle.origin)
    if with_tensors:
        if not editor.oracle.origin.evidence.needs_dynamic_shape:
            editor.run(tensors.make_static)
        # Now, since later cuts make inputs whose ranges depend on each other.
        editor.run(tensors.narrow_profile)
    stages = [_remove_nodes(editor) if with_nodes else editor.best]
    while with_tensors and (len(stages) == 1 or _count(stages[-1]) != _count(stages[-2])):
        editor.run(tensors.narrow_profile, tensors.shrink_dimensions)
        stages.append(_remove_nodes(editor) if with_nodes else editor.best)
    return list(dict.fromkeys(stages))


def _remove_nodes(editor: Editor) -> Fault:
    """When this ends, every pass has been refused on the best test case itself."""
    before = None
    while editor.best is not before:
        before = editor.best
        editor.run(*NODE_PASSES)
    return editor.best


def _last_confirmed(reducer: Reducer, oracle: EditOracle, stages: list[Fault]) -> Fault | None:
    """An edit can pass by luck, as when an engine reads memory that it never wrote."""
    is_minimal, _ = _kinds(oracle.origin)
    for stage in reversed(stages):
        reducer.keep(stage)
        if stage is oracle.start:
            return replace(oracle.origin, is_minimal=is_minimal)
        if found := oracle.confirm(stage, is_minimal=is_minimal):
            # The controls may have cut it further, and then nothing is known of the rest.
            return replace(found, is_minimal=is_minimal and _count(found) == _count(stage))
    return None


def _count(fault: Fault) -> int:
    return size(fault.test_case)[0]


def _finished(fault: Fault) -> Fault:
    cutter, test_case = fault.cutter, fault.test_case
    if test_case.profiles and fault.nodes.isdisjoint(gap.node for gap in cutter.gaps):
        fault = fault.knowing(has_invalid_shapes=not runs_all_over(test_case, cutter.reference))
    return _with_full_bound(fault)


def _with_full_bound(fault: Fault) -> Fault:
    """By every draw, so that a release without the fault passes the saved script."""
    with contextlib.suppress(ReferenceFailed):
        bound = fault.oracle.error_bound(fault.test_case)
        return replace(
            fault, full_bound=(bound.expected, bound.allowances_that_show(fault.trial.actual))
        )
    return fault
