"""Work out what the profile fixes of a model, as a change that may remove its faults."""

from dataclasses import replace

from onnx import ModelProto, NodeProto

from trt_bisect.graph import edit, inline, profiles, types, walk
from trt_bisect.graph.settled import Dims, Settling, cannot_run, settled
from trt_bisect.judge import ReferenceFailed
from trt_bisect.search.fault import Fault
from trt_bisect.search.subgraph import Cutter
from trt_bisect.tensors import Shape

_MOST_IFS = 8
_OTHER = {"then_branch": "else_branch", "else_branch": "then_branch"}


def settling_for(cutter: Cutter, faults: list[Fault]) -> Settling | None:
    """Give what the profile fixes, unless that would leave one of these faults as it is."""
    graph, settling = cutter.graph, _fixed_by_profiles(cutter)
    model = settled(graph.model, settling)
    names = {node.name for x in faults for node in [x.users_node] if node}
    ifs = [x for x in model.graph.node if walk.op(x) == "If" and graph.named(x.name)]
    ifs.sort(key=lambda node: node.name not in names)
    branches = {x.name: only for x in ifs[:_MOST_IFS] if (only := _only_branch(cutter, model, x))}
    if branches:
        model = settled(graph.model, settling := replace(settling, branches=branches))
    before, now = ({x.name: x for x in each.graph.node} for each in (graph.model, model))

    def is_reached(fault: Fault) -> bool:
        nodes = [fault.users_node, *(fault.cutter.graph.nodes[i] for i in fault.nodes)]
        is_changed = any(x.name in before and now.get(x.name) != x for x in nodes if x)
        return is_changed or bool(fault.evidence.needs_dynamic_shape and settling.sizes)

    return settling if all(map(is_reached, faults)) else None


def _fixed_by_profiles(cutter: Cutter) -> Settling:
    sizes, values = dict[str, Dims](), dict[str, Shape]()
    for name, value in cutter.graph.inputs.items():
        if not cutter.profiles or not all(name in each for each in cutter.profiles):
            continue
        bounds = (shape for each in cutter.profiles for shape in each[name])
        low, _, high = profiles.spanning((), list(bounds))
        fixed = tuple(a if a == b else None for a, b in zip(low, high, strict=True))
        if profiles.ranged_by_value(value):
            values |= {name: low} if low == high else {}
        elif types.declared(value).dims not in (None, fixed):
            sizes[name] = fixed
    return Settling(sizes, values)


def _only_branch(cutter: Cutter, model: ModelProto, node: NodeProto) -> str | None:
    """Name the branch that the sample takes, if the other cannot run at any size that is left.

    Inference must prove that, and the reference must bear it out.
    """
    if not (taken := inline.body_run(node, cutter.values)):
        return None
    with_taken, with_other = (Settling(branches={node.name: x}) for x in (taken, _OTHER[taken]))
    if not cannot_run(other := settled(model, with_other)):
        return None
    try:
        with cutter.reference.steered():
            cutter.reference.run(edit.widen(other), cutter.sample)
    except ReferenceFailed:
        return None if cannot_run(settled(model, with_taken)) else taken
    return None
