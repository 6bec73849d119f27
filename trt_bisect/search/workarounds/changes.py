"""The changes that may avoid a fault, in the order in which a user would want them."""

from collections.abc import Collection, Iterator
from itertools import islice
from typing import NamedTuple

from trt_bisect.backends import kernels
from trt_bisect.graph import profiles, reachable, walk
from trt_bisect.judge import overflow
from trt_bisect.rewrites import BARRIERS, REWRITES, Known, Rewrite, inside
from trt_bisect.search.fault import Fault
from trt_bisect.search.remedy import Change
from trt_bisect.search.subgraph import Cutter
from trt_bisect.search.workarounds.applying import has_narrow_types
from trt_bisect.search.workarounds.guarding import guards
from trt_bisect.tensors import Profile

_MOST_REWRITES = 24
_MOST_MARKS, _MOST_SPLITS = 8, 2
_MARK_RADII = (1, 3)


class _Form(NamedTuple):
    nodes: list[int]
    size: int
    rewrite: Rewrite


def kinds_of_change(fault: Fault, known: Known, ops: Collection[str]) -> list[Iterator[Change]]:
    """List the kinds of change that may avoid a fault, all of which keep the profile.

    `ops` are those that are at fault, also inside a body.
    """
    if fault.verdict == "undefined":
        if fault.evidence.cause and fault.evidence.cause.may_divide_zeros:
            return [(each for each in [guards(fault.cutter)] if each.rewritten)]
        return [other_settings(fault)]
    if fault.cutter.holders:  # No edit of the main graph reaches its nodes.
        return [other_settings(fault)]
    if fault.verdict == "overflow":
        return [keep_in_fp32(fault), other_forms(fault, known), other_settings(fault)]
    keeps_outputs = fault.oracle.session.steps.is_conversion
    return [
        fold_constants(fault, known),
        other_forms(fault, known),
        forms_inside(fault, known, ops),
        barriers(fault, known),
        refuse_tactic(fault),
        *(() if keeps_outputs else (mark_one_tensor(fault), mark_around(fault))),
        keep_in_fp32(fault),
        other_settings(fault),
    ]


def fold_constants(fault: Fault, known: Known) -> Iterator[Change]:
    """Fold the computed constants that the failing nodes read, then those of the whole model."""
    cutter, graph, nodes = fault.cutter, fault.cutter.graph, fault.nodes
    if not fault.trial.failure:
        return
    inner = (name for name in graph.producer if name not in graph.outputs)
    computed = {name for name in inner if known.value(name) is not None}
    choices = []
    for readers in (nodes, cutter.whole.nodes):
        users = (index for index in readers if not computed.issuperset(graph.writes[index]))
        choices.append(frozenset(n for i in users for n in computed.intersection(graph.reads[i])))
    stored = {name for name in computed if graph.op(graph.producer[name]) == "Constant"}
    choices = [names - stored or names for names in choices]
    yield from (Change(folded=names) for names in dict.fromkeys(choices) if names)


def other_forms(fault: Fault, known: Known) -> Iterator[Change]:
    """Rewrite one node, or all that are alike. Forms with the fewest new nodes come first."""
    graph = fault.cutter.graph
    culprits = [] if fault.culprit is None else [fault.culprit]
    # The Q/DQ nodes on a weight only prepare it, but decide which kernels can run.
    others = {*fault.cutter.main_nodes(fault.nodes), *fault.nodes.intersection(graph.quantising())}
    nodes = dict.fromkeys(culprits if fault.verdict == "overflow" else [*culprits, *sorted(others)])
    found: list[_Form] = []
    for rewrite in REWRITES:
        sizes = {
            index: len(new.node)
            for index in nodes
            if (new := rewrite.replacement(graph.model, graph.nodes[index], known))
        }
        found += (_Form([index], size, rewrite) for index, size in sizes.items())
        if len(sizes) > 1 and rewrite.ops:
            found.append(_Form(list(sizes), sum(sizes.values()), rewrite))
    # Those of the culprit are sure of a turn, however many the other nodes have.
    found.sort(key=lambda each: (each.nodes != culprits, each.size))
    for each in sorted(found[:_MOST_REWRITES], key=lambda each: each.size):
        yield Change(rewritten={graph.nodes[index].name: each.rewrite for index in each.nodes})


