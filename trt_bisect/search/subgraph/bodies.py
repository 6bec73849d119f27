"""Test cases for the parts of If, Loop and Scan nodes that a run of the model does not reach."""

from collections.abc import Container, Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np
from onnx import GraphProto, ModelProto, NodeProto

from trt_bisect.graph import Graph, cut, edit, inline, walk
from trt_bisect.graph.shaping import is_shaped_by
from trt_bisect.judge import ReferenceFailed
from trt_bisect.search.subgraph.cutter import Cutter, TestCase
from trt_bisect.search.subgraph.inlined import DEEPEST, open_node
from trt_bisect.search.subgraph.samples import shape_samples

# Exporters write an If for each squeeze. A branch of only these has no values to get wrong.
_TRIVIAL = ("Constant", "Identity", "Shape", "Squeeze", "Unsqueeze")


class Untaken(NamedTuple):
    """Names a branch that does not run, or the body of a Loop that makes no turn."""

    node: NodeProto
    body: str
    """The attribute that holds it."""
    test_case: TestCase | None
    """The node alone, made to run that body. None if the reference cannot run it so."""

    @property
    def in_words(self) -> str:
        return _in_words(self.node, self.body)


def untaken(
    cutter: Cutter,
    index: int,
    reached: Container[tuple[str, str]] = (),
    depth: int = DEEPEST,
    *,
    is_in_turns: bool = False,
) -> Iterator[Untaken]:
    """Yield each body in a node, at any depth, that other inputs could run and this one does not.

    `reached` has the names and bodies of those that another sample has run. `is_in_turns` says
    that the node is from a Loop of varying length, where a later turn may take any branch.
    """
    node, model = cutter.graph.nodes[index], cutter.graph.model
    body, has_inner = _idle_body(cutter, node), _has_inner_control(model, node)
    body = body if body and (is_in_turns or _can_vary(cutter, node)) else None
    if not (body or has_inner):
        return
    if not has_operands(cutter, index):
        yield from [Untaken(node, body, None)] if body else ()
        return
    cases = [alone := cutter.standalone(cutter.runnable([index]))]
    if body:
        forced = _runnable(_forced(alone, node, body, cutter), cutter)
        cases += filter(None, [forced])
        # `reached` knows only the main graph. An inner branch that does not fit this shape has
        # run all the same, if a corner of the profile takes it.
        has_run = not forced and depth < DEEPEST and _turns_at_a_corner(cutter, node)
        if (node.name, body) not in reached and not has_run:
            yield Untaken(node, body, forced)
    for case in cases if has_inner and depth else ():
        if opened := _opened(Cutter.of(case, cutter.reference), node.name):
            in_turns = is_in_turns or (walk.op(node) == "Loop" and _can_vary(cutter, node))
            for inner in inline.added({x.name for x in case.model.graph.node}, opened.graph.model):
                yield from untaken(opened, inner, depth=depth - 1, is_in_turns=in_turns)


def has_operands(cutter: Cutter, index: int) -> bool:
    """Say whether the reference has computed all that a node reads."""
    return cutter.graph.ancestors([index]).isdisjoint(
        node for gap in cutter.gaps for node in (gap.node, *gap.alike) if node != index
    )


def _idle_body(cutter: Cutter, node: NodeProto) -> str | None:
    """Name the body of an If or a Loop that this sample does not run, if it computes anything."""
    if walk.op(node) not in ("If", "Loop") or not all(n in cutter.values for n in controls(node)):
        return None
    others = {"then_branch": "else_branch", "else_branch": "then_branch", None: "body"}
    body = others.get(inline.body_run(node, cutter.values))
    return body if body and not _is_trivial(walk.attribute(node, body)) else None


def _can_vary(cutter: Cutter, node: NodeProto) -> bool:
    """Say whether other inputs could change what an If or a Loop runs."""
    if _is_decided_by_data(cutter, node) or _turns_at_a_corner(cutter, node):
        return True
    if not cutter.profiles:
        return False
    graph, names = cutter.graph, list(filter(cutter.is_shape_tensor, controls(node)))
    earlier = (graph.nodes[index] for index in graph.ancestors(graph.producers(names)))
    return any(_turns_between(cutter, each) for each in earlier)


def _turns_at_a_corner(cutter: Cutter, node: NodeProto) -> bool:
    """Say whether sizes decide what a node runs, and do so otherwise at a profile's corner."""
    names = filter(cutter.is_shape_tensor, controls(node) if cutter.profiles else ())
    return any(cutter.ranges.varies(name) for name in names)


def _turns_between(cutter: Cutter, node: NodeProto) -> bool:
    """Say whether a node on sizes may give a result inside the profile that no corner shows."""
    if walk.op(node) not in ("Equal", "Mod") or not cutter.is_shape_tensor(node.output[0]):
        return False
    sizes = [name for name in node.input if cutter.is_shape_tensor(name)]
    if walk.op(node) == "Mod" or not sizes:
        return any(map(cutter.ranges.varies, sizes))
    first, second = (
        np.concatenate(
            cutter.ranges.contents(name) if name in sizes else [cutter.values[name]], None
        )
        for name in node.input
    )
    overlap = first.size and max(first.min(), second.min()) <= min(first.max(), second.max())
    return bool(overlap) and any(map(cutter.ranges.varies, sizes))


