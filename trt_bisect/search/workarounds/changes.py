"""The cheap changes that may avoid a fault, in the order in which a user would want them."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

from trt_bisect.graph import Graph, edit, patch, profiles, reachable, walk
from trt_bisect.judge import overflow
from trt_bisect.search.fault import Fault
from trt_bisect.search.oracle import Oracle
from trt_bisect.search.result import Change
from trt_bisect.search.subgraph import Cutter, TestCase
from trt_bisect.tensors import Profile, Tensors

_MOST_MARKS, _MOST_SPLITS = 8, 2
_MARK_RADII = (1, 3)


def changes(fault: Fault) -> Iterator[Change]:
    if fault.verdict == "undefined":
        return other_settings(fault)
    if fault.cutter.holders:  # No edit of the main graph reaches its nodes.
        return itertools.chain(other_settings(fault), new_profile(fault))
    kinds = fold_constants, mark_one_tensor, mark_around, keep_in_fp32, other_settings, new_profile
    return (change for kind in kinds for change in kind(fault))


def apply(change: Change, oracle: Oracle, test_case: TestCase) -> tuple[TestCase, dict[str, Any]]:
    """The changed test case, and the target's changed options."""
    cutter, model, options = oracle.cutter, test_case.model, dict(change.options)
    capabilities = oracle.session.target.capabilities
    written = {name for node in model.graph.node for name in node.output}
    if folded := sorted(n for n in change.folded & written if n in cutter.values):
        model = patch.fold(model, {name: cutter.values.typed(name) for name in folded})
    if change.widened and _has_narrow_types(cutter, change.widened):
        model = patch.in_fp32(model, change.widened, cutter.values.types)
    if change.widened and capabilities.has_layer_precision:
        options.setdefault("fp32_nodes", (*capabilities.fp32_nodes, *sorted(change.widened)))
    if marks := [name for node in model.graph.node for name in node.output if name in change.marks]:
        model = edit.mark(model, map(cutter.declare_output, marks))
    return TestCase(model, test_case.inputs, change.split or test_case.profiles), options


def everywhere(change: Change, graph: Graph, places: Sequence[Mapping[int, int]]) -> Change:
    """The change, and its like at other places. Each maps nodes to their counterparts."""
    marks, widened = set(change.marks), set(change.widened)
    for ours, theirs in (pair for place in places for pair in place.items()):
        tensors = zip(graph.writes[ours], graph.writes[theirs], strict=False)
        marks.update(other for name, other in tensors if name in change.marks)
        if graph.nodes[ours].name in change.widened:
            widened.add(graph.nodes[theirs].name)
    marks.difference_update(graph.outputs)
    return replace(change, marks=frozenset(marks), widened=frozenset(widened))


def static_profiles(cutter: Cutter, samples: Sequence[Tensors]) -> list[Profile]:
    each = (profiles.exact(cutter.graph.inputs, cutter.profiles[0], sample) for sample in samples)
    return list({repr(profile): profile for profile in each}.values())


def fold_constants(fault: Fault) -> Iterator[Change]:
    """The computed constants that the failing nodes read, then those of the whole model."""
    cutter, graph, nodes = fault.cutter, fault.cutter.graph, fault.nodes
    if not fault.trial.failure:
        return
    known = cutter.constant if cutter.profiles else cutter.data_free
    # Q/DQ nodes on weights are how a model asks for INT8, so they must stay.
    skipped = graph.descendants(graph.quantising())
    inner = (n for n, i in graph.producer.items() if i not in skipped and n not in graph.outputs)
    computed = {name for name in inner if name in known and name in cutter.values}
    choices = []
    for readers in (nodes, cutter.whole.nodes):
        users = (index for index in readers if not computed.issuperset(graph.writes[index]))
        choices.append(frozenset(n for i in users for n in computed.intersection(graph.reads[i])))
    yield from (Change(folded=names) for names in dict.fromkeys(choices) if names)


