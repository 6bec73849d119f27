"""Run the passes until none gains anything, then confirm the result."""

from collections.abc import Callable

from trt_bisect.search.reduce import nodes, shape_arithmetic, tensors
from trt_bisect.search.reduce.edit_oracle import SameFault, Shown
from trt_bisect.search.reduce.editor import Editor, size
from trt_bisect.search.result import Diagnosis

# Those that gain most for a build come first.
_NODE_PASSES: tuple[Callable[[Editor], None], ...] = (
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
    nodes.turn_into_inputs,
    nodes.turn_into_weights,
    nodes.thin_bodies,
)


class Shrinking:
    def __init__(self, fault: SameFault, found: Diagnosis, *, nodes: bool, tensors: bool) -> None:
        self._fault, self._found, self._nodes, self._tensors = fault, found, nodes, tensors
        self._editor = Editor(fault, [found.nodes[index].name for index in found.needed])
        self._stages: list[Shown] = []

    def run(self) -> Diagnosis:
        found = self._shrink_and_confirm()
        # The controls of a flaky fault take hundreds of builds, and may fail by chance.
        if found is None and self._found.tries == 1:
            self._editor.confirms_each_step = True
            found = self._shrink_and_confirm()
        return found or self._found

    def best_so_far(self) -> Diagnosis:
        """Runs nothing, so it is safe after Ctrl-C."""
        best = self._editor.best
        return (best is not self._fault.start and self._fault.unconfirmed(best)) or self._found

    def _shrink_and_confirm(self) -> Diagnosis | None:
        """If no stage passes the controls, the editor is left at its start."""
        self._shrink()
        editor = self._editor
        # A step can pass by luck, as when an engine reads memory that it never wrote.
        while self._stages:
            shown = self._stages[-1]
            if shown is self._fault.start:
                self._found.is_minimal = self._nodes
                return self._found
            if found := self._fault.confirm(shown, is_minimal=self._nodes):
                # The controls may have cut it further, and then nothing is known of the rest.
                found.is_minimal = (
                    self._nodes
                    and size(found.test_case or shown.test_case)[0] == size(shown.test_case)[0]
                )
                return found
            self._stages.pop()
            editor.best = self._stages[-1] if self._stages else self._fault.start
        return None

    def _shrink(self) -> None:
        editor = self._editor
        if self._tensors and not self._found.needs_dynamic_shape:
            tensors.make_static(editor)
        if self._tensors:
            # Now, since later cuts make inputs whose ranges depend on each other.
            tensors.narrow_profile(editor)
        self._remove_nodes()
        while self._tensors:
            count = size(editor.best.test_case)[0]
            tensors.narrow_profile(editor)
            tensors.shrink_dimensions(editor)
            self._remove_nodes()
            if size(editor.best.test_case)[0] == count:
                break

    def _remove_nodes(self) -> None:
        """When this ends, every pass has been refused on the best piece itself."""
        editor, before = self._editor, None
        while self._nodes and editor.best is not before:
            before = editor.best
            for each in _NODE_PASSES:
                each(editor)
        if not self._stages or self._stages[-1] is not editor.best:
            self._stages.append(editor.best)
