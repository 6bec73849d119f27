"""Move the nodes of an If, a Loop or a local function into the main graph, in place."""

import re
from collections.abc import Container, Mapping, Sequence

import numpy as np
from onnx import (
    GraphProto,
    ModelProto,
    NodeProto,
    TensorProto,
    ValueInfoProto,
    helper,
    numpy_helper,
)

from trt_bisect.graph import cut, edit, rewire, walk
from trt_bisect.graph.index import Graph
from trt_bisect.graph.scans import GLUE
from trt_bisect.tensors import Array, literal

_NUMBERED = re.compile(r"__\d+$")  # As ONNX's inliner leaves a name.
_FIRST_OPSET_WITH_AXES_INPUT = 13


def body_run(node: NodeProto, values: Mapping[str, Array]) -> str | None:
    """The attribute that an If or Loop runs. None if it runs none, or that is not known."""
    controls = [name for name in node.input[:2] if name]
    if walk.op(node) not in ("If", "Loop") or not all(name in values for name in controls):
        return None
    goes = all((values[name] > 0).all() for name in controls)
    if walk.op(node) == "If":
        return "then_branch" if goes else "else_branch"
    return "body" if goes else None


def inline_branch(name: str, branch: str, model: ModelProto, *, keep_names: bool = False) -> None:
    """Replace the If node of that name with "then_branch" or "else_branch"."""
    if node := _find(model, name):
        splice_branch(model, model.graph, node, branch, keep_names=keep_names)


def splice_branch(
    model: ModelProto, graph: GraphProto, node: NodeProto, branch: str, *, keep_names: bool
) -> None:
    """Replace an If with a branch, in the main graph or in a body."""
    _splice(model, node, walk.attribute(node, branch), {}, 0, keep_names, graph)


def inline_first_turn(name: str, model: ModelProto) -> None:
    """Replace the Loop node of that name with one turn of its body."""
    if node := _find(model, name):
        body, prefix = walk.attribute(node, "body"), edit.unused_prefix(model, "turn")
        starts = {prefix + "number": np.array(0, np.int64), prefix + "goes_on": np.array(True)}
        model.graph.initializer.extend(numpy_helper.from_array(x, n) for n, x in starts.items())
        operands = zip(
            (value.name for value in body.input), [*starts, *node.input[2:]], strict=True
        )
        _splice(model, node, body, dict(operands), skipped_outputs=1)


def inline_call(name: str, model: ModelProto, *, keep_names: bool = False) -> None:
    """Replace the node of that name, which calls a local function, with that function's nodes."""
    if not (node := _find(model, name)):
        return
    graph = Graph(model)
    call = cut.extract(graph, [graph.position(name)], [], [])
    del call.graph.initializer[:]
    call.graph.input.extend(ValueInfoProto(name=each) for each in walk.reads(node))
    call.graph.output.extend(ValueInfoProto(name=each) for each in walk.writes(node))
    imported = {each.domain for each in model.opset_import}
    used = {x.domain: x for function in call.functions for x in function.opset_import}
    model.opset_import.extend(each for domain, each in used.items() if domain not in imported)
    own_names = {each.name for each in walk.every_node(call)}
    body = edit.inline_functions(call).graph
    for inner in walk.nested_nodes(body.node):
        while inner.name not in own_names and _NUMBERED.search(inner.name):
            inner.name = _NUMBERED.sub("", inner.name)
    del body.input[:]
    node.output[:] = walk.writes(node)
    _splice(model, node, body, {}, skipped_outputs=0, keep_names=keep_names)


def peel_turn(name: str, turn: int, turns: int, model: ModelProto) -> None:
    """Split the Loop of that name, which makes so many turns, around one of them, from 0."""
    node, graph = _find(model, name), model.graph
    assert node
    prefix, body = edit.unused_prefix(model, "turn"), GraphProto()
    body.CopyFrom(walk.attribute(node, "body"))
    carried, slots = len(node.input) - 2, range(len(body.output) - 1)
    before, during, after = ([f"{prefix}{x}/{n}" for n in slots] for x in ("before", "at", "after"))
    numbers = {"before": turn, "after": turns - turn - 1, "offset": turn + 1, "axes": [0]}
    starts = {key: literal(value) for key, value in numbers.items()}
    for key, value, first in zip(("number", "goes_on"), body.input, (turn, True), strict=False):
        starts[key] = np.array(literal(first), ndmin=len(value.type.tensor_type.shape.dim))
    graph.initializer.extend(numpy_helper.from_array(x, prefix + n) for n, x in starts.items())
    earlier = [_loop(node, prefix + "before", node.input[2:], before)] if turn else []
    later = [_loop(node, prefix + "after", during[:carried], after)] if numbers["after"] else []
    for loop in later:
        loop.name = prefix + "after"
        _count_from(prefix + "offset", next(walk.bodies(loop)))
    joins = []
    for slot, result in enumerate(node.output):
        if result and slot < carried:
            source = (after if later else during)[slot]
            joins.append(helper.make_node("Identity", [source], [result], prefix + result))
        elif result:
            joins.append(_with_first_axis(during[slot], prefix + "axes", walk.opset(model)))
            parts = [*[before[slot]] * len(earlier), *joins[-1].output, *[after[slot]] * len(later)]
            joins.append(helper.make_node("Concat", parts, [result], prefix + result, axis=0))
    operands = [
        prefix + "number",
        prefix + "goes_on",
        *(before[:carried] if turn else node.input[2:]),
    ]
    node.output[:], position = during, list(graph.node).index(node)
    for each in reversed([*later, *joins]):
        each.doc_string = GLUE
        graph.node.insert(position + 1, each)
    for each in earlier:
        graph.node.insert(position, each)
    renames = dict(zip((value.name for value in body.input), operands, strict=True))
    _splice(model, node, body, renames, skipped_outputs=1, keep_names=True)


