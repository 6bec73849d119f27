"""Passes that offer edits which take nodes away. Each goes from the last node to the first."""

from collections.abc import Hashable, Iterator
from dataclasses import replace
from functools import partial

from onnx import NodeProto

from trt_bisect.graph import bodies, inline, rewire, walk
from trt_bisect.search.reduce.editor import CUT, Edit, Editor
from trt_bisect.search.subgraph import Cutter

_BODIES = {"If": ("then_branch", "else_branch"), "Loop": ("body",)}
_REARRANGING = ("Flatten", "Reshape", "Squeeze", "Transpose", "Unsqueeze")


def drop_outputs(editor: Editor) -> Iterator[Edit]:
    for name in reversed(editor.cutter.graph.outputs):
        yield Edit(f"output {name}", (), partial(rewire.drop_output, name))


def cut_out(editor: Editor) -> Iterator[Edit]:
    return (Edit(editor.cutter.graph.nodes[index].name, CUT) for index in _removable(editor))


def turn_into_weights(editor: Editor) -> Iterator[Edit]:
    values = editor.cutter.values
    return (frozen(editor, name) for name in _removable_results(editor) if name in values)


def skip_blocks(editor: Editor) -> Iterator[Edit]:
    """Read an earlier tensor of the same type and shape: the first there is, or else the nearest.

    That skips nodes which cannot go singly, such as a Reshape and its inverse, or a Q/DQ pair.
    """
    cutter, alike = editor.cutter, dict[Hashable, list[str]]()
    for name in (*cutter.graph.inputs, *cutter.graph.producer):
        if name in cutter.values and name not in cutter.data_free:
            alike.setdefault(_kind(cutter, name), []).append(name)
    for name in _removable_results(editor):
        if name in cutter.values and name not in cutter.data_free:
            group = alike[_kind(cutter, name)]
            earlier = group[: group.index(name)]
            yield from (redirected(editor, name, each) for each in earlier[:1] + earlier[-1:])


def undo_layouts(editor: Editor) -> Iterator[Edit]:
    """Bypass together the chains of nodes that give several tensors the same new layout.

    Such tensors meet again, as queries, keys and values do, so no chain can go by itself.
    """
    cutter, sources = editor.cutter, dict[str, str]()
    alike: dict[Hashable, list[str]] = {}
    for name in reversed(_removable_results(editor)):
        node = cutter.graph.nodes[cutter.graph.producer[name]]
        if walk.op(node) in _REARRANGING and name in cutter.values and name not in cutter.data_free:
            sources[name] = source = sources.get(node.input[0], node.input[0])
            alike.setdefault((_kind(cutter, source), _kind(cutter, name)), []).append(name)
    # The chain before the culprit goes too, or a node of it might show the fault in its place.
    suspects = (x for x in cutter.graph.nodes if x.name in editor.best.suspects)
    last = [name for node in suspects for name in node.input if name in sources]
    for names in reversed(alike.values()):
        if len(ends := [*{sources[name]: name for name in names}.values()]) > 1:
            for each in ([*ends, *last], ends):
                change = partial(rewire.redirect_each, {name: sources[name] for name in each})
                yield Edit(f"layout of {sources[names[0]]}", tuple(each), change)


def bypass_alike(editor: Editor) -> Iterator[Edit]:
    """Read a node's operand in place of its result, where they have one shape. Most such work."""
    cutter = editor.cutter
    for name, operands in _operands(editor):
        known = (x for x in operands if x not in cutter.data_free and name in cutter.values)
        if alike := next((n for n in known if _kind(cutter, n) == _kind(cutter, name)), None):
            yield redirected(editor, name, alike)


def bypass(editor: Editor) -> Iterator[Edit]:
    """Read any operand of the result's type in its place. The reference refuses what misfits."""
    return (redirected(editor, name, x) for name, operands in _operands(editor) for x in operands)


def inline_bodies(editor: Editor) -> Iterator[Edit]:
    """Put a body in the place of its If, Loop or call. The blame then moves inside."""
    old = {node.name for node in editor.cutter.graph.nodes}
    for node in reversed(editor.cutter.graph.nodes):
        for body, change in _ways_to_inline(editor, node):
            edit = Edit(node.name, ("inline", body), change)
            if node.name in editor.best.suspects:
                inner = {each.name for each in editor.edited([edit]).model.graph.node} - old
                edit = replace(edit, suspects=frozenset(inner))
            yield edit


def _ways_to_inline(editor: Editor, node: NodeProto) -> Iterator[tuple[str, rewire.Edit]]:
    failure = editor.best.trial.failure
    is_compiled_only = failure is not None and failure.phase != "run"
    if walk.called(editor.cutter.graph.model, node):
        yield "call", partial(inline.inline_call, node.name)
    for body in _BODIES.get(walk.op(node), ()):
        # A body that never ran may have a fault of its own, but not the user's.
        if body != editor.bodies_run[node.name] and not is_compiled_only:
            continue
        if body == "body":
            yield body, partial(inline.inline_first_turn, node.name)
        else:
            yield body, partial(inline.inline_branch, node.name, body)


def thin_bodies(editor: Editor) -> Iterator[Edit]:
    for result, operand in bodies.inner_operands(editor.best.test_case.model):
        yield Edit(f"inner {result}", (operand,), partial(bodies.bypass_inner, result, operand))


def redirected(editor: Editor, name: str, source: str) -> Edit:
    """Let the readers of a tensor read another."""
    return Edit(
        writer(editor, name), ("read", name, source), partial(rewire.redirect, name, source)
    )


def frozen(editor: Editor, name: str) -> Edit:
    """Turn a tensor into a weight."""
    change = partial(rewire.freeze, name, editor.cutter.values.typed(name))
    return Edit(writer(editor, name), ("freeze", name), change)


def writer(editor: Editor, name: str) -> str:
    graph = editor.cutter.graph
    return str(graph.nodes[graph.producer[name]].name)


def _removable(editor: Editor) -> Iterator[int]:
    cutter, suspects = editor.cutter, editor.best.suspects
    for index in reversed(cutter.real_nodes(cutter.whole.nodes)):
        if {cutter.graph.nodes[index].name} != suspects:
            yield index


def _removable_results(editor: Editor) -> list[str]:
    return [name for index in _removable(editor) for name in editor.cutter.graph.writes[index]]


def _operands(editor: Editor) -> Iterator[tuple[str, list[str]]]:
    """Yield each result, with those operands of its node that may have its type."""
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
