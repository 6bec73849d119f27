"""The same model at one sample, with the nodes of its functions, Ifs and Loops in the open.

Only a tensor of the main graph can be marked, and only its nodes can be cut out.
"""

from collections.abc import Iterator

from onnx import ModelProto, NodeProto

from trt_bisect.graph import Graph, edit, inline, walk
from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.error_bound.rounding import is_exact
from trt_bisect.search.subgraph.cutter import Cutter

_DEEPEST = 4


def inlined(cutter: Cutter, among: set[int]) -> tuple[Cutter, list[NodeProto]]:
    """Its `holders` has the nodes that came out. Also gives the user's nodes that stay closed."""
    wanted = {cutter.graph.nodes[i].name: cutter.graph.nodes[i] for i in sorted(among)}
    holders, closed = dict[str, NodeProto](), list[NodeProto]()
    for _ in range(_DEEPEST):
        if not (nodes := list(_worth_opening(cutter, wanted))):
            return cutter, closed
        model, inner = edit.copy(cutter.graph.model), dict[str, NodeProto]()
        for node in nodes:
            known = {each.name for each in model.graph.node}
            if not _open(cutter, node, model):
                closed.append(wanted[node.name])
            new = (x for x in model.graph.node if x.name not in known and x.op_type != "Identity")
            inner |= {each.name: wanted[node.name] for each in new}
        opened = Cutter(Graph(model), cutter.sample, cutter.profiles, cutter.reference)
        try:
            opened.require_every_value()
        except ReferenceFailed:
            break
        opened.holders = holders = holders | inner
        cutter, wanted = opened, inner
    return cutter, [*closed, *(wanted[each.name] for each in _worth_opening(cutter, wanted))]


def _worth_opening(cutter: Cutter, names: dict[str, NodeProto]) -> Iterator[NodeProto]:
    """Where nothing is rounded, nothing can hide in the error bound."""
    graph = cutter.graph
    for node, writes in zip(graph.nodes, graph.writes, strict=True):
        if node.name not in names or cutter.data_free.issuperset(writes):
            continue
        inner = [each for body in walk.bodies(node) for each in walk.nested_nodes(body.node)]
        if walk.called(graph.model, node) or not all(map(is_exact, inner)):
            yield node


def _open(cutter: Cutter, node: NodeProto, model: ModelProto) -> bool:
    """A Loop gives its last turn: its first often starts from zeros, which hide an error."""
    op = walk.op(node)
    if walk.called(model, node):
        inline.inline_call(node.name, model, keep_names=True)
    elif op == "If" and (branch := inline.body_run(node, cutter.values)):
        inline.inline_branch(node.name, branch, model, keep_names=True)
    elif op == "Loop":
        counting = inline.count_turns(cutter.graph, cutter.graph.position(node.name))
        try:
            (numbers,) = cutter.reference.run(counting, cutter.sample).values()
        except ReferenceFailed:
            return False
        if len(numbers):
            inline.peel_last_turn(node.name, len(numbers), model)
    else:
        return False
    return True