def _loop(like: NodeProto, turns: str, state: Sequence[str], results: Sequence[str]) -> NodeProto:
    loop = NodeProto()
    loop.CopyFrom(like)
    loop.input[:], loop.output[:] = [turns, like.input[1], *state], results
    return loop


def _count_from(offset: str, body: GraphProto) -> None:
    number, body.input[0].name = body.input[0].name, f"{offset}/from_0"
    body.node.insert(0, helper.make_node("Add", [body.input[0].name, offset], [number]))


def _with_first_axis(name: str, axes: str, opset: int) -> NodeProto:
    if opset < _FIRST_OPSET_WITH_AXES_INPUT:
        return helper.make_node("Unsqueeze", [name], [f"{name}/stacked"], name, axes=[0])
    return helper.make_node("Unsqueeze", [name, axes], [f"{name}/stacked"], name)


def added(old: Container[str], after: ModelProto) -> list[int]:
    """The positions of the user's nodes that inlining has brought into the main graph.

    `old` are the names of the nodes that were there before.
    """
    nodes = enumerate(after.graph.node)
    return [index for index, node in nodes if node.name not in old and node.doc_string != GLUE]


def count_turns(graph: Graph, index: int) -> ModelProto:
    """A model whose one output has an element for each turn of that Loop."""
    model = cut.prune(graph, graph.writes[index][:1])
    loop, name = model.graph.node[-1], edit.unused_prefix(graph.model, "turns") + "each"
    body = next(walk.bodies(loop))
    loop.output.extend([""] * (len(body.output) - 1 - len(loop.output)))
    body.node.append(helper.make_node("Identity", [body.input[0].name], [f"{name}/number"]))
    body.output.append(helper.make_tensor_value_info(f"{name}/number", TensorProto.INT64, None))
    loop.output.append(name)
    model.graph.output[0].name = name
    return model


def _find(model: ModelProto, name: str) -> NodeProto | None:
    return next((node for node in model.graph.node if node.name == name), None)


def _splice(
    model: ModelProto,
    node: NodeProto,
    body: GraphProto,
    operands: Mapping[str, str],
    skipped_outputs: int,
    keep_names: bool = False,
    within: GraphProto | None = None,
) -> None:
    """Put a body in the place of its node, which is in the main graph or `within` a body.

    With `keep_names`, Identity nodes write the node's results, so that no reader changes.
    """
    graph = within or model.graph
    position = list(graph.node).index(node)
    before, after = graph.node[:position], graph.node[position + 1 :]
    others = list(walk.nested_nodes([*before, *after]))
    taken = walk.local_names(graph).union(*((*each.input, *each.output) for each in others))
    prefix = edit.unused_prefix(model, node.name)
    renames = {name: prefix + name for name in walk.local_names(body) & taken if name}
    renames |= operands
    for inner in body.node:
        walk.rename_reads(inner, renames)
        inner.output[:] = [renames.get(name, name) for name in inner.output]
    _name_apart(body.node, node.name, {each.name for each in graph.node})
    for weight in body.initializer:
        weight.name = renames.get(weight.name, weight.name)
    results = [renames.get(value.name, value.name) for value in body.output[skipped_outputs:]]
    replaced = [(old, new) for old, new in zip(node.output, results, strict=False) if old]
    copies = [
        helper.make_node("Identity", [new], [old], prefix + old, GLUE) for old, new in replaced
    ]
    nodes = [*before, *body.node, *(copies if keep_names else ()), *after]
    graph.initializer.extend(body.initializer)
    del graph.node[:]
    graph.node.extend(nodes)
    for old, new in () if keep_names else replaced:
        rewire.redirect(old, new, model)


def _name_apart(nodes: Sequence[NodeProto], parent: str, taken: set[str]) -> None:
    for position, node in enumerate(nodes):
        if not node.name or node.name in taken:
            plain = f"{parent}/{node.name or node.op_type}"
            node.name = plain if node.name and plain not in taken else f"{plain}_{position}"
        taken.add(node.name)