def mark_one_tensor(fault: Fault) -> Iterator[Change]:
    """If the fault is still there with every tensor marked, fewer marks will not remove it."""
    if fault.trial.failure or fault.evidence.marking.hides_fault or fault.oracle.tries > 1:
        inner = fault.cutter.markable(fault.nodes)[::-1]
        yield from (Change(marks=frozenset([name])) for name in inner[:_MOST_MARKS])


def mark_around(fault: Fault) -> Iterator[Change]:
    """In the whole model a fusion can reach past the subgraph, or form again around one mark."""
    if not fault.evidence.marking.hides_fault:
        return
    graph, every = fault.cutter.graph, frozenset(fault.cutter.markable(fault.cutter.whole.nodes))
    near, choices = set(fault.nodes), []
    for radius in range(1, _MARK_RADII[-1] + 1):
        near |= graph.neighbours(near)
        if radius in _MARK_RADII:
            choices.append(every.intersection(n for index in near for n in graph.writes[index]))
    yield from (Change(marks=marks) for marks in dict.fromkeys([*choices, every]) if len(marks) > 1)


def keep_in_fp32(fault: Fault) -> Iterator[Change]:
    """The fewest nodes that FP32 could help, then those and their neighbours."""
    cutter, graph, target = fault.cutter, fault.cutter.graph, fault.oracle.session.target
    if fault.culprit is None:
        return
    core = {fault.culprit}
    if fault.verdict == "overflow":
        losses = overflow.losses(cutter.values, target.capabilities.precision)
        lost = {loss.tensor for loss in losses if not loss.is_underflow}
        if lost.isdisjoint(graph.reads[fault.culprit]):
            lost.update(graph.writes[fault.culprit])

        def sharing(index: int) -> Iterator[int]:
            for name in lost.intersection((*graph.reads[index], *graph.writes[index])):
                yield from (*graph.producers([name]), *graph.consumers.get(name, ()))

        core = reachable(core, sharing)
    wider = core.union(cutter.main_nodes(graph.neighbours(core) | fault.nodes))
    for names in dict.fromkeys(
        frozenset(graph.nodes[i].name for i in nodes if not any(walk.bodies(graph.nodes[i])))
        for nodes in (core, wider)
    ):
        if target.capabilities.has_layer_precision or _has_narrow_types(cutter, names):
            yield Change(widened=names)


def other_settings(fault: Fault) -> Iterator[Change]:
    is_unparsed = fault.trial.failure and fault.trial.failure.phase == "parse"
    for options in () if is_unparsed else fault.oracle.session.target.capabilities.alternatives:
        # STRICT_NANS helps only with a lost NaN, and nothing else does.
        fits = ("strict_nans" in options) == (fault.verdict == "undefined")
        if fits and (fault.verdict != "overflow" or "fp16" in options):
            yield Change(options=dict(options))


def new_profile(fault: Fault) -> Iterator[Change]:
    if fault.evidence.needs_dynamic_shape:
        yield from (Change(split=halves) for halves in _splits(fault.cutter))
        yield Change(is_static=True)


def _has_narrow_types(cutter: Cutter, names: frozenset[str]) -> bool:
    known = cutter.values.types
    used = (n for x in cutter.graph.nodes if x.name in names for n in (*x.input, *x.output))
    return any(name in known and known[name].element in edit.NARROW_FLOATS for name in used)


def _splits(cutter: Cutter) -> Iterator[tuple[Profile, ...]]:
    """The profile in use, cut in two along one dimension."""
    active = cutter.ranges.active
    profile = cutter.profiles[active]
    groups = profiles.dynamic_groups(profile, cutter.graph.inputs)
    wide = [g for g in groups if len(set(profiles.bounds_at(profile, g[0]))) > 1]
    for group in wide[:_MOST_SPLITS]:
        low, usual, high = profiles.bounds_at(profile, group[0])
        middle, halves = (low + high) // 2, (dict(profile), dict(profile))
        for half, (least, most) in zip(halves, ((low, middle), (middle + 1, high)), strict=True):
            for place in group:
                profiles.set_bounds(half, place, (least, min(max(usual, least), most), most))
        yield (*cutter.profiles[:active], *halves, *cutter.profiles[active + 1 :])