def controls(node: NodeProto) -> list[str]:
    """Name the condition of an If, or the count and the condition of a Loop."""
    return [name for name in node.input[:2] if name]


def _is_decided_by_data(cutter: Cutter, node: NodeProto) -> bool:
    """Say whether the values of an input decide what a node runs, if only through a shape."""
    graph, names = cutter.graph, controls(node)
    if cutter.constant.issuperset(names):
        return False
    earlier = (graph.nodes[index] for index in graph.ancestors(graph.producers(names)))
    return not cutter.data_free.issuperset(names) or any(
        is_shaped_by(x, cutter.data_free) for x in earlier
    )


def opened_bodies(cutter: Cutter, index: int) -> dict[str, TestCase | None]:
    """Make a test case of the nodes in each body of a node, or in its function, by name in words.

    None stands for one whose values the reference cannot give.
    """
    node = cutter.graph.nodes[index]
    cases = {f"'{node.name}'": (alone := cutter.standalone(cutter.runnable([index])))}
    if walk.op(node) in ("If", "Loop") and all(name in cutter.values for name in controls(node)):
        bodies = ("then_branch", "else_branch") if walk.op(node) == "If" else ("body",)
        cases = {_in_words(node, body): _forced(alone, node, body, cutter) for body in bodies}
    found: dict[str, TestCase | None] = {}
    for words, case in cases.items():
        tried = (Cutter.of(each, cutter.reference) for each in _at_any_size(case, cutter))
        if not (opened := next(filter(None, (_opened(x, node.name) for x in tried)), None)):
            found[words] = None
            continue
        inner = inline.added({x.name for x in case.model.graph.node}, opened.graph.model)
        if (subgraph := opened.runnable(opened.main_nodes(inner))).nodes:
            found[words] = opened.standalone(subgraph)
    return found


def _at_any_size(case: TestCase, outer: Cutter) -> Iterator[TestCase]:
    """Yield a test case, and then the same at other shapes, since a body may take only some."""
    yield case
    if case.profiles:
        with outer.reference.steered():
            samples = shape_samples(Graph(case.model), case.profiles, outer.reference, case.inputs)
        # A seeded sample would choose the branch anew.
        kept = {name: x for name, x in case.inputs.items() if name not in case.profiles[0]}
        yield from (replace(case, inputs=sample | kept) for sample in samples)


def _in_words(node: NodeProto, body: str) -> str:
    return f"the {body.replace('_', ' ')} of '{node.name}'"


def _forced(alone: TestCase, node: NodeProto, body: str, cutter: Cutter) -> TestCase:
    """Give a test case new inputs that make its If take that branch, or its Loop turn once."""
    goes = body != "else_branch"
    values = {name: np.full_like(cutter.values[name], goes) for name in controls(node)}
    model, feeds = edit.pin(alone.model, values)
    graph = Graph(model)
    # The branches of an If may differ in rank.
    outputs = {
        x.name: cut.declare(x.name, cutter.values.typed(x.name), None)
        if x.name in cutter.values
        else x
        for x in model.graph.output
    }
    return replace(alone, inputs=alone.inputs | feeds).with_model(
        cut.prune(graph, list(outputs), outputs)
    )


def _runnable(case: TestCase, outer: Cutter) -> TestCase | None:
    """Declare a test case's outputs. Gives None unless the reference runs it and gives values."""
    cutter = Cutter.of(case, outer.reference)
    try:
        with outer.reference.steered():
            cutter.require_every_value()
    except ReferenceFailed:
        return None
    has_values = any(
        cutter.values[name].size for name in cutter.graph.outputs if name in cutter.values
    )
    return cutter.standalone(cutter.runnable(cutter.whole.nodes)) if has_values else None


def _opened(cutter: Cutter, name: str) -> Cutter | None:
    """Replace the node of that name with the body that it runs."""
    model = edit.copy(cutter.graph.model)
    try:
        cutter.require_every_value()
        if not open_node(cutter, cutter.graph.nodes[cutter.graph.position(name)], model, 1.0):
            return None
        opened = Cutter(Graph(model), cutter.sample, cutter.profiles, cutter.reference)
        opened.require_every_value()
    except ReferenceFailed:
        return None
    return opened


def _has_inner_control(model: ModelProto, node: NodeProto) -> bool:
    function = walk.called(model, node)
    inner = [
        *(x for body in walk.bodies(node) for x in body.node),
        *(function.node if function else ()),
    ]
    return any(walk.op(x) in ("If", "Loop") or _has_inner_control(model, x) for x in inner)


def _is_trivial(body: GraphProto) -> bool:
    return all(walk.op(node) in _TRIVIAL for node in body.node)