def forms_inside(fault: Fault, known: Known, ops: Collection[str]) -> Iterator[Change]:
    """Rewrite the ops at fault in the culprit's bodies, or each op if those are not known."""
    if fault.culprit is None:
        return
    graph, holder = fault.cutter.graph, fault.cutter.graph.nodes[fault.culprit]
    held = dict.fromkeys(map(walk.op, list(walk.nested_nodes([holder]))[1:]))
    forms = (
        inside(rewrite, op)
        for op in [each for each in held if each in ops] or held
        for rewrite in REWRITES
        if op in rewrite.ops or not rewrite.ops
    )
    fitting = (form for form in forms if form.replacement(graph.model, holder, known))
    yield from (Change(rewritten={holder.name: x}) for x in islice(fitting, _MOST_REWRITES))


def barriers(fault: Fault, known: Known) -> Iterator[Change]:
    """Put a barrier at every inner tensor at once. Those that are not needed are dropped later."""
    graph, failure = fault.cutter.graph, fault.trial.failure
    # Unlike a mark, one may also split a region that is compiled as a whole.
    needs_others = len(fault.cutter.main_nodes(fault.nodes)) > 1
    if not (_may_be_fusion(fault) or needs_others) or (failure and failure.phase == "parse"):
        return
    writers = [graph.nodes[i] for i in graph.producers(fault.cutter.markable(fault.nodes))]
    for barrier in BARRIERS:
        if names := [x.name for x in writers if barrier.replacement(graph.model, x, known)]:
            yield Change(rewritten=dict.fromkeys(names, barrier))


def refuse_tactic(fault: Fault) -> Iterator[Change]:
    before, culprit = fault.oracle.session.target.capabilities.refused_tactics, fault.blame.node
    if before is not None and culprit:
        for tactic in kernels.tactics_at(culprit, fault.trial.log):
            yield Change(options={"refused_tactics": (*before, tactic)})


def mark_one_tensor(fault: Fault) -> Iterator[Change]:
    if _may_be_fusion(fault):
        inner = fault.cutter.markable(fault.nodes)[::-1]
        yield from (Change(marks=frozenset([name])) for name in inner[:_MOST_MARKS])


def mark_around(fault: Fault) -> Iterator[Change]:
    """Mark the tensors around the subgraph, in ever wider circles.

    In the whole model a fusion can reach past the subgraph, or form again around one mark.
    """
    if not fault.evidence.marking.hides_fault:
        return
    graph, every = fault.cutter.graph, frozenset(fault.cutter.markable(fault.cutter.whole.nodes))
    every -= fault.cutter.values.left_out
    near, choices = set(fault.nodes), []
    for radius in range(1, _MARK_RADII[-1] + 1):
        near |= graph.neighbours(near)
        if radius in _MARK_RADII:
            choices.append(every.intersection(n for index in near for n in graph.writes[index]))
    yield from (Change(marks=marks) for marks in dict.fromkeys([*choices, every]) if len(marks) > 1)


def keep_in_fp32(fault: Fault) -> Iterator[Change]:
    """Widen the fewest nodes that FP32 could help, then those and their neighbours."""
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
        if target.capabilities.has_layer_precision or has_narrow_types(cutter, names):
            yield Change(widened=names)


def other_settings(fault: Fault) -> Iterator[Change]:
    is_unparsed = fault.trial.failure and fault.trial.failure.phase == "parse"
    yield from (Change(options=dict(each)) for each in fault.evidence.needs_serving)
    for options in () if is_unparsed else fault.oracle.session.target.capabilities.alternatives:
        # STRICT_NANS helps only with a lost NaN, and nothing else does.
        fits = ("strict_nans" in options) == (fault.verdict == "undefined")
        if fits and (fault.verdict != "overflow" or "fp16" in options):
            yield Change(options=dict(options))


def new_profile(fault: Fault) -> Iterator[Change]:
    if fault.evidence.needs_dynamic_shape:
        yield from (Change(split=halves) for halves in _splits(fault.cutter))
        yield Change(is_static=True)


def _may_be_fusion(fault: Fault) -> bool:
    """Say whether marking a tensor could avoid the fault.

    If it is still there with every tensor marked, fewer marks will not remove it.
    """
    return bool(fault.trial.failure) or fault.evidence.marking.hides_fault or fault.oracle.tries > 1


def _splits(cutter: Cutter) -> Iterator[tuple[Profile, ...]]:
    """Cut the profile in use in two, along one dimension at a time."""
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
