"""Edits inside If, Loop and Scan bodies, in the manner of `rewire`."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto, helper, numpy_helper

from trt_bisect.graph import edit, rewire, walk
from trt_bisect.tensors import Array


def body_run(node: NodeProto, values: Mapping[str, Array]) -> str | None:
    """The attribute that an If or Loop runs. None if it runs none, or that is not known."""
    controls = [name for name in node.input[:2] if name]
    if walk.op(node) not in ("If", "Loop") or not all(name in values for name in controls):
        return None
    goes = all((values[name] > 0).all() for name in controls)
    if walk.op(node) == "If":
        return "then_branch" if goes else "else_branch"
    return "body" if goes else None


def inline_branch(name: str, branch: str, model: ModelProto) -> None:
    """Replace the If node of that name with "then_branch" or "else_branch"."""
    if node := _find(model, name):
        body = walk.attribute(node, branch)
        _splice(model, node, body, {}, skipped_outputs=0)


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


def inner_operands(model: ModelProto) -> Iterator[tuple[str, str]]:
    """Each tensor that a node in a body writes, with each operand of that node, last first."""
    for body in walk.nested_graphs(model.graph)[1:]:
        for node in reversed(body.node):
            yield from ((node.output[0], operand) for operand in walk.reads(node))


def bypass_inner(result: str, operand: str, model: ModelProto) -> None:
    """In any body with a node that makes `result` of `operand`, use the operand as it is."""
    for body in walk.nested_graphs(model.graph)[1:]:
        node = rewire.writer(body, result)
        if node is None or operand not in walk.reads(node):
            continue
        outputs = {value.name for value in body.output}
        if result in outputs and (operand in outputs or not rewire.writer(body, operand)):
            # Each output of a body must be written by a node of that body.
            node.CopyFrom(helper.make_node("Identity", [operand], [result], f"{result}/Identity"))
        else:
            rewire.replace_uses(body, result, operand)
        rewire.drop_unused(body)
        forget_sizes(model)
        return


def forget_sizes(model: ModelProto) -> None:
    """Keep only the ranks that bodies declare, since an edit may change their sizes."""
    for body in walk.nested_graphs(model.graph)[1:]:
        del body.value_info[:]
        for value in (*body.input, *body.output):
            for dim in value.type.tensor_type.shape.dim:
                if dim.dim_value != 1:  # A condition may be declared as one element.
                    dim.Clear()


def _find(model: ModelProto, name: str) -> NodeProto | None:
    return next((node for node in model.graph.node if node.name == name), None)


def _splice(
    model: ModelProto,
    node: NodeProto,
    body: GraphProto,
    operands: Mapping[str, str],
    skipped_outputs: int,
) -> None:
    graph, position = model.graph, list(model.graph.node).index(node)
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
    nodes, replaced = [*before, *body.node, *after], list(zip(node.output, results, strict=False))
    graph.initializer.extend(body.initializer)
    del graph.node[:]
    graph.node.extend(nodes)
    for old, new in replaced:
        if old:
            rewire.redirect(old, new, model)


def _name_apart(nodes: Sequence[NodeProto], parent: str, taken: set[str]) -> None:
    for position, node in enumerate(nodes):
        if not node.name or node.name in taken:
            node.name = f"{parent}/{node.name or node.op_type}_{position}"
        taken.add(node.name)
