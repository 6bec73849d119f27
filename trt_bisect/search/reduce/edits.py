"""Run the passes that edit a test case until none gains anything, then confirm the result."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import takewhile

from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.evidence import FloatType
from trt_bisect.search.confirm import passing_float_type
from trt_bisect.search.cut import Reducer
from trt_bisect.search.fault import Fault
from trt_bisect.search.reduce import nodes, shape_arithmetic, tensors
from trt_bisect.search.reduce.edit_oracle import EditOracle
from trt_bisect.search.reduce.editor import Editor, Pass, size
from trt_bisect.search.reduce.neutral import neutralise
from trt_bisect.search.reduce.whole_profile import runs_all_over
from trt_bisect.trials.strands import Once

# Each builds on the one before, and so has a round of its own.
ARITHMETIC_PASSES: tuple[Pass, ...] = (
    shape_arithmetic.fold_constants,
    shape_arithmetic.fix_reshapes,
    shape_arithmetic.merge_equal,
    shape_arithmetic.read_from_inputs,
)
# These share a round. For each node, the way that is likeliest to work comes first.
NODE_PASSES: tuple[Pass, ...] = (
    nodes.drop_outputs,
    nodes.inline_bodies,
    nodes.undo_layouts,
    nodes.bypass_alike,
    nodes.skip_blocks,
    nodes.bypass,
    nodes.cut_out,
    nodes.turn_into_weights,
    nodes.thin_bodies,
)
# Of so few nodes most are needed, so trying several at once would only add builds.
_FEW = 8


def reduce_by_edits(reducer: Reducer) -> None:
    """Replace a confirmed test case by the smallest edit of it that is confirmed too."""
    origin = reducer.best
    session, evidence = origin.oracle.session, origin.evidence
    is_in_vain = origin.culprit is None and (evidence.hangs or not evidence.is_steady)
    with session.schedule.beside(partial(_float_control, origin)) as passes_in:
        found = None
        if origin.verdict != "inconclusive" and any(_kinds(origin)) and not is_in_vain:
            session.target.progress.enter("Reducing")
            found = _reduced(reducer, EditOracle(origin, Once(passes_in)))
        # A node that an edit made is not one that the user has.
        reducer.keep(found if found and (found.culprit is None or found.users_node) else origin)
        reducer.keep(reducer.best.knowing(passes_in=passes_in()))


def finish(reducer: Reducer) -> None:
    """Make the best test case fit to be saved."""
    session = reducer.best.oracle.session
    session.target.progress.enter("Finishing the reproducer")
    reducer.keep(best := _finished(reducer.best.reportable))
    if session.steps.neutral and (
        neutral := neutralise(EditOracle(best, lambda: best.evidence.passes_in))
    ):
        reducer.keep(replace(best, neutral=(_finished(neutral[0]), neutral[1])))


def _reduced(reducer: Reducer, oracle: EditOracle) -> Fault | None:
    """Run the passes, and run them again with more care if their result does not hold."""
    origin, editor = oracle.origin, partial(Editor, reducer, oracle)
    # Fixed shapes would leave no profile to be invalid in.
    is_static = (
        origin.oracle.session.steps.shrink_tensors and not origin.evidence.needs_dynamic_shape
    )
    start = oracle.start if is_static else oracle.valid_start()
    stages = _run_passes(editor(start))
    # The controls cost builds, so each edit is put through them only if the result fails them.
    if not oracle.passes_controls(stages[-1].fault):
        stages = list(takewhile(lambda each: oracle.passes_controls(each.fault), stages[:-1]))
        stages += _run_passes(editor(stages[-1].fault if stages else start, oracle.passes_controls))
    found = _last_confirmed(stages, editor)
    # Confirming a flaky fault takes hundreds of builds, and may fail by chance.
    if not found and origin.oracle.tries == 1:
        careful = partial(editor, holds=partial(oracle.confirm, is_minimal=False))
        found = _last_confirmed(_run_passes(careful(start)), careful)
    return found


def _float_control(fault: Fault) -> FloatType | None:
    """Find out whether a steady defect passes in another float type. That takes one build."""
    evidence, failure = fault.evidence, fault.trial.failure
    is_defect = fault.verdict in ("wrong", "fails") and not fault.blame.is_set_up
    # Another type needs another amount of memory and time, which tells nothing of a cause.
    is_shortage = evidence.hangs or (failure and failure.is_out_of_memory)
    if not is_defect or is_shortage or not evidence.is_steady or fault.oracle.tries > 1:
        return None
    return passing_float_type(fault)


def _kinds(origin: Fault) -> tuple[bool, bool]:
    """Say whether to reduce nodes, and tensors. Each size that still hangs costs a time-out."""
    steps = origin.oracle.session.steps
    # The parser has named the node, and the user has another failure to mend first.
    can_wait = origin.evidence.effect == "behind" and origin.named_node is not None
    with_nodes = steps.shrink_nodes and not (can_wait and origin.evidence.size > 1)
    return with_nodes, steps.shrink_tensors and not origin.evidence.hangs


class _Stage:
    """Holds a test case on the way, to fall back on if a later one only failed by luck."""

    def __init__(self, oracle: EditOracle, fault: Fault) -> None:
        self.fault, self._oracle = fault, oracle
        self.confirmed = Once(self._confirm)

    def _confirm(self) -> Fault | None:
        oracle, stage, (is_minimal, _) = self._oracle, self.fault, _kinds(self._oracle.origin)
        if stage is oracle.start:
            return replace(oracle.origin, is_minimal=is_minimal)
        schedule = stage.oracle.session.schedule
        with schedule.beside(partial(oracle.confirm, stage, is_minimal=is_minimal)) as confirmed:
            found = confirmed() if oracle.passes_controls(stage) else None
        # The controls may have cut it further, and then nothing is known of the rest.
        return found and replace(found, is_minimal=is_minimal and _count(found) == _count(stage))


def _run_passes(editor: Editor, *, may_resize: bool = True) -> list[_Stage]:
    """Edit until every edit has been refused on the best test case itself."""
    oracle, stages = editor.oracle, dict[Fault, _Stage]()
    with_nodes, with_tensors = _kinds(oracle.origin)
    with_tensors &= may_resize

    def stage() -> _Stage:
        return stages.setdefault(editor.best, _Stage(oracle, editor.best))

    if with_tensors:
        if not oracle.origin.evidence.needs_dynamic_shape:
            editor.run(tensors.make_static)
        # Now, since later cuts make inputs whose ranges depend on each other.
        editor.run(tensors.narrow_profile)
    while True:
        # After the cuts, most often no more nodes can go, and the sizes need not wait for that.
        before = editor.best
        with editor.schedule.beside(lambda: with_tensors and tensors.at_smallest(editor)) as small:
            while with_nodes and _remove_nodes(editor):
                pass
            stage()
            if editor.best is before and (smallest := small()):
                editor.keep(smallest, tensors.shrink_all_dimensions.__name__)
        if with_tensors:
            editor.run(
                tensors.narrow_profile, tensors.shrink_all_dimensions, tensors.shrink_dimensions
            )
        # An edit that was refused seldom works later, so this is likely to be the result.
        with editor.schedule.beside(stage().confirmed) as confirmed:
            every = ARITHMETIC_PASSES + NODE_PASSES
            if not with_nodes or not editor.round(every, math.inf, again=True):
                confirmed()
                return list(stages.values())


def _remove_nodes(editor: Editor) -> bool:
    gains = [editor.round([each], singly=1) for each in ARITHMETIC_PASSES]
    return editor.round(NODE_PASSES, _FEW) or any(gains)


def _last_confirmed(stages: list[_Stage], editor: Callable[[Fault], Editor]) -> Fault | None:
    """Confirm the stages from the last, since an edit can fail by luck, as on unwritten memory."""
    if found := stages[-1].confirmed():
        return found
    for stage in reversed(stages[:-1]):
        # Not every edit has been refused on an earlier stage itself.
        settled = _run_passes(editor(stage.fault), may_resize=False)[-1]
        if found := settled.confirmed():
            return found
        if settled.fault is not stage.fault and (found := stage.confirmed()):
            return replace(found, is_minimal=False)
    return None


def _count(fault: Fault) -> int:
    return size(fault.test_case)[0]


def _finished(fault: Fault) -> Fault:
    cutter, test_case = fault.cutter, fault.test_case
    if test_case.profiles and fault.nodes.isdisjoint(gap.node for gap in cutter.gaps):
        fault = fault.knowing(has_invalid_shapes=not runs_all_over(test_case, cutter.reference))
    return _with_full_bound(fault)


def _with_full_bound(fault: Fault) -> Fault:
    """Add the allowance by every draw, so that a release without the fault passes the script."""
    with contextlib.suppress(ReferenceFailed):
        bound = fault.oracle.error_bound(fault.test_case)
        return replace(
            fault, full_bound=(bound.expected, bound.allowances_that_show(fault.trial.actual))
        )
    return fault
