"""Passes that edit nodes away. Each goes from the last node to the first."""

from collections.abc import Hashable, Iterator
from functools import partial

from onnx import NodeProto

from trt_bisect.graph import bodies, inline, rewire, walk
from trt_bisect.search.reduce.editor import Editor
from trt_bisect.search.reduce.runs import in_runs
from trt_bisect.search.subgraph import Cutter

_BODIES = {"If": ("then_branch", "else_branch"), "Loop": ("body",)}


def drop_outputs(editor: Editor) -> None:
    names = list(editor.cutter.graph.outputs)[::-1]
    editor.apply([partial(rewire.drop_output, name) for name in names])


def cut_out(editor: Editor) -> None:
    graph = editor.cutter.graph
    names = [graph.nodes[index].name for index in _removable(editor)]
    in_runs(names, lambda runs: editor.first(map(editor.without, runs)))


def turn_into_weights(editor: Editor) -> None:
    values = editor.cutter.values
    names = [name for name in _removable_results(editor) if name in values]
    editor.apply([partial(rewire.freeze, name, values.typed(name)) for name in names], growth=1)


def skip_blocks(editor: Editor) -> None:
    """Read an earlier tensor of the same type and shape: the first there is, or else the nearest.

    That skips nodes which cannot go singly, such as a Reshape and its inverse, or a Q/DQ pair.
    """
    cutter, edits = editor.cutter, list[rewire.Edit]()
    alike: dict[Hashable, list[str]] = {}
    for name in (*cutter.graph.inputs, *cutter.graph.producer):
        if name in cutter.values and name not in cutter.data_free:
            alike.setdefault(_kind(cutter, name), []).append(name)
    for name in _removable_results(editor):
        if name in cutter.values and name not in cutter.data_free:
            group = alike[_kind(cutter, name)]
            earlier = group[: group.index(name)]
            sources = dict.fromkeys(earlier[:1] + earlier[-1:])
            edits += (partial(rewire.redirect, name, source) for source in sources)
    editor.apply(edits, growth=1)


def bypass_alike(editor: Editor) -> None:
    """Read a node's operand in place of its result, where they have one shape. Most such work."""
    cutter, edits = editor.cutter, []
    for name, operands in _operands(editor):
        known = (x for x in operands if x not in cutter.data_free and name in cutter.values)
        if alike := next((n for n in known if _kind(cutter, n) == _kind(cutter, name)), None):
            edits.append(partial(rewire.redirect, name, alike))
    editor.apply(edits)


def bypass(editor: Editor) -> None:
    """The same with any operand of that type. The reference refuses what does not fit."""
    pairs = [(name, each) for name, operands in _operands(editor) for each in operands]
    editor.apply([partial(rewire.redirect, *pair) for pair in pairs])


def inline_bodies(editor: Editor) -> None:
    """If the fault survives without the If, Loop or call that was blamed, it lies inside."""
    for node in reversed(editor.cutter.graph.nodes):
        for each in _ways_to_inline(editor, node):
            inlined, old = editor.edited([each]), {x.name for x in editor.cutter.graph.nodes}
            inner = {x.name for x in inlined.model.graph.node} - old
            editor.first([inlined], inner if node.name in editor.best.suspects else ())


def _ways_to_inline(editor: Editor, node: NodeProto) -> Iterator[rewire.Edit]:
    failure = editor.best.trial.failure
    is_compiled_only = failure is not None and failure.phase != "run"
    if walk.called(editor.cutter.graph.model, node):
        yield partial(inline.inline_call, node.name)
    for body in _BODIES.get(walk.op(node), ()):
        # A body that never ran may have a fault of its own, but not the user's.
        if body != editor.bodies_run[node.name] and not is_compiled_only:
            continue
        if body == "body":
            yield partial(inline.inline_first_turn, node.name)
        else:
            yield partial(inline.inline_branch, node.name, body)


def thin_bodies(editor: Editor) -> None:
    pairs = bodies.inner_operands(editor.best.test_case.model)
    editor.apply([partial(bodies.bypass_inner, *pair) for pair in pairs])


def _removable(editor: Editor) -> Iterator[int]:
    cutter, suspects = editor.cutter, editor.best.suspects
    for index in reversed(cutter.real_nodes(cutter.whole.nodes)):
        if {cutter.graph.nodes[index].name} != suspects:
            yield index


def _removable_results(editor: Editor) -> list[str]:
    return [name for index in _removable(editor) for name in editor.cutter.graph.writes[index]]


def _operands(editor: Editor) -> Iterator[tuple[str, list[str]]]:
    """Each result, with those operands of its node that may have its type."""
    graph, values = editor.cutter.graph, editor.cutter.values
    for name in _removable_results(editor):
        reads = graph.reads[graph.producer[name]]
        if name in values:
            dtype = values.typed(name).dtype
            reads = [each for each in reads if each in values and values.typed(each).dtype == dtype]
        yield name, reads


def _kind(cutter: Cutter, name: str) -> Hashable:
    array = cutter.values.typed(name)
    return array.dtype, tuple(cutter.ranges.sizes(name)) if cutter.profiles else array.shape
