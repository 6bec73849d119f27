"""Make a change to a model, at one place or at all."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

from onnx import ModelProto

from trt_bisect.backends.base import Options
from trt_bisect.graph import Graph, edit, patch
from trt_bisect.graph.settled import settled
from trt_bisect.rewrites import Known, rewritten
from trt_bisect.search.oracle import Oracle
from trt_bisect.search.remedy import Change
from trt_bisect.search.subgraph import Cutter


class Changed(NamedTuple):
    model: ModelProto
    options: Options
    """Those of the target that differ."""


def apply(change: Change, oracle: Oracle, known: Known, model: ModelProto) -> Changed:
    """Make a change to a model, which is the oracle's own or a subgraph of it."""
    cutter, options = oracle.cutter, dict(change.options)
    capabilities = oracle.session.target.capabilities
    written = {name for node in model.graph.node for name in node.output}
    if folded := sorted(n for n in change.folded & written if n in cutter.values):
        model = patch.fold(model, {name: cutter.values.typed(name) for name in folded})
    if change.rewritten:
        model = rewritten(model, change.rewritten, known)
    if change.widened and has_narrow_types(cutter, change.widened):
        model = patch.in_fp32(model, change.widened, cutter.values.types)
    if change.widened and capabilities.has_layer_precision:
        options.setdefault("fp32_nodes", (*capabilities.fp32_nodes, *sorted(change.widened)))
    if marks := [name for node in model.graph.node for name in node.output if name in change.marks]:
        model = edit.mark(model, map(cutter.declare_output, marks))
    if change.settling:
        model = settled(model, change.settling)
    return Changed(model, options)


def everywhere(
    change: Change, graph: Graph, known: Known, places: Sequence[Mapping[int, int]]
) -> Change:
    """Extend a change to other places. Each place maps nodes to their counterparts."""
    marks, widened, forms = set(change.marks), set(change.widened), dict(change.rewritten)
    folded = set(change.folded)
    for ours, theirs in (pair for place in places for pair in place.items()):
        name, other = graph.nodes[ours].name, graph.nodes[theirs]
        tensors = zip(graph.writes[ours], graph.writes[theirs], strict=False)
        marks.update(second for first, second in tensors if first in change.marks)
        operands = zip(graph.reads[ours], graph.reads[theirs], strict=False)
        alike = (second for first, second in operands if first in change.folded)
        folded.update(n for n in alike if n in graph.producer and known.value(n) is not None)
        if name in change.widened:
            widened.add(other.name)
        if (form := change.rewritten.get(name)) and form.replacement(graph.model, other, known):
            forms.setdefault(other.name, form)
    marks.difference_update(graph.outputs)
    folded.difference_update(graph.outputs)
    return replace(
        change,
        folded=frozenset(folded),
        rewritten=forms,
        marks=frozenset(marks),
        widened=frozenset(widened),
    )


def at_every_such_op(change: Change, graph: Graph, known: Known) -> Change:
    """Extend each rewrite of a change to the other nodes of the same op."""
    forms = {
        graph.op(i): change.rewritten.get(x.name)
        for i, x in enumerate(graph.nodes)
        if x.name in change.rewritten
    }
    more = {
        node.name: form
        for index, node in enumerate(graph.nodes)
        if (form := forms.get(graph.op(index))) and form.replacement(graph.model, node, known)
    }
    return change | Change(rewritten=more)


def has_narrow_types(cutter: Cutter, names: frozenset[str]) -> bool:
    known = cutter.values.types
    used = (n for x in cutter.graph.nodes if x.name in names for n in (*x.input, *x.output))
    return any(name in known and known[name].element in edit.NARROW_FLOATS for name in used)
