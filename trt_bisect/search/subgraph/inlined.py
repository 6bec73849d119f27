"""The same model at one sample, with the nodes of its functions and bodies in the open.

Only a tensor of the main graph can be marked, and only its nodes can be cut out.
"""

from collections.abc import Iterator

from onnx import ModelProto, NodeProto

from trt_bisect.graph import Graph, edit, inline, scans, walk
from trt_bisect.judge import ReferenceFailed
from trt_bisect.judge.error_bound.rounding import is_exact
from trt_bisect.search.subgraph.cutter import Cutter
from trt_bisect.tensors import is_float

DEEPEST = 4


def inlined(cutter: Cutter, among: set[int]) -> tuple[Cutter, list[NodeProto]]:
    """Open the bodies and functions of these nodes, and give a cutter for the result.

    Its `holders` has the nodes that came out. Also gives the user's nodes that stay closed.

    A Loop or a Scan gives one turn. The last shows most in the outputs, but padding or a start from
    zeros would hide an error, so the first of these with the fewest tensors of zeros is taken.
    """
    has_loop = any(
        walk.op(node) in ("Loop", "Scan") for node in walk.every_node(cutter.graph.model)
    )
    tried = []
    for progress in (1.0, 0.5, 0.0) if has_loop else (1.0,):
        tried.append(_inlined(cutter, among, progress))
        if not _zeros(tried[-1][0]):
            break
    return min(tried, key=lambda each: _zeros(each[0]))


def _zeros(cutter: Cutter) -> int:
    inner = (node for node in cutter.graph.nodes if node.name in cutter.holders)
    written = (n for node in inner for n in node.output if n not in cutter.data_free)
    arrays = (cutter.values[name] for name in written if name in cutter.values.computed)
    return sum(is_float(array.dtype) and not array.any() for array in arrays)


def _inlined(cutter: Cutter, among: set[int], progress: float) -> tuple[Cutter, list[NodeProto]]:
    wanted = {cutter.graph.nodes[i].name: cutter.graph.nodes[i] for i in sorted(among)}
    holders, closed = dict[str, NodeProto](), list[NodeProto]()
    for _ in range(DEEPEST):
        if not (nodes := list(_worth_opening(cutter, wanted))):
            return cutter, closed
        model, inner = edit.copy(cutter.graph.model), dict[str, NodeProto]()
        for node in nodes:
            known = {each.name for each in model.graph.node}
            if not open_node(cutter, node, model, progress):
                closed.append(wanted[node.name])
            else:
                holders.pop(node.name, None)
            new = (model.graph.node[index] for index in inline.added(known, model))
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
    """Yield the named nodes that call a function, or whose bodies round.

    Where nothing is rounded, nothing can hide in the error bound.
    """
    graph = cutter.graph
    for node, writes in zip(graph.nodes, graph.writes, strict=True):
        if node.name not in names or cutter.data_free.issuperset(writes):
            continue
        inner = [each for body in walk.bodies(node) for each in walk.nested_nodes(body.node)]
        if walk.called(graph.model, node) or not all(map(is_exact, inner)):
            yield node


def open_node(cutter: Cutter, node: NodeProto, model: ModelProto, progress: float) -> bool:
    """Put in a node's place, in `model`, what it runs for the cutter's sample. False if it cannot.

    `progress` chooses the turn of a Loop or a Scan, from 0 for the first to 1 for the last.
    """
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
            inline.peel_turn(node.name, int(progress * (len(numbers) - 1)), len(numbers), model)
    elif op == "Scan" and walk.opset(model) >= scans.FIRST_OPSET:
        sequence = node.input[-walk.attribute(node, "num_scan_inputs")]
        turns = cutter.values[sequence].shape[walk.attribute(node, "scan_input_axes", [0])[0]]
        ranks = {name: cutter.values[name].ndim for name in node.output if name in cutter.values}
        if turns:
            scans.scan_as_loop(
                next(x for x in model.graph.node if x.name == node.name), model, ranks
            )
            inline.peel_turn(node.name, int(progress * (turns - 1)), turns, model)
    else:
        return False
    return True
